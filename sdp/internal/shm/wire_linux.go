package shm

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net/netip"
	"strconv"
)

// A version is a version of the wire format. A listener has an abstract name for each, so a
// dialler knows which to use without waiting for an answer.
type version uint16

const (
	version1 version = 1
	version2 version = 2 // adds the block table, the overflow, the proof and the reuse of memory
)

const (
	maxName = 108 // the size of sun_path

	instanceMark = '#' // stands in an instance's name where others have an address

	helloMagic = "SDPM"
	helloSize  = 64

	greetingMagic = "SDPG"
	greetingSize  = 24

	// Servers may trust a source port below this, and we can't vouch for one.
	firstUnprivilegedPort = 1024
)

// featureReuse is the bit of hello.features with which a dialler says that it will keep the memory
// after Close. It belongs to version 2.
const featureReuse = 1

var (
	errBadHello    = errors.New("malformed hello")
	errBadGreeting = errors.New("malformed greeting from the shared-memory listener")
)

// A hello is the dialler's only message on a connection. The memfd travels with it, unless it has
// a ticket. One with neither, and whose source port means nothing, is the request for a proof.
type hello struct {
	version  version
	features uint32         // unknown bits are ignored
	src, dst netip.AddrPort // without zones
	zone     uint32         // the interface's index if dst needs one, else 0
	ticket   uint64         // in version 2, that of the memory to use again, or 0
}

func (h hello) encode() (b [helloSize]byte) {
	copy(b[:], helloMagic)
	binary.BigEndian.PutUint16(b[4:], uint16(h.version))
	binary.BigEndian.PutUint32(b[8:], h.features)
	binary.BigEndian.PutUint16(b[12:], h.src.Port())
	binary.BigEndian.PutUint16(b[14:], h.dst.Port())
	*(*[16]byte)(b[16:]) = h.src.Addr().As16()
	*(*[16]byte)(b[32:]) = h.dst.Addr().As16()
	binary.BigEndian.PutUint32(b[48:], h.zone)
	binary.BigEndian.PutUint64(b[52:], h.ticket)
	return b
}

func parseHello(b []byte) (hello, error) {
	if len(b) != helloSize || string(b[:4]) != helloMagic {
		return hello{}, errBadHello
	}
	src := netip.AddrFrom16([16]byte(b[16:])).Unmap()
	dst := netip.AddrFrom16([16]byte(b[32:])).Unmap()
	h := hello{
		version:  version(binary.BigEndian.Uint16(b[4:])),
		features: binary.BigEndian.Uint32(b[8:]),
		src:      netip.AddrPortFrom(src, binary.BigEndian.Uint16(b[12:])),
		dst:      netip.AddrPortFrom(dst, binary.BigEndian.Uint16(b[14:])),
		zone:     binary.BigEndian.Uint32(b[48:]),
	}
	if h.version == version2 {
		h.ticket = binary.BigEndian.Uint64(b[52:])
	}
	if h.version != version1 && h.version != version2 ||
		!canPair(src, dst) || needsZone(dst) != (h.zone != 0) || h.src.Port() < firstUnprivilegedPort {
		return hello{}, errBadHello
	}
	return h, nil
}

// sameRoute reports whether two hellos have the same addresses, apart from the source port.
func (h hello) sameRoute(other hello) bool {
	return h.src.Addr() == other.src.Addr() && h.dst == other.dst && h.zone == other.zone
}

// An instance is a random number that a listener picks as it starts.
type instance [16]byte

// listenName returns the abstract name on which the instance takes the diallers that have a proof.
func (i instance) listenName() []byte {
	return hex.AppendEncode(append(version2.appendPrefix(make([]byte, 0, maxName)), instanceMark), i[:])
}

// greetingFlags say what a dialler does after the proof. Unknown ones are ignored.
type greetingFlags uint32

const (
	proofRequired greetingFlags = 1 << iota // send the hello on this socket, and don't keep the result
	portShared                              // don't keep the result, since TCP may lead elsewhere next time
)

// A greeting is the listener's answer to the request for a proof.
type greeting struct {
	flags    greetingFlags
	instance instance
}

func (g greeting) encode() (b [greetingSize]byte) {
	copy(b[:], greetingMagic)
	binary.BigEndian.PutUint32(b[4:], uint32(g.flags))
	copy(b[8:], g.instance[:])
	return b
}

func parseGreeting(b []byte) (greeting, error) {
	if len(b) != greetingSize || string(b[:4]) != greetingMagic {
		return greeting{}, errBadGreeting
	}
	return greeting{greetingFlags(binary.BigEndian.Uint32(b[4:])), instance(b[8:])}, nil
}

// canPair reports whether a connection may run from src to dst.
func canPair(src, dst netip.Addr) bool {
	return src.Is4() == dst.Is4() && !src.IsUnspecified() && !dst.IsUnspecified() &&
		(needsZone(dst) || !needsZone(src))
}

func needsZone(a netip.Addr) bool { return a.Is6() && a.IsLinkLocalUnicast() }

// bare drops the zone and the IPv4 mapping.
func bare(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

func wildcardOf(a netip.Addr) netip.Addr {
	if a.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

func (v version) appendPrefix(b []byte) []byte {
	return append(append(b, "\x00sdpnet/"...), '0'+byte(v), '/')
}

// appendListenName appends the abstract name of the listener on addr.
func (v version) appendListenName(b []byte, addr netip.AddrPort, zone uint32) []byte {
	b = addr.AppendTo(v.appendPrefix(b))
	if zone != 0 {
		b = strconv.AppendUint(append(b, '%'), uint64(zone), 10)
	}
	return b
}

// advertName extends a listening socket's name to that of its advert.
func advertName(listenName []byte) []byte { return append(listenName, '?') }

// proofName extends a listening socket's name to that of its proof socket.
func proofName(listenName []byte) []byte { return append(listenName, '!') }

// appendDialName appends the abstract name that reserves the pair of addresses.
// It is the same in every version, since a listener's clients share the ports.
func (h hello) appendDialName(b []byte) []byte {
	b = h.src.AppendTo(version1.appendPrefix(b))
	return h.dst.AppendTo(append(b, '>'))
}

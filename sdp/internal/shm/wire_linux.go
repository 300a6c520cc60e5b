package shm

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"strconv"
)

const (
	// The version is part of every name, so peers that share none never meet.
	version    = 1
	namePrefix = "\x00sdpnet/1/"
	maxName    = 108

	helloMagic = "SDPM"
	helloSize  = 64

	// Servers may trust a source port below this, and we can't vouch for one.
	firstUnprivilegedPort = 1024
)

var errBadHello = errors.New("malformed hello")

// A hello is the dialler's only message. The memfd travels with it.
type hello struct {
	features uint32         // none is defined; unknown bits are ignored
	src, dst netip.AddrPort // without zones
	zone     uint32         // the interface's index if dst needs one, else 0
}

func (h hello) encode() (b [helloSize]byte) {
	copy(b[:], helloMagic)
	binary.BigEndian.PutUint16(b[4:], version)
	binary.BigEndian.PutUint32(b[8:], h.features)
	binary.BigEndian.PutUint16(b[12:], h.src.Port())
	binary.BigEndian.PutUint16(b[14:], h.dst.Port())
	*(*[16]byte)(b[16:]) = h.src.Addr().As16()
	*(*[16]byte)(b[32:]) = h.dst.Addr().As16()
	binary.BigEndian.PutUint32(b[48:], h.zone)
	return b
}

func parseHello(b []byte) (hello, error) {
	if len(b) != helloSize || string(b[:4]) != helloMagic || binary.BigEndian.Uint16(b[4:]) != version {
		return hello{}, errBadHello
	}
	src := netip.AddrFrom16([16]byte(b[16:])).Unmap()
	dst := netip.AddrFrom16([16]byte(b[32:])).Unmap()
	h := hello{
		features: binary.BigEndian.Uint32(b[8:]),
		src:      netip.AddrPortFrom(src, binary.BigEndian.Uint16(b[12:])),
		dst:      netip.AddrPortFrom(dst, binary.BigEndian.Uint16(b[14:])),
		zone:     binary.BigEndian.Uint32(b[48:]),
	}
	if !canPair(src, dst) || needsZone(dst) != (h.zone != 0) || h.src.Port() < firstUnprivilegedPort {
		return hello{}, errBadHello
	}
	return h, nil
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

// appendListenName appends the abstract name of the listener on addr.
func appendListenName(b []byte, addr netip.AddrPort, zone uint32) []byte {
	b = addr.AppendTo(append(b, namePrefix...))
	if zone != 0 {
		b = strconv.AppendUint(append(b, '%'), uint64(zone), 10)
	}
	return b
}

// signName extends a listener's name to that of its sign: a datagram socket
// that only shows that the listener is there. A failing connect is several times
// cheaper on datagram sockets, and every plain TCP dial pays for two.
func signName(listenName []byte) []byte { return append(listenName, '?') }

// appendDialName appends the abstract name that reserves the pair of addresses.
func (h hello) appendDialName(b []byte) []byte {
	b = h.src.AppendTo(append(b, namePrefix...))
	return h.dst.AppendTo(append(b, '>'))
}

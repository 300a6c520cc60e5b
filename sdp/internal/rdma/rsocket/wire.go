package rsocket

import (
	"encoding/binary"
	"fmt"
	"math"
	"syscall"
)

const (
	version  = 1
	helloLen = 40
	entryLen = 16

	flagBigEndian = 0x01
	// flagOurs is this library's addition, which librdmacm ignores. Such an end
	// sends a message as soon as its dial has succeeded, and takes a disconnect
	// with no DISCONNECT message for a reset.
	flagOurs = 0x80
)

// A message is the immediate data of an RDMA write: an opcode in the top three
// bits, and a payload.
type message uint32

const (
	payloadMask message = 1<<29 - 1

	opData     message = 0 << 29 // the payload counts the bytes written
	opInternal message = 2 << 29 // librdmacm ignores it
	opGrant    message = 4 << 29 // the payload's low 16 bits are the credit limit
	opControl  message = 7 << 29

	msgDisconnect = opControl
	msgShutdown   = opControl | 2
)

var bigEndianHost = binary.NativeEndian.Uint16([]byte{0, 1}) == 1

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the rsockets peer %s", syscall.EPROTO, fmt.Sprintf(format, args...))
}

// An entry names memory that its owner lets the other end write to.
type entry struct {
	addr   uint64
	rkey   uint32
	length uint32
}

func byteOrder(bigEndian bool) binary.ByteOrder {
	if bigEndian {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

func parseEntry(b []byte, order binary.ByteOrder) entry {
	return entry{addr: order.Uint64(b), rkey: order.Uint32(b[8:]), length: order.Uint32(b[12:])}
}

func (e entry) put(b []byte, order binary.ByteOrder) {
	order.PutUint64(b, e.addr)
	order.PutUint32(b[8:], e.rkey)
	order.PutUint32(b[12:], e.length)
}

// fits reports whether the entry, with a length in units of that many bytes,
// ends within the address space.
func (e entry) fits(unit uint64) bool { return uint64(e.length)*unit <= math.MaxUint64-e.addr }

func (e entry) checkBuffer() error {
	if e.length == 0 || !e.fits(1) {
		return violation("advertised a buffer of %d bytes at %#x", e.length, e.addr)
	}
	return nil
}

// A hello is the private data of a request or of its reply.
type hello struct {
	bigEndian bool // the order in which it wants entries written to its table
	ours      bool
	credits   uint16
	table     entry // where to advertise buffers; the length counts entries
	first     entry // the buffer that slot 0 stands for
}

// IsHello reports whether a request's private data is meant for this protocol.
// It has no magic number, so only the version tells.
func IsHello(data []byte) bool { return len(data) > 0 && data[0] == version }

func parseHello(b []byte) (hello, error) {
	if len(b) < helloLen {
		return hello{}, violation("sent a hello of %d bytes", len(b))
	}
	h := hello{
		bigEndian: b[1]&flagBigEndian != 0,
		ours:      b[1]&flagOurs != 0,
		credits:   binary.BigEndian.Uint16(b[2:]),
		table:     parseEntry(b[8:], binary.BigEndian),
		first:     parseEntry(b[24:], binary.BigEndian),
	}
	switch {
	case !IsHello(b):
		return hello{}, violation("speaks version %d", b[0])
	case h.credits == 0:
		return hello{}, violation("granted no credits")
	case h.table.length < 2 || !h.table.fits(entryLen):
		return hello{}, violation("announced a table of %d entries at %#x", h.table.length, h.table.addr)
	}
	return h, h.first.checkBuffer()
}

func (h hello) bytes() []byte {
	b := make([]byte, helloLen)
	b[0] = version
	if h.bigEndian {
		b[1] |= flagBigEndian
	}
	if h.ours {
		b[1] |= flagOurs
	}
	binary.BigEndian.PutUint16(b[2:], h.credits)
	h.table.put(b[8:], binary.BigEndian)
	h.first.put(b[24:], binary.BigEndian)
	return b
}

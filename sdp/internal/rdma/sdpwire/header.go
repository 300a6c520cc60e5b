// Package sdpwire is the wire format and the state machine of the rdma transport.
// It has no locks, goroutines, clock or I/O. docs/protocol.md describes it.
package sdpwire

import (
	"encoding/binary"
	"fmt"
	"syscall"
)

// HeaderLen is the size of SDP's base header and our extension together.
const HeaderLen = 32

// MaxBufs is the most receives that we grant or can be granted, and so the most messages
// that are unacknowledged. Sizes has two bits for each. With FeatureLarge it has three, which
// leaves room for fewer.
const MaxBufs = 32

// MaxWindow is the largest receive window. It is well under 2^31, so that stream
// offsets can be compared although they wrap.
const MaxWindow = 1 << 30

// Kind is SDP's message id.
type Kind uint8

// The kinds of message.
const (
	KindHello    Kind = 0x00
	KindHelloAck Kind = 0x01
	KindDisConn  Kind = 0x02
	KindAbort    Kind = 0x03
	KindData     Kind = 0xff
)

// flagConfirm asks the peer to acknowledge this message.
const flagConfirm = 0x80

// A Class is one of the sizes of receive buffer.
type Class uint8

// Classes is the number of classes. The last needs FeatureLarge.
const Classes = 5

// BufferSize returns the size of a receive buffer of class c, header included. Each
// class but the smallest holds a power of two plus the overhead of a TLS record.
func (c Class) BufferSize() int { return Standard.Payload[c] + HeaderLen }

// A Header starts every message.
type Header struct {
	Kind   Kind
	Flags  uint8
	Bufs   uint16 // receives posted for the messages after Ack
	Len    uint32 // of the whole message
	Seq    uint32
	Ack    uint32
	Window uint32 // stream offset up to which the peer may send
	Keep   Class  // the peer should use up our receives of a larger class
	Want   Class  // the class of receive that we would like the peer to post
	Sizes  uint64 // class of each of the Bufs receives, two or three bits each, lowest first
}

// Put writes h to the first HeaderLen bytes of b.
func (h *Header) Put(b []byte) {
	_ = b[HeaderLen-1]
	b[0], b[1] = byte(h.Kind), h.Flags
	binary.BigEndian.PutUint16(b[2:], h.Bufs)
	binary.BigEndian.PutUint32(b[4:], h.Len)
	binary.BigEndian.PutUint32(b[8:], h.Seq)
	binary.BigEndian.PutUint32(b[12:], h.Ack)
	binary.BigEndian.PutUint32(b[16:], h.Window)
	b[20], b[21], b[22], b[23] = byte(h.Keep), byte(h.Want), 0, 0
	binary.BigEndian.PutUint64(b[24:], h.Sizes)
}

// Parse reads the header of a whole message.
func (h *Header) Parse(message []byte) error {
	if len(message) < HeaderLen {
		return violation("a message of %d bytes is shorter than a header", len(message))
	}
	h.Kind, h.Flags = Kind(message[0]), message[1]
	h.Bufs = binary.BigEndian.Uint16(message[2:])
	h.Len = binary.BigEndian.Uint32(message[4:])
	h.Seq = binary.BigEndian.Uint32(message[8:])
	h.Ack = binary.BigEndian.Uint32(message[12:])
	h.Window = binary.BigEndian.Uint32(message[16:])
	h.Keep, h.Want = Class(message[20]), Class(message[21])
	h.Sizes = binary.BigEndian.Uint64(message[24:])
	switch {
	case int64(h.Len) != int64(len(message)):
		return violation("length %d in a message of %d bytes", h.Len, len(message))
	case h.Bufs > MaxBufs:
		return violation("credit count %d is over %d", h.Bufs, MaxBufs)
	case h.Keep >= Classes || h.Want >= Classes:
		return violation("unknown buffer class %d", max(h.Keep, h.Want))
	}
	return nil
}

// violation returns the error for a rule that the peer broke. It wraps EPROTO.
func violation(format string, args ...any) error {
	return fmt.Errorf("%w: bad SDP from the peer: %s", syscall.EPROTO, fmt.Sprintf(format, args...))
}

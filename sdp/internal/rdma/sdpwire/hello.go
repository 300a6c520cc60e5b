package sdpwire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Version is the newest version of the protocol that we speak, and the oldest.
const Version = 1

const (
	magic      = "SDPN"
	helloLen   = HeaderLen + 12
	movableLen = helloLen + 12 // all the private data that a request can have
	answerLen  = 20
	flagProbe  = 0x01
)

// The feature bits.
const (
	// FeatureMTU says that the dialler dials again with a smaller path MTU if a reject asks for one.
	FeatureMTU = 0x1
	// FeatureProof says that the stream starts with the proof through TCP.
	FeatureProof = 0x2
	// FeatureMove says that the stream can move to TCP and back. The hello then has Token and Number.
	FeatureMove = 0x4
	// FeatureProofOnly says that the connection ends after the proof, and that an rsockets
	// dial follows. A reply may have it although the request does not.
	FeatureProofOnly = 0x8
	// FeatureLarge adds the last class, and makes each receive take three bits of Sizes. The hello
	// then grants only class 0, so that it reads the same to a peer without the feature.
	FeatureLarge = 0x10
)

// A Token shows that an end of a new path has the secret of the connection.
type Token [8]byte

// A Hello travels in the private data of a connection request or its reply.
type Hello struct {
	Header // the first grant of credit
	// Newest and Oldest bound the versions on offer. In a reply both are the
	// one chosen.
	Newest, Oldest uint8
	Probe          bool   // the dialler wants no connection, only to learn that the host has RDMA
	Features       uint32 // a reply keeps those that both ends know
	Token          Token  // zero for a connection's first path
	// Number is that of a later path. For the first it is a port: in the request that of the
	// proof's TCP connection, or 0, and in the reply the one on which the acceptor takes later paths.
	Number uint32
	// Answer is the acceptor's first message of the proof, in the reply to a request that named a port.
	Answer string
}

// ErrNoCommonVersion means that the peer speaks this protocol, but only in versions
// that are too old or too new.
var ErrNoCommonVersion = errors.New("the peer speaks no version of the protocol that we do")

// Bytes encodes h.
func (h Hello) Bytes() []byte {
	b := make([]byte, helloLen, movableLen)
	if h.Features&FeatureMove != 0 {
		b = append(binary.BigEndian.AppendUint32(append(b, h.Token[:]...), h.Number), h.Answer...)
	}
	h.Len = uint32(len(b))
	h.Put(b)
	tail := b[HeaderLen:]
	copy(tail, magic)
	tail[4], tail[5] = h.Newest, h.Oldest
	if h.Probe {
		tail[6] = flagProbe
	}
	binary.BigEndian.PutUint32(tail[8:], h.Features)
	return b
}

// WithAnswer adds Answer to an encoded reply that has FeatureMove and no answer yet.
func WithAnswer(reply, answer []byte) []byte {
	reply = append(reply, answer...)
	binary.BigEndian.PutUint32(reply[4:], uint32(len(reply)))
	return reply
}

// ParseHello reads a hello of the given kind from private data, which may be
// padded. It ignores flags, features and trailing fields that it doesn't know.
func ParseHello(data []byte, kind Kind) (Hello, error) {
	var h Hello
	if len(data) < helloLen || string(data[HeaderLen:][:len(magic)]) != magic {
		return h, violation("the hello lacks our magic number")
	}
	tail := data[HeaderLen:]
	h.Newest, h.Oldest, h.Probe = tail[4], tail[5], tail[6]&flagProbe != 0
	h.Features = binary.BigEndian.Uint32(tail[8:])
	if h.Oldest > Version || h.Newest < Version {
		return h, fmt.Errorf("%w: it has %d to %d, and we have %d", ErrNoCommonVersion, h.Oldest, h.Newest, Version)
	}
	n := int64(binary.BigEndian.Uint32(data[4:]))
	if n < helloLen || n > int64(len(data)) {
		return h, violation("length %d in a hello of %d bytes", n, len(data))
	}
	if err := h.Parse(data[:n]); err != nil {
		return h, err
	}
	if n >= movableLen && h.Features&FeatureMove != 0 {
		h.Token, h.Number = Token(data[helloLen:]), binary.BigEndian.Uint32(data[helloLen+len(h.Token):])
		h.Answer = string(data[movableLen:min(int(n), movableLen+answerLen)])
	}
	switch {
	case h.Kind != kind:
		return h, violation("message id %#x in place of a hello's %#x", uint8(h.Kind), uint8(kind))
	case h.Probe && kind == KindHello:
		return h, nil
	case h.Seq != 0 || h.Ack != 0:
		return h, violation("the hello has sequence numbers %d and %d", h.Seq, h.Ack)
	case h.Bufs < minBufs:
		return h, violation("the hello's credit count %d is under %d", h.Bufs, minBufs)
	case h.Keep > twoBits.top || h.Want > twoBits.top:
		return h, violation("unknown buffer class %d", max(h.Keep, h.Want))
	case h.Features&FeatureLarge != 0 && (h.Sizes&twoBits.mask(int(h.Bufs)) != 0 || int(h.Bufs) > threeBits.bufs):
		return h, violation("the hello grants large receives, or more than %d", threeBits.bufs)
	case h.Window == 0 || h.Window > MaxWindow:
		return h, violation("the hello's window of %d bytes is out of range", h.Window)
	}
	return h, nil
}

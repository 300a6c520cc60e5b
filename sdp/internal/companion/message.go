package companion

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	messageLen = 20
	flagFirst  = 0x01

	// proofMagic starts with a byte that no text protocol does, so that an ordinary
	// client's first byte tells it from a proof.
	proofMagic = "\x89SDPN\r\n\x1a"
	proofLen   = len(proofMagic) + 2*len(random{})
)

// A random is a listener's random number or a dialler's secret.
type random [16]byte

func newRandom() (r random) {
	_, _ = rand.Read(r[:]) // It never fails.
	return r
}

// A message is what the two ends say on the channel.
type message struct {
	kind event
	// flag says in Expecting and Busy that a failure may not recur, and in Decline that the
	// dialler has no use for the TCP connection.
	flag  bool
	port  uint16
	value random
}

func (m message) bytes() []byte {
	b := []byte{byte(m.kind), 0}
	if m.flag {
		b[1] = flagFirst
	}
	return append(binary.BigEndian.AppendUint16(b, m.port), m.value[:]...)
}

// parseMessage gives the kind garbled to what is no message.
func parseMessage(b [messageLen]byte) message {
	m := message{kind: event(b[0]), flag: b[1]&flagFirst != 0, port: binary.BigEndian.Uint16(b[2:]), value: random(b[4:])}
	if m.kind < msgExpect || m.kind > msgDecline || m.kind == msgExpect && m.port == 0 {
		return message{kind: garbled}
	}
	return m
}

// send sends m, unless it has no kind. A failure shows when the answer does not come.
func send(channel transport.Channel, m message) {
	if m.kind != 0 {
		_ = channel.Send(m.bytes())
	}
}

// receive waits for a message until the context ends. If none comes, the kind is timedOut or channelBroke.
func receive(ctx context.Context, channel transport.Channel) message {
	var b [messageLen]byte
	switch err := channel.Receive(ctx, b[:]); {
	case err == nil:
		return parseMessage(b)
	case ctx.Err() != nil:
		return message{kind: timedOut}
	}
	return message{kind: channelBroke}
}

// proofBytes returns what the dialler writes on TCP.
func proofBytes(number, secret random) []byte {
	hash := sha256.Sum256(slices.Concat(number[:], secret[:]))
	return slices.Concat([]byte(proofMagic), secret[:], hash[:len(secret)])
}

// parseProof judges the first bytes of a TCP stream. It returns no event while they
// may yet become a proof.
func parseProof(b []byte, number random) (_ event, secret random) {
	switch n := min(len(b), len(proofMagic)); {
	case string(b[:n]) != proofMagic[:n]:
		return otherBytes, secret
	case len(b) < proofLen:
		return 0, secret
	}
	if secret = random(b[len(proofMagic):]); !bytes.Equal(b[:proofLen], proofBytes(number, secret)) {
		return garbled, random{}
	}
	return rightProof, secret
}

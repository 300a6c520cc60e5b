package transport

import (
	"context"
	"net/netip"
)

// A driver's addresses are apart from TCP's, so the listener that it finds may not be
// the one that TCP would reach. This file has what package companion needs of a driver
// in order to find out. docs/companion.md describes the proof.

// The errors with which Claim says that a listener has answered, but can't do the proof.
var (
	// ErrOldListener is for a listener of ours from before the proof.
	ErrOldListener = NewError(Unproven, "the listener is of a release that can't prove that TCP leads to it")
	// ErrForeignListener is for one that may be another program's.
	ErrForeignListener = NewError(Unproven, "the RDMA listener can't prove that TCP leads to it")
)

// ErrProofRequired is Dial's error if the listener takes only the diallers that come by Claim.
var ErrProofRequired = NewError(Refused, "the listener has SDP_VERIFY=require, and takes no connection without the proof")

// A Claimer is a [Driver] whose listeners can prove that TCP leads to them. Package sdp
// calls its Dial only where no proof is wanted. Other drivers are taken at their word.
type Claimer interface {
	// Claim finds the listener that claims the address. It fails as Dial does, or with
	// one of the errors above.
	Claim(ctx context.Context, config DialConfig) (Claim, error)
}

// A Claim is a dial that is waiting for the proof. The listener's program has seen
// nothing of it. The caller ends it with Connect or with Cancel.
type Claim interface {
	// Channel returns where to do the proof, or nil if the driver needs none.
	Channel() Channel
	// Connect finishes the dial, once any proof has succeeded. If the stream is a [Path],
	// the caller keeps the TCP connection as its companion.
	Connect(ctx context.Context) (Stream, error)
	// Cancel gives the dial up without waiting. What was sent on the channel still arrives.
	Cancel()
}

// A Channel carries the few short messages of the proof.
type Channel interface {
	// Send sends all of p. It waits only for a peer that takes nothing, and then not for long.
	Send(p []byte) error
	// Receive fills p. If the context ends first, it may have taken some of the bytes.
	// A later call with another context works.
	Receive(ctx context.Context, p []byte) error
	// Addrs returns the addresses that a TCP connection between the two ends would have.
	// The dialler's port does not matter.
	Addrs() (local, remote netip.AddrPort)
	// Vouched reports whether the kernel vouches for the listener's user. The listener's
	// word that it holds the TCP connection is then enough.
	Vouched() bool
}

// An EarlyChannel is a [Channel] whose driver may have carried the start of the proof in its own
// handshake, which saves a round trip.
type EarlyChannel interface {
	// AnnouncedPort returns the port that DialConfig.PickPort gave, or 0 if the handshake did not
	// carry it. If it did, that stands for the dialler's first message, and the listener's first goes in the reply.
	AnnouncedPort() uint16
}

// A VerifyFunc is a listener's side of the proof. A driver calls it on a goroutine of its
// own for each dialler, whether or not the program is in Accept, and closes the channel if
// it fails. The context should end when the listener closes.
//
// If path is not nil and the proof succeeds, the result is a stream that has taken path
// over, which Accept should return. Otherwise the stream is nil.
type VerifyFunc func(ctx context.Context, channel Channel, path Path) (Stream, error)

// Package companion keeps an ordinary TCP connection beside a fast one. It proves that
// both lead to the same listener, and it carries the stream while the fast path is down.
// It knows transports only through package transport. docs/companion.md has the wire
// format and the reasons for it.
//
// The files are these:
//
//   - The proof: message has its formats, and proof its two state machines. prove runs the
//     dialler's, and verify the listener's. listener takes connections from the kernel, and
//     tells companions from the others.
//   - The moves: frame has the format, and moves the state machine. stream is the
//     connection, with its two directions in read and write. failover leaves a path and
//     takes the next, and close ends it all.
//   - socket has what the kernel is asked beyond package net's calls.
package companion

import (
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Config holds the settings of one dial or listener. Its functions must not block.
type Config struct {
	// Stall is the longest pause when RDMA fails and TCP works.
	Stall time.Duration
	// NoTCP says that a listener resets every TCP connection but the companions.
	NoTCP bool
	// Account limits the memory for bytes that have come over TCP and are unread.
	Account Account
	// Moved hears of each move. The cause is nil for a move back.
	Moved func(remote netip.AddrPort, move transport.Move, cause error)
	// ProofFailed hears of the proofs that fail on a listener.
	ProofFailed func(remote netip.AddrPort, err *ProofError)
}

// An Account is the process's account of buffer memory, as in package limits.
type Account interface {
	Take(n int64) bool
	Return(n int64)
}

// A Failure is the reason why a proof failed.
type Failure uint8

// The failures. docs/troubleshooting.md explains them to users.
const (
	NotHeld Failure = iota
	Busy
	NoAnswer
	Declined
	BadMessage
	Unsupported

	// Failures is how many there are.
	Failures
)

// String returns the failure's key in sdp.Stats.FailedProofs.
func (f Failure) String() string {
	return [...]string{
		NotHeld: "not-held", Busy: "busy", NoAnswer: "no-answer", Declined: "declined", BadMessage: "bad-message", Unsupported: "unsupported",
	}[f]
}

// A ProofError says why a proof failed. Its [transport.Reason] is Unproven.
type ProofError struct {
	Failure Failure
	// Passing says that the next proof may well succeed, so the dialler should not back off.
	Passing bool
}

func (e *ProofError) Error() string {
	return "no proof that TCP leads to the same listener: " + [...]string{
		NotHeld:     "the TCP connection went elsewhere, or its address was translated",
		Busy:        "the listener can't hold a TCP connection, because too many wait for Accept or it has TCP_DEFER_ACCEPT",
		NoAnswer:    "the peer fell silent, or the fast transport failed",
		Declined:    "the dialler gave up",
		BadMessage:  "the peer sent a wrong message or secret",
		Unsupported: "the listener is an earlier release or another program",
	}[e.Failure]
}

var errUnproven = transport.NewError(transport.Unproven, "unproven")

func (*ProofError) Unwrap() error { return errUnproven }

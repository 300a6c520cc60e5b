package transport

import (
	"errors"
	"time"
)

// A Reason says why a transport did not connect. Package sdp counts fallbacks and
// shapes its errors by the reason alone, so it needs to know no transport's errors.
type Reason uint8

// The reasons. docs/troubleshooting.md explains them to users.
const (
	Other       Reason = iota
	NoListener         // nothing listens at the address on this transport
	Unavailable        // this host has no usable RDMA
	NoRoute            // no device of the transport leads to the peer
	NoAnswer           // the peer said nothing, now or lately
	NoMemory           // one end has no memory for another connection
	WrongDevice        // the route's device is not an allowed one
	Refused            // the listener is one of ours, and turned the dial down
	Unproven           // a listener answered, but did not show that TCP leads to it

	// NotApplicable means that the transport never serves such an address, as RDMA
	// never serves loopback. A dial reports the error of the last driver that it tried,
	// but passes over one with this reason if an earlier driver has failed too.
	NotApplicable

	// Reasons is how many there are.
	Reasons
)

// String returns the reason's key in sdp.Stats.Fallbacks.
func (r Reason) String() string {
	return [...]string{
		Other: "other", NoListener: "no-listener", Unavailable: "no-rdma", NoRoute: "no-route", NoAnswer: "no-answer",
		NoMemory: "no-memory", WrongDevice: "wrong-device", Refused: "refused", Unproven: "unproven", NotApplicable: "no-route",
	}[r]
}

// An Error is an error with its reason. It adds nothing to the text.
type Error struct {
	Reason Reason
	Err    error
	// Routine says that the driver could tell, without asking another host, that it has
	// nothing at the address. See [Notable].
	Routine bool
}

// NewError returns an error that has the reason and the text.
func NewError(reason Reason, text string) error {
	return &Error{Reason: reason, Err: errors.New(text)}
}

func (e *Error) Error() string { return e.Err.Error() }

func (e *Error) Unwrap() error { return e.Err }

// ReasonOf returns the reason of the first [Error] in err's tree, or else [Other].
func ReasonOf(err error) Reason {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Reason
	}
	return Other
}

// Notable returns err, or nil if err itself is a routine [Error], in which there is nothing more to
// find. Every dial to a plain server meets those, and searching them with package errors would
// take a sixth of the time that this library adds to it.
func Notable(err error) error {
	if e, ok := err.(*Error); ok && e.Routine { //nolint:errorlint // a wrapper may have added something
		return nil
	}
	return err
}

// A WaitError ends a dial that could fall back, and has waited in vain for an answer. It adds
// nothing to the text.
type WaitError struct {
	Waited time.Duration
	Err    error
}

func (e *WaitError) Error() string { return e.Err.Error() }

func (e *WaitError) Unwrap() error { return e.Err }

package sdp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/verbs"
)

var errNotAllowed = errors.New("not allowed by SDP_TRANSPORTS or Transports")

func outOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// descriptorError is package net's error for having no descriptor. It has to be
// a bare errno for the error around it to be temporary.
func descriptorError(call string, err error) error {
	if errors.Is(err, syscall.ENFILE) {
		return os.NewSyscallError(call, syscall.ENFILE)
	}
	return os.NewSyscallError(call, syscall.EMFILE)
}

// dialFailure gives the reason for a failed dial package net's shape.
func dialFailure(ctx context.Context, why error) error {
	switch {
	case outOfDescriptors(why):
		return descriptorError("socket", why)
	case errors.Is(ctx.Err(), context.Canceled):
		return canceledError{}
	case ctx.Err() != nil, errors.Is(why, context.DeadlineExceeded), errors.Is(why, syscall.ETIMEDOUT):
		return timeoutError{why}
	case errors.Is(why, shm.ErrNoListener):
		why = fmt.Errorf("%w: %w", syscall.ECONNREFUSED, why)
	}
	return os.NewSyscallError("connect", why)
}

type canceledError struct{}

func (canceledError) Error() string { return "operation was canceled" }

func (canceledError) Unwrap() error { return context.Canceled }

// A timeoutError ends a dial that ran out of time, and says what it waited for.
type timeoutError struct{ cause error }

func (e timeoutError) Error() string {
	if errors.Is(e.cause, fabric.ErrSilent) {
		return fabric.ErrSilent.Error() + ": i/o timeout"
	}
	if e.cause == context.DeadlineExceeded { //nolint:errorlint // bare, it has nothing to add
		return "i/o timeout"
	}
	return e.cause.Error() + ": i/o timeout"
}

func (timeoutError) Timeout() bool { return true }

func (timeoutError) Temporary() bool { return true }

func (e timeoutError) Unwrap() []error { return []error{e.cause, context.DeadlineExceeded} }

// fallbackReason sorts the errors that lead to TCP, for Stats.Fallbacks.
func fallbackReason(err error) string {
	if errors.Is(err, shm.ErrNoListener) {
		return "no-listener"
	}
	switch reject := rejection(err); {
	case errors.Is(err, fabric.ErrUnavailable):
		return "no-rdma"
	case errors.Is(err, fabric.ErrSilent):
		return "no-answer"
	case errors.Is(err, shm.ErrMemoryShort), errors.Is(err, fabric.ErrNoMemory), reject != nil && reject.Reason == sdpwire.NoMemory:
		return "no-memory"
	case errors.Is(err, fabric.ErrWrongDevice):
		return "wrong-device"
	case errors.Is(err, verbs.ErrNoDevice), errors.Is(err, fabric.ErrLoopback):
		return "no-route"
	case reject != nil && reject.Reason == 0:
		return "no-listener"
	case reject != nil:
		return "refused"
	}
	return "other"
}

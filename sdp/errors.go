package sdp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

var errNotAllowed = errors.New("not allowed by SDP_TRANSPORTS or Transports")

// descriptorError is package net's error for having no descriptor. It has to be
// a bare errno for the error around it to be temporary.
func descriptorError(call string, err error) error {
	if errors.Is(err, syscall.ENFILE) {
		return os.NewSyscallError(call, syscall.ENFILE)
	}
	return os.NewSyscallError(call, syscall.EMFILE)
}

// dialError gives a driver's error the shape that package net's has for the same cause. The
// note is added to what the driver says.
func dialError(ctx context.Context, why error, note string) error {
	switch {
	case spare.OutOfDescriptors(why):
		return descriptorError("socket", why)
	case errors.Is(ctx.Err(), context.Canceled):
		return canceledError{}
	case ctx.Err() != nil, errors.Is(why, context.DeadlineExceeded), errors.Is(why, syscall.ETIMEDOUT):
		return timeoutError{why, note}
	case transport.ReasonOf(why) == transport.NoListener && !errors.Is(why, syscall.ECONNREFUSED):
		why = fmt.Errorf("%w: %w", syscall.ECONNREFUSED, why)
	}
	if note != "" {
		why = fmt.Errorf("%w%s", why, note)
	}
	return os.NewSyscallError("connect", why)
}

type canceledError struct{}

func (canceledError) Error() string { return "operation was canceled" }

func (canceledError) Unwrap() error { return context.Canceled }

// A timeoutError ends a dial that ran out of time, and says what it waited for.
type timeoutError struct {
	cause error
	note  string
}

func (e timeoutError) Error() string {
	if silence, ok := errors.AsType[*transport.Error](e.cause); ok && silence.Reason == transport.NoAnswer {
		return silence.Error() + e.note + ": i/o timeout" // without the cause's own words for a timeout
	}
	if e.cause == context.DeadlineExceeded { //nolint:errorlint // bare, it has nothing to add
		return "i/o timeout"
	}
	return e.cause.Error() + e.note + ": i/o timeout"
}

func (timeoutError) Timeout() bool { return true }

func (timeoutError) Temporary() bool { return true }

func (e timeoutError) Unwrap() []error { return []error{e.cause, context.DeadlineExceeded} }

//go:build !linux

package shm

import (
	"context"
	"errors"
	"fmt"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

var errNotLinux = fmt.Errorf("shared memory needs Linux: %w", errors.ErrUnsupported)

// Listen fails, because the transport needs Linux.
func (Driver) Listen(transport.ListenConfig) (transport.Listener, error) {
	return nil, &transport.Error{Reason: transport.NotApplicable, Err: errNotLinux}
}

// Dial fails, because the transport needs Linux.
func (Driver) Dial(context.Context, transport.DialConfig) (transport.Stream, error) {
	return nil, errNotLinux
}

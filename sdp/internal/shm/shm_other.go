//go:build !linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

var errNotLinux = fmt.Errorf("shared memory needs Linux: %w", errors.ErrUnsupported)

// A Listener exists only on Linux.
type Listener struct{}

// Listen fails: the transport needs Linux.
func Listen(netip.AddrPort, bool, int) (*Listener, error) { return nil, errNotLinux }

// AllowFallback does nothing.
func (*Listener) AllowFallback() {}

// Accept fails: the transport needs Linux.
func (*Listener) Accept() (transport.Stream, error) { return nil, errNotLinux }

// Close fails: the transport needs Linux.
func (*Listener) Close() error { return errNotLinux }

// Dial fails: the transport needs Linux.
func Dial(context.Context, netip.AddrPort, netip.AddrPort) (transport.Stream, error) {
	return nil, errNotLinux
}

// DialQuickly fails: the transport needs Linux.
func DialQuickly(context.Context, netip.AddrPort, netip.AddrPort) (transport.Stream, error) {
	return nil, errNotLinux
}

// DropSpare has nothing to close.
func DropSpare() {}

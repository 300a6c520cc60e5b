// Package shm carries a byte stream between two programs on one host, through
// rings in a sealed memfd. The two meet on an abstract Unix socket, which then
// carries wake-ups and shows the peer's death. docs/shared-memory.md has the
// wire format and the guards.
package shm

import (
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A Driver implements the shm transport.
type Driver struct {
	// Peers remembers the addresses that have proved to be another host's.
	Peers *peers.Table
}

// Transports implements transport.Driver.
func (Driver) Transports() settings.TransportSet { return settings.SharedMemory.Only() }

// ErrMemoryShort is Dial's error when the connection is better off on TCP.
var ErrMemoryShort = transport.NewError(transport.NoMemory, "unread bytes have taken the memory that this process allows for buffers")

// ErrNoListener is Dial's error when the address is another host's, or when no
// listener of this wire version is there.
var ErrNoListener = transport.NewError(transport.NoListener, "no shared-memory listener at that address")

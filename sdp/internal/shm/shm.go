// Package shm carries a byte stream between two programs on one host, through
// rings in a sealed memfd. The two meet on an abstract Unix socket, which then
// carries wake-ups and shows the peer's death. docs/shared-memory.md has the
// wire format and the guards.
package shm

import (
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
)

// A Driver implements the shm transport.
type Driver struct {
	// Peers remembers the addresses that have proved to be another host's.
	Peers *peers.Table
}

// Transports implements transport.Driver.
func (Driver) Transports() settings.TransportSet { return settings.SharedMemory.Only() }

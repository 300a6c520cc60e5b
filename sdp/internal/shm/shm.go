// Package shm carries a byte stream between two programs on one host, through ring
// buffers in a sealed memfd. The dialler passes the memfd over an abstract Unix socket.
// After that the socket carries only doorbells, which are single bytes that wake a
// sleeping peer, and its end shows that the peer has closed or died.
// docs/shared-memory.md has the wire format and the guards against a hostile peer.
//
// The files, without their _linux suffix, are these:
//
//   - Formats: wire has the abstract names and the hello, and layout the memfd.
//   - Connecting: dial is the client. On the server, listen opens the sockets, accept
//     serves them, and handshake checks a hello. In advert, a listener tells diallers
//     that it exists, and in drain it makes way for a successor. selftest checks that the
//     kernel supports all of this.
//   - The proof that TCP leads to the same listener: claim is the dialler's side, and proofs
//     keeps its results. prove is the listener's side. channel carries the messages.
//   - Addresses: route, owner and netlink ask the kernel about routes and users. port
//     and pairs keep each connection's pair of addresses unique. monitor notices when an
//     address leaves the host, and pause stops and resets its connections.
//   - The stream: conn is one end, and read and write move its bytes. room chooses where
//     they go. wait sleeps and wakes.
//   - Memory: memory makes and maps the memfd, and mappings limits how many there are.
//     pages allocates a writer's pages, and sweep and orphan free them.
//   - Support: sys has the raw socket calls, close closes sockets without blocking,
//     blockset is a bit set, and race informs the race detector.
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

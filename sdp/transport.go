package sdp

import (
	"fmt"
	"net"
	"strings"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A Transport is what carries a connection's bytes. The zero value is none of
// ours, and prints as "unknown".
type Transport uint8

// The transports, which print as "tcp", "shm", "rdma" and "rsocket".
const (
	TCP          Transport = 1 + iota // plain TCP, with any peer
	SharedMemory                      // rings in memory, between programs on one host
	RDMA                              // SDP messages on a queue pair
	Rsocket                           // the rsockets protocol on a queue pair
)

// String returns the transport's name, as SDP_TRANSPORTS takes it.
func (t Transport) String() string { return settings.Transport(t).String() }

// MarshalText returns the transport's name.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads a transport's name, in any case.
func (t *Transport) UnmarshalText(text []byte) error {
	parsed, ok := settings.ParseTransport(strings.ToLower(strings.TrimSpace(string(text))))
	if !ok {
		return fmt.Errorf("unknown transport %q: the names are shm, rdma, rsocket and tcp", text)
	}
	*t = Transport(parsed)
	return nil
}

// TransportOf returns the transport that c is using now. An RDMA connection gives TCP
// for as long as it has moved there. TransportOf sees through a tls.Conn, any
// other wrapper that has its NetConn method, and any struct that embeds a connection, as those of
// netutil.LimitListener do.
func TransportOf(c net.Conn) Transport {
	for range maxWrappers {
		switch inner := c.(type) {
		case *Conn:
			if !inner.ok() {
				return 0
			}
			if mover, ok := inner.c.stream.(transport.Mover); ok && mover.OnTCP() {
				return TCP
			}
			return Transport(inner.c.stream.Transport())
		case *net.TCPConn:
			if inner == nil || connOf(inner) == nil {
				return TCP
			}
			c = connOf(inner)
		case interface{ NetConn() net.Conn }:
			c = inner.NetConn()
		case nil:
			return 0
		default:
			c = embeddedConn(inner)
		}
	}
	return 0
}

// maxWrappers ends the search in a wrapper that leads back to itself.
const maxWrappers = 64

// accelerated reports whether the network is one that the drivers can carry.
func accelerated(network string) bool {
	return network == "tcp" || network == "tcp4" || network == "tcp6"
}

package sdp

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/internal/settings"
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

func (t Transport) valid() bool { return t >= TCP && t <= Rsocket }

// String returns the transport's name, as SDP_TRANSPORTS takes it.
func (t Transport) String() string {
	if !t.valid() {
		return "unknown"
	}
	return settings.TransportNames[t-1]
}

// MarshalText returns the transport's name.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads a transport's name, in any case.
func (t *Transport) UnmarshalText(text []byte) error {
	i := slices.Index(settings.TransportNames[:], strings.ToLower(strings.TrimSpace(string(text))))
	if i < 0 {
		return fmt.Errorf("unknown transport %q: the names are shm, rdma, rsocket and tcp", text)
	}
	*t = Transport(i + 1)
	return nil
}

// TransportOf returns the transport of c. It sees through a tls.Conn, and any
// other wrapper that has its NetConn method.
func TransportOf(c net.Conn) Transport {
	for {
		switch inner := c.(type) {
		case *Conn:
			if inner == nil || inner.c == nil {
				return 0
			}
			return inner.c.transport
		case *net.TCPConn:
			return TCP
		case interface{ NetConn() net.Conn }:
			c = inner.NetConn()
		default:
			return 0
		}
	}
}

// A transportSet has a bit for each transport.
type transportSet uint8

func (t Transport) only() transportSet { return 1 << (t - 1) }

func (s transportSet) has(t Transport) bool { return t.valid() && s&t.only() != 0 }

func (s transportSet) hasFabric() bool { return s.has(RDMA) || s.has(Rsocket) }

func accelerated(network string) bool {
	return network == "tcp" || network == "tcp4" || network == "tcp6"
}

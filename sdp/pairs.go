package sdp

import (
	"net/netip"
	"sync"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Programs trust the ports below firstUserPort, so we never make one up.
const (
	firstUserPort = 1024
	userPorts     = 1<<16 - firstUserPort
)

var ephemeralPorts = sync.OnceValues(limits.EphemeralPorts)

// An addrPair is the addresses of a connection's two ends.
type addrPair struct{ local, remote netip.AddrPort }

func addrsOf(s transport.Stream) addrPair {
	local, remote := s.Addrs()
	return addrPair{local, remote}
}

// A pairTable holds the addresses of a listener's open Conns, to keep them
// distinct. Programs key their tables by RemoteAddr, and TCP never repeats a pair
// while either end has it open. Our transports free a port when the client
// closes, and each has a port space of its own.
type pairTable struct {
	mu   sync.Mutex
	open map[addrPair]struct{}
	next int // where the search for an unused port goes on
}

// claim takes p or, if that is in use, p with another remote port, as a NAT
// would. It fails if every port is in use.
func (t *pairTable) claim(p addrPair) (_ addrPair, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.take(p) {
		return p, true
	}
	// The table lacks TCP's clients, so the ephemeral ports are the last resort.
	low, high := ephemeralPorts()
	for _, ephemeral := range []bool{false, true} {
		for range userPorts {
			t.next = (t.next + 1) % userPorts
			port := uint16(firstUserPort + t.next)
			p.remote = netip.AddrPortFrom(p.remote.Addr(), port)
			if (low <= port && port <= high) == ephemeral && t.take(p) {
				return p, true
			}
		}
	}
	return addrPair{}, false
}

func (t *pairTable) take(p addrPair) bool {
	if t.open == nil {
		t.open = map[addrPair]struct{}{}
	}
	before := len(t.open)
	t.open[p] = struct{}{}
	return len(t.open) > before
}

func (t *pairTable) release(p addrPair) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.open, p)
}

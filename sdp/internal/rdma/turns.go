package rdma

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// One fault moves all the connections to a host. If they all dialled at once to move back, each
// could time out behind the others and try again, while the peer worked on requests that had
// been given up. So they take turns.
const (
	dialsPerHost = 2
	// longestTurn keeps a request that was lost from holding up the others until it times out.
	longestTurn = time.Second
)

// turns bounds the dials for later paths that are under way to each host.
type turns struct {
	mu    sync.Mutex
	hosts map[netip.Addr]*hostTurns // has only those with a dial that runs or waits
}

type hostTurns struct {
	taken chan struct{}
	dials int
}

// take waits for a turn, which lasts until end is called or for longestTurn.
func (t *turns) take(ctx context.Context, host netip.Addr) (end func(), err error) {
	h := t.count(host, 1)
	select {
	case h.taken <- struct{}{}:
	case <-ctx.Done():
		t.count(host, -1)
		return nil, ctx.Err()
	}
	release := sync.OnceFunc(func() {
		<-h.taken
		t.count(host, -1)
	})
	timer := realtime.AfterFunc(longestTurn, release)
	return func() {
		timer.Stop()
		release()
	}, nil
}

func (t *turns) count(host netip.Addr, more int) *hostTurns {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.hosts[host]
	if h == nil {
		h = &hostTurns{taken: make(chan struct{}, dialsPerHost)}
		t.hosts[host] = h
	}
	if h.dials += more; h.dials == 0 {
		delete(t.hosts, host)
	}
	return h
}

package shm

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

const (
	// proofLifetime is how long after its start a proof stands for other dials too. A new firewall
	// rule or address translation can go unheeded for this long.
	proofLifetime = time.Second
	// proofWait is how long after its start other dials wait for a proof, rather than make their
	// own. It is far more than one takes, and little beside the wait for a stopped listener.
	proofWait = 100 * time.Millisecond
)

// An identity tells a listener from any other, even a later one of the same process.
type identity struct {
	cred     unix.Ucred
	instance instance
}

// A proofKey is what TCP was shown to do.
type proofKey struct {
	src      netip.Addr
	dst      netip.AddrPort
	zone     uint32
	wildcard bool // A listener that comes to take dst itself is another one.
}

// A proof is one that is under way or has lately succeeded.
type proof struct {
	key    proofKey
	start  time.Duration // on realtime's clock
	expiry *time.Timer   // drops it
	done   chan struct{} // closed when the proof ends, after the fields below are set
	ended  bool
	good   bool // other dials may rely on it
	by     identity
}

// proofs serves every network namespace. A proof from another one names an instance that a
// dial won't find.
var proofs proofCache

// A proofCache spares repeated and concurrent dials a proof each. The methods that take a proof
// do nothing if it is nil.
type proofCache struct {
	mu     sync.Mutex
	latest map[proofKey]*proof
}

// find returns a good proof as kept, if there is one or one soon succeeds. Otherwise the caller
// must make its own, and if first is not nil, end that with keep, forgo or drop.
func (pc *proofCache) find(ctx context.Context, key proofKey) (kept, first *proof) {
	pc.mu.Lock()
	p, now := pc.latest[key], realtime.Now()
	if p == nil || now-p.start >= proofLifetime {
		defer pc.mu.Unlock()
		return nil, pc.begin(key, now)
	}
	ended := p.ended
	pc.mu.Unlock()
	if !ended {
		select {
		case <-p.done:
		case <-time.After(p.start + proofWait - now):
			return nil, nil
		case <-ctx.Done():
			return nil, nil
		}
	}
	if !p.good {
		return nil, nil
	}
	return p, nil
}

func (pc *proofCache) begin(key proofKey, now time.Duration) *proof {
	if pc.latest == nil {
		pc.latest = map[proofKey]*proof{}
	}
	p := &proof{key: key, start: now, done: make(chan struct{})}
	pc.latest[key] = p
	p.expiry = time.AfterFunc(proofLifetime, func() { pc.drop(p) })
	return p
}

// keep ends a proof that has succeeded.
func (pc *proofCache) keep(p *proof, by identity) {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if p != nil && !p.ended {
		p.good, p.by = true, by
		p.end()
	}
}

// forgo ends a proof whose listener wants one for each dial. For the rest of its lifetime, dials
// do not wait for each other.
func (pc *proofCache) forgo(p *proof) {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	if p != nil {
		p.end()
	}
}

// drop ends a proof that has failed, or forgets one that no longer holds.
func (pc *proofCache) drop(p *proof) {
	if p == nil {
		return
	}
	pc.mu.Lock()
	defer pc.mu.Unlock()
	p.expiry.Stop()
	if p.end(); pc.latest[p.key] == p {
		delete(pc.latest, p.key)
	}
}

func (p *proof) end() {
	if !p.ended {
		p.ended = true
		close(p.done)
	}
}

package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// A spin is charged to the cgroup's CPU quota like any work, and a cgroup that runs
// out is stopped for the rest of the period.
const (
	// Under a quota we spin only while the process uses less than this share of it,
	// which leaves as much for a peer in the same cgroup.
	quotaShare = 0.45
	// Unused time is saved up to this fraction of one period's quota, so that the
	// bursts of both still fit.
	savingsShare = 25
	// If the cgroup is throttled all the same, nothing spins for this long.
	throttledPause = 5 * time.Second
)

var quota quotaGuard

// A quotaGuard pauses all spinning. Its times are on realtime's clock.
type quotaGuard struct {
	_           [64]byte
	nextCheck   atomic.Int64
	pausedUntil atomic.Int64
	_           [64]byte

	mu     sync.Mutex // held by the waiter that checks
	budget budget
}

func (g *quotaGuard) allowsSpin(now time.Duration) bool {
	if int64(now) >= g.nextCheck.Load() {
		g.check(now)
	}
	return int64(now) >= g.pausedUntil.Load()
}

func (g *quotaGuard) check(now time.Duration) {
	if !g.mu.TryLock() {
		return
	}
	defer g.mu.Unlock()
	var pause time.Duration
	if q := limits.CPUQuota(); q.Time > 0 && q.Processors() < float64(runtime.NumCPU()) {
		if pause = g.budget.charge(q, now, ownUsage().total); pause > 0 {
			g.pausedUntil.Store(int64(now + pause))
		}
	}
	g.nextCheck.Store(int64(now + max(pause, checkInterval)))
}

// A budget is a token bucket of processor time.
type budget struct {
	at, used  time.Duration // at the last charge
	throttled int64
	balance   time.Duration
}

// charge takes the processor time that the process has used by now, and returns
// for how long nothing may spin.
func (b *budget) charge(q limits.Quota, now, used time.Duration) time.Duration {
	rate := q.Processors() * quotaShare
	if rate < 1 {
		// Spinning on and off would leave the two ends on different processors, where each
		// wake-up costs more than the spins have saved.
		return time.Second
	}
	was := *b
	b.at, b.used, b.throttled = now, used, q.Throttled
	if was.at == 0 {
		return 0
	}
	b.balance += time.Duration(rate*float64(now-was.at)) - (used - was.used)
	b.balance = min(max(b.balance, -q.Time), q.Time/savingsShare)
	switch {
	case q.Throttled > was.throttled:
		return throttledPause
	case b.balance < 0:
		return max(time.Duration(float64(-b.balance)/rate), checkInterval)
	}
	return 0
}

package spin

import (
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
	// If the cgroup is throttled all the same, nothing spins for this long, which is
	// fifty of the usual periods, so that our trials show in few of them.
	throttledPause = 5 * time.Second
)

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

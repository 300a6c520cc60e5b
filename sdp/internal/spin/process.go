package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// Spinning is free only if nobody else wants the processor and no quota is being
// charged for it. Whichever waiter is about to spin checks both for the whole
// process, once in checkInterval.
const checkInterval = 2 * time.Millisecond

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

var process monitor

// A monitor watches what spinning costs others. Its times are on realtime's clock.
type monitor struct {
	_           [64]byte
	nextCheck   atomic.Int64
	contended   atomic.Bool
	pausedUntil atomic.Int64
	_           [64]byte

	mu         sync.Mutex // held by the waiter that checks
	sample     usageSample
	nextSample time.Duration
	budget     budget
}

// isContended looks again if it is due, since the answer keeps waiters from spinning
// and so from calling maySpin.
func (m *monitor) isContended(now time.Duration) bool {
	if !m.contended.Load() {
		return false
	}
	m.maySpin(now)
	return m.contended.Load()
}

func (m *monitor) maySpin(now time.Duration) bool {
	if int64(now) >= m.nextCheck.Load() {
		m.check(now)
	}
	return int64(now) >= m.pausedUntil.Load()
}

func (m *monitor) check(now time.Duration) {
	if !m.mu.TryLock() {
		return
	}
	defer m.mu.Unlock()
	m.nextCheck.Store(int64(now + checkInterval))
	if q := limits.CPUQuota(); q.Time > 0 && q.Processors() < float64(runtime.NumCPU()) {
		if pause := m.budget.charge(q, now, processorTime()); pause > 0 {
			m.pausedUntil.Store(int64(now + pause))
			m.nextCheck.Store(int64(now + pause))
			return
		}
	}
	if now >= m.nextSample {
		sample := usageSample{hostUsage(), processorTime()}
		m.contended.Store(sample.contendedSince(m.sample))
		m.sample, m.nextSample = sample, now+min(max(shortestSample, sampleFactor*(realtime.Now()-now)), longestSample)
	}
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
	was := *b
	b.at, b.used, b.throttled = now, used, q.Throttled
	if was.at == 0 {
		return 0
	}
	rate := q.Processors() * quotaShare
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

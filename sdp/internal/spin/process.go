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
const checkInterval = time.Millisecond

const (
	// To find out whether other threads are waiting, we offer them the processor.
	// One that keeps it for longYield is busy, where a kernel thread or the runtime's
	// monitor would be done in microseconds. Linux's time slices start at 700 µs.
	longYield = 500 * time.Microsecond
	// Each such offer delays a call by a time slice, so they become rarer for as long
	// as they are taken up. It takes calmChecks that aren't to forget that.
	firstContention = 4 * time.Millisecond
	lastContention  = 2 * time.Second
	calmChecks      = 16
)

const (
	// Under a quota we spin only while the process uses less than a third of it, which
	// leaves as much for the peer, if it shares the cgroup, and as much for bursts.
	quotaShare = 3
	// Unused time is saved up to this fraction of one period's quota.
	savingsShare = 8
	// If the cgroup is throttled all the same, nothing spins for this long.
	throttledPause = 5 * time.Second
)

var process monitor

// A monitor watches what spinning costs others. Its times are on realtime's clock.
type monitor struct {
	_              [64]byte
	nextCheck      atomic.Int64
	contendedUntil atomic.Int64
	pausedUntil    atomic.Int64
	_              [64]byte

	mu         sync.Mutex // held by the waiter that checks
	contention contention
	budget     budget
}

func (m *monitor) contended(now time.Duration) bool { return int64(now) < m.contendedUntil.Load() }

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
	if !m.contended(now) {
		start := realtime.Now()
		yieldThread()
		end := realtime.Now()
		m.contendedUntil.Store(int64(end + m.contention.offered(end-start)))
	}
}

// A contention learns from offers of the processor whether others want it.
type contention struct {
	lasts time.Duration // what offered last returned, other than 0
	calm  int           // offers since then
}

// offered takes the time that an offer took, and returns for how long to assume
// that others are waiting.
func (c *contention) offered(took time.Duration) time.Duration {
	if took < longYield {
		if c.calm++; c.calm >= calmChecks {
			c.lasts = 0
		}
		return 0
	}
	c.lasts, c.calm = min(max(4*c.lasts, firstContention), lastContention), 0
	return c.lasts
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
	rate := q.Processors() / quotaShare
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

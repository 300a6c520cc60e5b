package spin

import (
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

const ms = time.Millisecond

func TestContention(t *testing.T) {
	was := usageSample{Usage: limits.Usage{User: time.Hour, Idle: time.Hour}, own: processUsage{time.Minute, time.Minute}}
	for _, c := range []struct {
		name            string
		user, idle, own time.Duration
		want            bool
	}{
		{"we and a peer fill two processors", 100 * ms, 0, 49 * ms, false},
		{"we park beside a busy process", 90 * ms, 10 * ms, 5 * ms, false},
		{"we spin beside three busy processes", 100 * ms, 0, 20 * ms, true},
		{"we park beside them", 100 * ms, 0, 2 * ms, true},
		{"a large host that is full", 3200 * ms, 0, 500 * ms, true},
		{"a software device fills our processor", 10 * ms, 0, 10 * ms, false},
		{"a sandbox that counts nothing", 0, 0, 50 * ms, false},
	} {
		now := usageSample{Usage: limits.Usage{User: was.User + c.user, Idle: was.Idle + c.idle}, own: processUsage{time.Minute + c.own, time.Minute + c.own}}
		assert.Equal(t, c.want, now.contendedSince(was), c.name)
	}
}

func TestContendedSpinsAreShortAndLeaveNoMark(t *testing.T) {
	defer host.contended.Store(false)
	defer host.nextCheck.Store(0)
	host.contended.Store(true)
	host.nextCheck.Store(math.MaxInt64)
	var s counted
	w := New(&s, new(atomic.Uint32), time.Hour)
	usual := w.policy
	for range 100 {
		w.Wait(0) // which would take an hour under the usual policy
	}
	assert.Equal(t, 100, s.parks)
	assert.Equal(t, usual, w.policy)
}

// spinUnder plays a process that uses load of a processor while it parks and two
// whole ones while it spins. It returns the most that it used in a period, and the
// share of the time that it spun.
func spinUnder(q limits.Quota, load float64) (peak time.Duration, spun float64) {
	const total = 10 * time.Second
	var b budget
	var used, usedBefore, pausedUntil time.Duration
	for now := ms; now <= total; now += ms {
		if now >= pausedUntil {
			pausedUntil = now + b.charge(q, now, used)
		}
		if now >= pausedUntil {
			used, spun = used+2*ms, spun+float64(ms)/float64(total)
		} else {
			used += time.Duration(load * float64(ms))
		}
		if now%q.Period == 0 {
			peak, usedBefore = max(peak, used-usedBefore), used
		}
	}
	return peak, spun
}

func TestSpinningKeepsWellWithinAQuota(t *testing.T) {
	three := limits.Quota{Time: 300 * ms, Period: 100 * ms}
	peak, spun := spinUnder(three, 0.3)
	assert.Less(t, 2*peak, three.Time, "two such processes should fit")
	assert.Greater(t, spun, 0.5)

	peak, spun = spinUnder(three, 2.7)
	assert.Less(t, peak, three.Time, "a load that fits without spinning")
	assert.Less(t, spun, 0.01)

	_, spun = spinUnder(limits.Quota{Time: 800 * ms, Period: 100 * ms}, 0.1)
	assert.Greater(t, spun, 0.99, "a quota with room to spare")

	_, spun = spinUnder(limits.Quota{Time: 200 * ms, Period: 100 * ms}, 0.1)
	assert.Zero(t, spun, "a quota with no room for one processor to spin all the time")
}

func TestThrottlingStopsSpinning(t *testing.T) {
	var b budget
	q := limits.Quota{Time: 400 * ms, Period: 100 * ms, Throttled: 7}
	assert.Zero(t, b.charge(q, time.Second, 0))
	assert.Zero(t, b.charge(q, 2*time.Second, 0))
	q.Throttled++
	assert.Equal(t, throttledPause, b.charge(q, 3*time.Second, 0))
}

func TestLongYieldsTakeABoundedShare(t *testing.T) {
	// lost returns the share of a second that goes on yields, if each takes so long.
	lost := func(took time.Duration) float64 {
		var b yieldBucket
		var sum time.Duration
		for now := time.Hour; now < time.Hour+time.Second; now += threadInterval {
			if int64(now) >= b.allowedAt.Load() {
				b.charge(now, now+took)
				now, sum = now+took, sum+took
			}
		}
		return sum.Seconds()
	}
	assert.InDelta(t, 0.5, lost(threadInterval), 0.01, "short yields are not limited")
	assert.InDelta(t, 0.1, lost(ms), 0.015)
	assert.InDelta(t, 0.1, lost(4*ms), 0.015)

	var b yieldBucket
	b.charge(time.Hour, time.Hour+yieldBurst)
	assert.LessOrEqual(t, b.allowedAt.Load(), int64(time.Hour+yieldBurst), "one burst is free")
	b.charge(time.Hour, 2*time.Hour)
	assert.Less(t, b.allowedAt.Load(), int64(2*time.Hour+time.Second), "the process was stopped for an hour")
}

func TestSamplesTakeASmallShareOfTheProcessesTime(t *testing.T) {
	const us, ms = time.Microsecond, time.Millisecond
	for _, c := range []struct{ used, took, want time.Duration }{
		{100 * ms, 100 * us, shortestSample},
		{200 * ms, 400 * us, 80 * ms},
		{5 * ms, 100 * us, 400 * ms},
		{0, 100 * us, longestSample},
	} {
		next := usageSample{own: processUsage{total: c.used}, at: 100 * ms, took: time.Second}
		assert.InDelta(t, c.want, next.intervalAfter(usageSample{took: c.took}), float64(us), "%+v", c)
	}
}

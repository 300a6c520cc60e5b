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

// A load is the share of a processor that the process uses at a time, and whether others then want them all.
type load func(now time.Duration) (own float64, othersBusy bool)

// sampleUnder plays ten seconds of a load. It returns the share of the process's time that went on samples,
// and when it first found the processors contended.
func sampleUnder(l load, took time.Duration) (share float64, found time.Duration) {
	var s sampler
	var sample usageSample
	var spent, lastCheck time.Duration
	for now := checkInterval; now < 10*time.Second; now += checkInterval {
		own, othersBusy := l(now)
		used := time.Duration(own * float64(checkInterval))
		sample.at, sample.took, sample.own.total = now, took, sample.own.total+used
		if othersBusy {
			sample.User += 2*checkInterval - used
		} else {
			sample.Idle += checkInterval
		}
		switch {
		case own == 0:
			continue
		case now-lastCheck > asleepAfter:
			s.woke(now)
		case now >= s.next && s.due(now, sample.own.total):
			spent += took
			if contended, known := s.add(sample); contended && known && found == 0 {
				found = now
			}
		}
		lastCheck = now
	}
	return float64(spent) / float64(sample.own.total), found
}

func TestSamplesTakeASmallShareOfTheProcessesTime(t *testing.T) {
	for name, l := range map[string]load{
		"heavy traffic": func(time.Duration) (float64, bool) { return 1, false },
		"light traffic": func(time.Duration) (float64, bool) { return 0.1, false },
		"short bursts": func(now time.Duration) (float64, bool) {
			if now%(50*ms) < 6*ms {
				return 1, false
			}
			return 0, false
		},
	} {
		for _, took := range []time.Duration{ms / 10, ms / 3} {
			share, _ := sampleUnder(l, took)
			assert.Positive(t, share, "%s, %v", name, took)
			assert.Less(t, share, 0.01, "%s, %v", name, took)
		}
	}
}

func TestABusyHostIsFoundSoonAfterLightTraffic(t *testing.T) {
	for start := 3 * time.Second; start < 4*time.Second; start += 70 * ms {
		_, found := sampleUnder(func(now time.Duration) (float64, bool) {
			if now < start {
				return 0.01, false
			}
			return 0.5, true
		}, ms/10)
		assert.Greater(t, found, start)
		assert.LessOrEqual(t, found-start, 4*sampleSpan)
	}
}

package spin

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

const ms = time.Millisecond

func TestContentionIsAssumedForLongerWhileItLasts(t *testing.T) {
	var c contention
	assert.Zero(t, c.offered(50*time.Microsecond))
	for _, want := range []time.Duration{4 * ms, 16 * ms, 64 * ms, 256 * ms, 1024 * ms, 2000 * ms, 2000 * ms} {
		assert.Equal(t, want, c.offered(3*ms))
		assert.Zero(t, c.offered(0), "one offer that finds nobody proves little")
	}
	for range calmChecks {
		c.offered(0)
	}
	assert.Equal(t, 4*ms, c.offered(3*ms))
}

// spinUnder plays a process that uses load of a processor while it parks and a
// whole one while it spins. It returns the most that it used in a period, and the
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
			used, spun = used+ms, spun+float64(ms)/float64(total)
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
	half := limits.Quota{Time: 50 * ms, Period: 100 * ms}
	peak, spun := spinUnder(half, 0.05)
	assert.Less(t, 2*peak, half.Time, "two such processes should fit")
	assert.Greater(t, spun, 0.05)

	peak, spun = spinUnder(half, 0.45)
	assert.Less(t, peak, half.Time, "a load that fits without spinning")
	assert.Less(t, spun, 0.001)

	_, spun = spinUnder(limits.Quota{Time: 400 * ms, Period: 100 * ms}, 0.1)
	assert.Greater(t, spun, 0.99, "a quota with room to spare")
}

func TestThrottlingStopsSpinning(t *testing.T) {
	var b budget
	q := limits.Quota{Time: 50 * ms, Period: 100 * ms, Throttled: 7}
	assert.Zero(t, b.charge(q, time.Second, 0))
	assert.Zero(t, b.charge(q, 2*time.Second, 0))
	q.Throttled++
	assert.Equal(t, throttledPause, b.charge(q, 3*time.Second, 0))
}

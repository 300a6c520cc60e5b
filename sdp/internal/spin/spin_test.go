package spin

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// play runs waits that take spun when spinning and parked when not, and returns
// the share of them that spun, and of their time that went on spinning.
func play(p *policy, waits int, spun, parked time.Duration) (attempts, busy float64) {
	var spinning, total time.Duration
	for range waits {
		switch {
		case p.skip > 0:
			p.skip--
			p.slept(parked)
			total += parked
			continue
		case spun > p.limit:
			spinning, total = spinning+p.limit, total+parked
			p.ranOut()
		default:
			spinning, total = spinning+spun, total+spun
			p.took(spun)
		}
		attempts++
	}
	return attempts / float64(waits), float64(spinning) / float64(total)
}

func TestSpinningLastsOnlyWhileItPays(t *testing.T) {
	const us = time.Microsecond
	p := newPolicy(-1)
	// One policy meets each in turn, so it must also unlearn the one before.
	for _, c := range []struct {
		name         string
		spun, parked time.Duration
		software     bool
		pays         bool
	}{
		{"a quick peer", 2 * us, 25 * us, false, true},
		{"a message every millisecond", 970 * us, 1000 * us, false, false},
		{"an emulated device, where waking is slow", 200 * us, 1000 * us, true, true},
		{"a message every millisecond there", 1000 * us, 1000 * us, true, false},
		{"a busy virtual machine, where waking is slow", 150 * us, 450 * us, false, true},
		{"a peer that thinks", 300 * us, 330 * us, false, false},
		{"an idle connection", time.Second, time.Second, false, false},
		{"a quick peer again", 2 * us, 25 * us, false, true},
	} {
		p.software = c.software
		play(&p, 3000, c.spun, c.parked)
		attempts, busy := play(&p, 10_000, c.spun, c.parked)
		if c.pays {
			assert.Greater(t, attempts, 0.98, c.name)
		} else {
			assert.Less(t, busy, 0.01, c.name)
		}
	}
}

func parkedFor(d time.Duration, software bool) policy {
	p := newPolicy(-1)
	p.software = software
	for range p.samples {
		p.slept(d)
	}
	return p
}

func TestASlowPeerCostsOnlyAFewShortSpins(t *testing.T) {
	p := parkedFor(time.Millisecond, false)
	attempts, busy := play(&p, 1000, 850*time.Microsecond, time.Millisecond)
	assert.Equal(t, shortestLimit, p.limit)
	assert.Less(t, attempts, 0.02)
	assert.Less(t, busy, 0.002)
}

func TestLongSpinsOnASoftwareDeviceAreJudgedTogether(t *testing.T) {
	p := parkedFor(time.Millisecond, true)
	p.skip = 0
	p.took(1100 * time.Microsecond)
	assert.Zero(t, p.skip)
	for range 10 {
		p.took(1100 * time.Microsecond)
	}
	assert.Positive(t, p.skip)
}

func TestAShortHiccupCostsFewWaits(t *testing.T) {
	const us = time.Microsecond
	p := newPolicy(-1)
	for range 100 {
		play(&p, 100, 20*us, 80*us)
		play(&p, 20, time.Millisecond, 80*us)
	}
	attempts, _ := play(&p, 100, 20*us, 80*us)
	assert.Greater(t, attempts, 0.9)
}

func TestStopsGrowAndAreForgotten(t *testing.T) {
	p := newPolicy(-1)
	missesUntilStop := func() (n int) {
		for p.skip = 0; p.skip == 0; n++ {
			p.ranOut()
		}
		return n
	}
	for _, want := range [][2]int{{1, 2}, {2, 4}, {2, 8}} {
		misses := missesUntilStop()
		assert.Equal(t, want, [2]int{misses, p.skip})
	}
	for range 1000 {
		p.won()
	}
	misses := missesUntilStop()
	assert.Equal(t, [2]int{14, 2}, [2]int{misses, p.skip})
}

func TestAFixedLimitIsKept(t *testing.T) {
	p := newPolicy(20 * time.Microsecond)
	attempts, _ := play(&p, 10_000, 200*time.Microsecond, time.Millisecond)
	assert.Less(t, attempts, 0.01)
	assert.Equal(t, 20*time.Microsecond, p.limit)
}

// A counted source is ready when it is told to be, and never really parks.
type counted struct {
	ready        atomic.Bool
	polls, parks int
}

func (c *counted) Ready() bool {
	c.polls++
	return c.ready.Load()
}

func (c *counted) Park() { c.parks++ }

func TestNoSpinningWhenToldOrWithOneProcessor(t *testing.T) {
	var s counted
	told := New(&s, new(atomic.Uint32), 0)
	told.Wait(0)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	alone := New(&s, new(atomic.Uint32), time.Second)
	alone.Wait(0)
	assert.Equal(t, [2]int{0, 2}, [2]int{s.polls, s.parks})
}

func TestQuickWaitsGoUncheckedOnlyAFewAtATime(t *testing.T) {
	var s counted
	s.ready.Store(true)
	w := Waiter{source: &s, stop: new(atomic.Uint32), procs: 1 << 20, policy: newPolicy(time.Hour), untimed: untimedWaits}
	for range untimedWaits {
		w.Wait(0)
	}
	assert.Zero(t, w.epoch, "none has read the clock")
	w.Wait(0)
	assert.NotZero(t, w.epoch)
}

func TestASpinnerRunsWhoeverWantsItsProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var s counted
	w := Waiter{source: &s, stop: new(atomic.Uint32), procs: 1 << 20, policy: newPolicy(time.Hour), whileContended: newPolicy(time.Hour)}
	go s.ready.Store(true)
	w.Wait(0)
	assert.Zero(t, s.parks)
	assert.Less(t, s.polls, tightPolls+10, "it went on until it was preempted")
}

func TestNoPollOfASoftwareDeviceFollowsAnotherAtOnce(t *testing.T) {
	for software, polls := range map[bool]int{false: tightPolls, true: 0} {
		var s counted
		w := New(&s, new(atomic.Uint32), -1)
		if software {
			w.YieldToDevice()
		}
		w.pollTightly(tightPolls)
		assert.Equal(t, polls, s.polls, "software: %v", software)
	}
}

func TestAWaitForASlowPeerParksUntilThePeerIsQuick(t *testing.T) {
	var s counted
	w := Waiter{source: &s, stop: new(atomic.Uint32), procs: 1 << 20, policy: parkedFor(time.Millisecond, false)}
	w.policy.skip, w.whileContended.skip = 0, 1 // so that the state of the host plays no part
	w.Wait(0)
	assert.Equal(t, [2]int{freeYields, 1}, [2]int{s.polls, s.parks})
	for range w.policy.samples {
		w.policy.slept(30 * time.Microsecond)
	}
	assert.False(t, w.policy.peerIsSlow())
}

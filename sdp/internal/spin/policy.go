package spin

import (
	"slices"
	"time"
)

// What parking costs differs a hundredfold between machines. So a spin is judged,
// and its limit set, by how long this side's waits take when it parks.
const (
	shortestLimit = 100 * time.Microsecond
	longestLimit  = 4 * time.Millisecond
	limitFactor   = 4

	// A spin pays if it takes less than breakEven percent of a parked wait. The
	// balance sums the differences, and spinning stops when it is overdrawn.
	breakEven   = 70
	overdrawn   = -90
	fullBalance = 4000

	// The first waits are for the peer to accept, which needs the processor.
	openingWaits = 2

	// Each stop is twice as many waits as the one before, until spins have earned
	// recovered. Two ends that both park are slow for each other, so stops that
	// grew faster would outlast their cause, such as a garbage collection.
	firstPause = 2
	lastPause  = 2048
	recovered  = 4 * breakEven
	// Long spins that succeed but save nothing show a slow peer, not a hiccup, and
	// each costs as much as dozens of parked waits. After those a stop grows faster.
	futileSpin   = 5 * shortestLimit
	futileGrowth = 8

	// After spinning for this many parked waits' time, a few waits park, in case
	// the traffic has changed.
	reviewAfter = 512
)

// A policy learns whether spinning pays.
type policy struct {
	fixed bool // the limit is the operator's, and any spin within it pays
	limit time.Duration

	samples [5]time.Duration // of waits that parked from the start
	taken   uint
	parked  time.Duration // their median

	balance int
	pause   int  // the length of the last stop
	skip    int  // waits left in this one
	grace   bool // after a stop one spin may run out for free, since the peer has been parking too
	spun    time.Duration
}

func newPolicy(limit time.Duration) policy {
	if limit >= 0 {
		return policy{fixed: true, limit: limit}
	}
	return policy{limit: shortestLimit, parked: shortestLimit / limitFactor, skip: openingWaits}
}

// won records a spin that cost next to nothing.
func (p *policy) won() {
	if p.balance = min(p.balance+breakEven, fullBalance); p.balance >= recovered {
		p.pause = 0
	}
}

// took records a spin that ended the wait after d.
func (p *policy) took(d time.Duration) {
	if !p.fixed && d > shortestLimit {
		p.balance -= int(100 * min(d, p.limit) / min(p.parked, p.limit))
	}
	p.won()
	switch p.spun += d; {
	case p.balance < overdrawn && d > futileSpin:
		p.stop(futileGrowth)
	case p.balance < overdrawn:
		p.stop(2)
	case !p.fixed && p.spun > reviewAfter*p.parked:
		p.skip, p.spun = len(p.samples)/2+1, 0
	}
}

// ranOut records a spin that ended in parking after all.
func (p *policy) ranOut() {
	if p.grace {
		p.grace = false
	} else if p.balance -= 100*limitFactor - breakEven; p.balance < overdrawn {
		p.stop(2)
	}
}

func (p *policy) stop(growth int) {
	p.pause = min(max(growth*p.pause, firstPause), lastPause)
	p.skip, p.balance, p.spun, p.grace = p.pause, 0, 0, true
}

// slept records a wait that parked without spinning first.
func (p *policy) slept(d time.Duration) {
	if p.fixed {
		return
	}
	p.samples[p.taken%uint(len(p.samples))] = d
	p.taken++
	sorted := p.samples
	slices.Sort(sorted[:])
	p.parked = max(sorted[len(sorted)/2], shortestLimit/limitFactor)
	p.limit = min(limitFactor*p.parked, longestLimit)
	if p.parked > longestLimit {
		p.limit = shortestLimit // the peer is slow, not the waking
	}
}

package spin

import (
	"slices"
	"time"
)

// What parking costs differs a hundredfold between machines. So a spin is judged,
// and its limit set, by how long this side's waits are measured to take when it parks.
const (
	// A spin may last limitFactor parked waits, within these bounds. The shorter is about
	// what waking an idle processor can take, and the longer is a scheduler tick.
	limitFactor   = 4
	shortestLimit = 100 * time.Microsecond
	longestLimit  = 4 * time.Millisecond

	// A spin pays if it takes less than breakEven percent of a parked wait. The policy's
	// balance sums the differences, and spinning pauses when that falls below overdrawn.
	// Any spin that runs out does that to an empty balance. A full one absorbs a dozen,
	// as a garbage collection in the peer causes.
	breakEven   = 70
	overdrawn   = -90
	fullBalance = 4000
	// A spin on a software device yields to the device's threads, so less of its time is wasted.
	softwareBreakEven = 90

	// A connection's first waits are for the peer to accept it and start a goroutine.
	// That needs a processor, perhaps ours, so they poll only between calls of sched_yield.
	openingWaits = 2

	// A pause is counted in waits. Each is twice as long as the one before, until spins
	// have brought the balance up to recovered. Two ends that both park are slow for each
	// other, so pauses that grew faster would outlast their cause. The longest pause
	// makes the spins that end it cost a fraction of a percent.
	firstPause = 2
	lastPause  = 2048
	recovered  = 4 * breakEven
	// A long spin that succeeds but saves nothing shows a slow peer rather than a passing
	// delay, and costs as much as dozens of parked waits. After those, pauses grow faster.
	futileSpin   = 5 * shortestLimit
	futileGrowth = 8

	// After spinning for this many parked waits' time, a few waits park, so that the
	// measurement stays fresh at a cost of under one percent.
	reviewAfter = 512
)

// A policy learns whether spinning pays for one side of one connection.
type policy struct {
	fixed    bool // the limit is the operator's, and any spin within it pays
	limit    time.Duration
	software bool // the source is on a software device

	samples [5]time.Duration // of waits that parked from the start
	taken   uint
	parked  time.Duration // their median

	balance int
	pause   int           // the length of the last pause
	skip    int           // waits left in the present pause
	grace   bool          // after a pause one spin may fail for free, since the peer has been parking too
	spun    time.Duration // since the last pause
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
		cost := 100 * min(d, p.limit) / min(p.parked, p.limit)
		if p.software {
			cost = cost * breakEven / softwareBreakEven
		}
		p.balance -= int(cost)
	}
	p.won()
	switch p.spun += d; {
	case d > futileSpin && p.balance < overdrawn:
		p.startPause(futileGrowth)
	case p.balance < overdrawn:
		p.startPause(2)
	case !p.fixed && p.spun > reviewAfter*p.parked:
		p.skip, p.spun = len(p.samples)/2+1, 0
	}
}

// ranOut records a spin that ended in parking after all.
func (p *policy) ranOut() {
	if p.grace {
		p.grace = false
	} else if p.balance -= 100*limitFactor - breakEven; p.balance < overdrawn {
		p.startPause(2)
	}
}

func (p *policy) startPause(growth int) {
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
	if p.peerIsSlow() {
		p.limit = shortestLimit
	}
}

// peerIsSlow reports whether parked waits take longer than waking can. Only on a software device is
// that more than futileSpin. A spin would then save nothing, and could lose a time slice on a busy host.
func (p *policy) peerIsSlow() bool {
	return p.parked > longestLimit || p.parked > futileSpin && !p.software
}

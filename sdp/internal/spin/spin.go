// Package spin waits for a stream: by polling while that pays, and else by parking.
//
// A spin must cost the rest of the program and the host no more than package net's
// parking would. So it stops where it saves no time (policy.go), runs other goroutines
// and the network poller (poller.go), yields to other threads (yield.go), and gives way
// on a busy host or under a CPU quota (host.go). sysmon.go makes up for the system
// calls that the runtime expects of a goroutine that has been woken.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

const (
	// A spin starts with tightPolls that neither yield nor read the clock. They span the
	// microsecond or two in which a spinning peer answers. They are left out if other
	// goroutines have not had the processor for goroutineInterval, a TCP round trip or two.
	// While yields find no goroutine to run, there are pollsPerYield between them.
	tightPolls        = 256
	pollsPerYield     = 64
	goroutineInterval = 50 * time.Microsecond

	// Reading the clock takes a good part of such an answer's time. So after a wait that the
	// tight polls have ended, untimedWaits more start with untimedPolls and no check at all.
	// One that ends there costs others little more than a call that had no need to wait.
	untimedWaits = 7
	untimedPolls = 32

	// Two ends that answer each other at once never leave their processors, and a thread
	// that wakes there could wait for a whole time slice. So they call sched_yield this
	// often, which costs them under one percent.
	threadInterval = 200 * time.Microsecond

	// A sched_yield that takes switchTime has run another thread.
	switchTime = 2 * time.Microsecond

	// Even a wait that won't spin yields this many times, since the time that other
	// goroutines work for costs nothing.
	freeYields = 2

	// While more goroutines are waiting than there are processors, waits are long because
	// of the load, and the time between two polls goes to the others' work. A spin then
	// ends after loadedLimit and loadedPolls, which cost about as much as parking.
	loadedLimit = 20 * time.Microsecond
	loadedPolls = 32

	// contendedLimit applies while other programs are waiting for our processors. It is
	// about what parking and being woken costs, so such a spin takes nothing from them.
	contendedLimit = 5 * time.Microsecond

	// A parked wait that takes slowPark, longer than waking a processor can, is a wait for work. On a
	// software device that is the kernel's, and among many busy goroutines the peer's. Their threads are
	// often queued behind ours and work on our behalf, so there a spin yields to them without limit.
	slowPark = 2 * shortestLimit
)

// A Source is what a waiter waits for: one side of one connection.
type Source interface {
	// Ready reports whether the wait is over. It makes no system call.
	Ready() bool
	// Park sleeps until the source is ready or is woken.
	Park()
}

// A Waiter waits for one side of one connection.
type Waiter struct {
	source Source
	stop   *atomic.Uint32
	procs  int

	// Each policy learns by itself, so that a spell of contention does not skew the usual one.
	policy, whileContended policy

	opening        int           // how many of the opening waits are left
	untimed        int           // how many of the untimedWaits are left
	peerBehind     bool          // the last sched_yield let the peer run, so it shares our processor
	othersRan      bool          // the last yield ran other goroutines
	goroutineYield time.Duration // when that was
	threadYield    time.Duration // when a quick wait last called sched_yield
	epoch          uint32
	waiters        int // of the whole process, in the epoch before

	blocker          Blocker // nil if the source is not one
	blocking         policy
	blocked          bool          // the last wait that did not spin was ended by a block
	slice            time.Duration // blockSlice, once that is needed
	queuesEmptyUntil time.Duration // see othersAreQueued
}

// New returns a waiter that spins for at most limit, or if that is negative for
// as long as it finds best. A change to stop ends a spin.
func New(source Source, stop *atomic.Uint32, limit time.Duration) Waiter {
	procs := runtime.GOMAXPROCS(0)
	if procs == 1 || runtime.NumCPU() == 1 {
		limit = 0 // whoever we wait for needs this processor
	}
	w := Waiter{source: source, stop: stop, procs: procs, policy: newPolicy(limit)}
	w.whileContended, w.opening = newPolicy(min(w.policy.limit, contendedLimit)), w.policy.skip
	return w
}

// YieldToDevice is for a source on a software RDMA device. The kernel threads that do its work
// queue behind a spinner, so a spin then makes no tight polls, and yields to them sooner.
func (w *Waiter) YieldToDevice() { w.policy.software = true }

// Wait returns when the source is ready, or when stop no longer equals was and the source
// has been woken. It may return early.
func (w *Waiter) Wait(was uint32) {
	p := &w.policy
	if p.limit == 0 {
		w.sleep()
		return
	}
	if w.untimed > 0 {
		if w.untimed--; w.pollTightly(untimedPolls) {
			p.won()
			return
		}
		w.untimed = 0
	}
	start := realtime.Now()
	w.countWaiters(start)
	if p.skip == 0 && p.peerIsSlow() && w.waiters <= w.procs {
		p.skip = 1 // No trial is needed, since the parked waits will show when it is quick again.
	}
	// A wait that would not spin in any case need not pay for a check.
	if int64(start) >= host.nextCheck.Load() && (p.skip == 0 || w.opening > 0 || host.contended.Load()) {
		host.check(start)
	}
	if host.contended.Load() {
		p = &w.whileContended
	}
	switch {
	case p.skip > 0:
		if p.skip--; w.yieldBriefly(start, was, p == &w.policy && int64(start) >= host.pausedUntil.Load()) {
			return
		}
	case int64(start) >= host.pausedUntil.Load():
		if letPollerRun(start, w.waiters) {
			return // time has passed, so the caller should look again
		}
		if start-w.goroutineYield < goroutineInterval && w.pollTightly(tightPolls) {
			if p.won(); p != &w.policy {
				return
			}
			if w.untimed = untimedWaits; start-w.threadYield >= threadInterval {
				w.threadYield = start
				yields.try(start)
			}
		} else if !w.spin(p, start, was) {
			w.source.Park()
		}
		return
	}
	if w.sleep(); w.stop.Load() == was {
		p.slept(realtime.Now() - start)
	}
}

func (w *Waiter) countWaiters(now time.Duration) {
	if epoch := uint32(now / epochLength); epoch != w.epoch {
		w.epoch, w.waiters = epoch, countWaiter(epoch)
	}
}

// yieldBriefly lets others run before a wait parks, and reports whether that ended the wait.
// If spinning is allowed, an opening wait goes on yielding for as long as the shortest spin.
func (w *Waiter) yieldBriefly(start time.Duration, was uint32, maySpin bool) bool {
	opening := w.opening > 0 && maySpin
	for n, now := 0, start; n < freeYields || opening && now-start < shortestLimit; n++ {
		if opening {
			opening = yields.try(now)
			now = realtime.Now()
		}
		if yieldGoroutine(); w.source.Ready() || w.stop.Load() != was {
			w.opening = max(w.opening-1, 0)
			letPollerRun(now, w.waiters)
			return true
		}
	}
	w.opening = 0 // the peer is not that quick
	return false
}

// pollTightly reports whether the source became ready within n polls. It makes none
// if other goroutines or threads may need the processor.
func (w *Waiter) pollTightly(n int) bool {
	if w.othersRan || w.policy.software || w.policy.parked >= slowPark {
		return false
	}
	for range n {
		if w.source.Ready() {
			return true
		}
	}
	return false
}

// spin polls and yields in turn, and reports whether the wait ended within the limit.
func (w *Waiter) spin(p *policy, start time.Duration, was uint32) bool {
	limit, leastPolls := p.limit, 1
	loaded := w.waiters > w.procs
	if loaded {
		limit, leastPolls = min(limit, loadedLimit), loadedPolls
	}
	var spent time.Duration
	for polls := 1; ; polls++ {
		yieldGoroutine()
		ready := w.source.Ready()
		now := realtime.Now()
		if w.goroutineYield, spent = now, now-start; polls == 1 {
			// The limit scales with the machine, and so does the time of a yield that runs nobody.
			w.othersRan = spent > w.policy.limit/128
		}
		switch {
		case ready && loaded:
			p.won()
			return true
		case ready:
			p.took(spent)
			return true
		case w.stop.Load() != was:
			return true // which says nothing about the peer
		case spent > limit && polls >= leastPolls:
			p.ranOut()
			return false
		case p != &w.policy || host.contended.Load(): // the host is busy, so a yield would lose a whole time slice
		case p.parked >= slowPark && spent > loadedLimit && polls > freeYields && (p.software || loaded || w.othersRan):
			if yieldThread(); realtime.Now()-now >= longYield {
				leastPolls = 1 // Each further poll could lose another time slice.
			}
		case spent > shortestLimit || w.peerBehind:
			// The peer may be queued behind us. If a yield that ran another thread ends the wait, it was.
			// Yielding sooner would also run the threads that Go wakes to look for work. They then part the
			// goroutines of one request, which costs net/http a third of its rate.
			w.peerBehind = yields.try(now) && realtime.Now()-now >= switchTime && w.source.Ready()
		}
		if letPollerRun(now, w.waiters); !loaded && w.pollTightly(pollsPerYield) {
			p.took(spent)
			return true
		}
	}
}

// Package spin waits for a stream: by polling while that pays, and else by parking.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// A spin starts with tightPolls that neither yield nor read the clock, unless
	// other goroutines have not had the processor for yieldInterval. While yields find
	// nobody else to run, there are pollsPerYield between them.
	tightPolls    = 256
	pollsPerYield = 64
	yieldInterval = 50 * time.Microsecond

	// Two ends that answer each other at once never leave their processors, and a thread
	// that wakes there could wait for a whole time slice. So they offer them this often.
	offerInterval = 200 * time.Microsecond

	// Whichever waiter comes first looks for contention and at the quota this often,
	// for the whole process.
	checkInterval = 2 * time.Millisecond

	// Even a wait that won't spin yields a little, since other goroutines' work
	// passes the time for free.
	freeYields = 2

	// While more goroutines are waiting than there are processors, waits are long
	// because of the load, and the time between two polls goes to the others' work. A spin
	// then ends after busyLimit and busyPolls, which cost about as much as parking.
	busyLimit = 20 * time.Microsecond
	busyPolls = 32

	// contendedLimit applies while other threads are waiting for our processor. It is
	// about what parking and being woken costs, so such a spin takes nothing from them.
	contendedLimit = 5 * time.Microsecond

	// A spin that passes shortestLimit offers the processor to the kernel between polls.
	// It does so from busyLimit on where a parked wait takes dearPark and no poll takes
	// less than slowPoll, as under emulation or with many goroutines to run in between.
	dearPark = 200 * time.Microsecond
	slowPoll = 500 * time.Nanosecond
)

// A Waiter waits for one side of one connection.
type Waiter struct {
	stream transport.Stream
	side   transport.Side
	stop   *atomic.Uint32
	procs  int

	// Each policy learns by itself, so that a busy spell leaves no mark on the usual one.
	policy, whileContended policy

	crowded bool          // the last yield ran other goroutines
	yielded time.Duration // when that was
	offered time.Duration // when a quick wait last offered the processor to the kernel
	beat    uint32
	waiters int // of the whole process, in the beat before
}

// New returns a waiter that spins for at most limit, or if that is negative for
// as long as it finds best. A change to stop ends a spin.
func New(s transport.Stream, side transport.Side, stop *atomic.Uint32, limit time.Duration) Waiter {
	procs := runtime.GOMAXPROCS(0)
	if procs == 1 || runtime.NumCPU() == 1 {
		limit = 0 // whoever we wait for needs this processor
	}
	w := Waiter{stream: s, side: side, stop: stop, procs: procs, policy: newPolicy(limit)}
	w.whileContended = newPolicy(min(w.policy.limit, contendedLimit))
	return w
}

// Wait returns when the side is ready, or stop is no longer was and the stream
// has been woken. It may return early.
func (w *Waiter) Wait(was uint32) {
	p := &w.policy
	if p.limit == 0 {
		w.stream.Wait(w.side)
		return
	}
	start := realtime.Now()
	if beat := uint32(start / beatTime); beat != w.beat {
		w.beat, w.waiters = beat, enrol(beat)
	}
	if contention.present(start) {
		p = &w.whileContended
	}
	switch {
	case p.skip > 0:
		p.skip--
		for range freeYields {
			if yield(); w.stream.Ready(w.side) || w.stop.Load() != was {
				letPollerRun(start, w.waiters)
				return
			}
		}
	case quota.allowsSpin(start):
		if letPollerRun(start, w.waiters) {
			return // time has passed, so the caller should look again
		}
		if start-w.yielded < yieldInterval && w.pollTightly(tightPolls) {
			if p.won(); p == &w.policy && start-w.offered >= offerInterval {
				w.offered = start
				yieldThread()
			}
		} else if !w.spin(p, start, was) {
			w.stream.Wait(w.side)
		}
		return
	}
	if w.stream.Wait(w.side); w.stop.Load() == was {
		p.slept(realtime.Now() - start)
	}
}

// pollTightly reports whether the side became ready within n polls. It makes none
// if other goroutines or threads may need the processor.
func (w *Waiter) pollTightly(n int) bool {
	if w.crowded || w.policy.parked >= dearPark {
		return false
	}
	for range n {
		if w.stream.Ready(w.side) {
			return true
		}
	}
	return false
}

// spin reports whether the wait ended within the limit.
func (w *Waiter) spin(p *policy, start time.Duration, was uint32) bool {
	limit, leastPolls := p.limit, 1
	loaded := w.waiters > w.procs
	if loaded {
		limit, leastPolls = min(limit, busyLimit), busyPolls
	}
	var spent, fastest time.Duration
	for polls := 1; ; polls++ {
		yield()
		ready := w.stream.Ready(w.side)
		w.yielded = realtime.Now()
		took := w.yielded - start - spent
		if spent += took; polls == 1 {
			w.crowded, fastest = took > w.policy.limit/128, took
		}
		fastest = min(fastest, took)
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
		case p != &w.policy: // the host is busy, and somebody else would get a whole time slice
		case spent > shortestLimit, spent > busyLimit && p.parked >= dearPark && fastest >= slowPoll && polls > freeYields:
			// The peer, or a software device, is often queued behind us.
			yieldThread()
		}
		if letPollerRun(w.yielded, w.waiters); !loaded && w.pollTightly(pollsPerYield) {
			p.took(spent)
			return true
		}
	}
}

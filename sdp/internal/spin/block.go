package spin

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A goroutine that parks is woken through Go's poller. That takes two calls of epoll_wait, and
// wakes sysmon and often another thread. A C program just sleeps in one system call. A waiter that
// does not spin does the same while its waits are short. Like a spin, that keeps the goroutine's
// place in the scheduler, but unlike a spin it leaves the CPU to others.

// The first block costs a few system calls, which a short connection would never earn back.
const waitsBeforeBlocking = 8

// blockSlice is how long a block keeps timers and other goroutines waiting. That is a millisecond,
// which is how late Go's poller itself may run a timer. Like the checks of the poller, the
// slices are longer where system calls are very slow, as under emulation.
var blockSlice = sync.OnceValue(func() time.Duration {
	cost := longestLimit
	for range 3 {
		start := realtime.Now()
		pollerHasEvents()
		cost = min(cost, realtime.Now()-start)
	}
	return min(max(time.Millisecond, sliceCostFactor*cost), longestLimit)
})

// A slice that runs out costs a clock interrupt and two context switches, or several system calls' time.
const sliceCostFactor = 4 * pollCostFactor

// A Blocker is a source that a thread can sleep on.
type Blocker interface {
	// Block is Park, but keeps the thread for at most limit. It reports false if that has run out,
	// if other goroutines need the thread, or if the source can't be waited for in this way now.
	Block(limit time.Duration) bool
}

// BlockOn has the waits that don't spin try b before they park.
func (w *Waiter) BlockOn(b Blocker) {
	w.blocker, w.blocking = b, policy{fixed: true, skip: waitsBeforeBlocking}
}

// sleep waits without spinning.
func (w *Waiter) sleep() {
	switch p := &w.blocking; {
	case w.blocker == nil:
	case p.skip > 0:
		p.skip--
	case w.block():
		p.won()
		return
	default:
		p.ranOut()
	}
	w.source.Park()
}

// block reports whether it has ended the wait. It lasts at most longestLimit, as a spin does.
func (w *Waiter) block() bool {
	slice := blockSlice()
	for range longestLimit / slice {
		if w.procs == 1 {
			runtime.Gosched() // No other processor would run those in the global queue.
		} else {
			yieldGoroutine()
		}
		start := realtime.Now()
		switch w.countWaiters(start); {
		case w.waiters > w.procs, w.othersAreQueued(start, slice):
			return false
		case w.blocker.Block(slice):
			return true
		case realtime.Now()-start < slice:
			return false
		}
	}
	return false
}

// othersAreQueued reports whether goroutines are waiting for a processor. A yield runs only those in
// our own processor's queue, and the global queue gets one turn in 61. That is soon enough between
// polls, but not between sleeps. An answer of no stands for a slice, since asking takes the scheduler's lock.
func (w *Waiter) othersAreQueued(now, slice time.Duration) bool {
	if now < w.queuesEmptyUntil {
		return false
	}
	runnable.Lock()
	defer runnable.Unlock()
	if metrics.Read(runnable.sample[:]); runnable.sample[0].Value.Uint64() > 0 {
		return true
	}
	w.queuesEmptyUntil = now + slice
	return false
}

// runnable is shared so that reading it does not allocate.
var runnable = struct {
	sync.Mutex
	sample [1]metrics.Sample
}{sample: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}}

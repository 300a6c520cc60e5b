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
	// Block is Park, but keeps the thread for at most limit, which may be 0. The wait is not over if that has run out,
	// if other goroutines need the thread, or if the source can't be waited for in this way now. At the
	// end it may read n bytes into p. waited is false if it had no need to ask the device.
	Block(p []byte, limit time.Duration) (n int, over, waited bool)
}

// BlockOn has the waits that don't spin try b before they park.
func (w *Waiter) BlockOn(b Blocker) {
	w.blocker, w.blocking = b, policy{fixed: true, skip: waitsBeforeBlocking}
}

// WouldBlock reports whether the waiter never spins, and blocked for the last bytes. The caller
// should then try ReadBlocking before it looks for the next, which saves a poll of the device.
func (w *Waiter) WouldBlock() bool { return w.blocked && w.policy.limit == 0 }

// ReadBlocking waits without spinning or parking, and returns how many bytes it has then read into p.
func (w *Waiter) ReadBlocking(p []byte) int {
	// Bytes that have come must not wait for other goroutines, which could run past the deadline.
	n, over, waited := w.blocker.Block(p, 0)
	if over || !waited {
		w.blocked = waited
	} else if n, over = w.block(p); !over {
		w.blocking.skip = max(w.blocking.skip, 1) // The caller's Wait is for the same bytes.
	}
	return n
}

// sleep waits without spinning.
func (w *Waiter) sleep() {
	if w.blocking.skip > 0 {
		w.blocking.skip--
	} else if w.blocker != nil {
		if _, over := w.block(nil); over {
			return
		}
	}
	w.source.Park()
}

// block lasts at most longestLimit, as a spin does.
func (w *Waiter) block(p []byte) (n int, over bool) {
	if w.slice == 0 {
		w.slice = blockSlice()
	}
	var waited bool
	for range longestLimit / w.slice {
		if w.procs == 1 {
			runtime.Gosched() // No other processor would run those in the global queue.
		} else {
			yieldGoroutine()
		}
		start := realtime.Now()
		if w.countWaiters(start); w.waiters > w.procs || start >= w.queuesEmptyUntil && w.othersAreQueued(start) {
			break
		}
		if n, over, waited = w.blocker.Block(p, w.slice); over || realtime.Now()-start < w.slice {
			break
		}
	}
	if w.blocked = over && waited; over {
		w.blocking.won()
	} else {
		w.blocking.ranOut()
	}
	return n, over
}

// othersAreQueued reports whether goroutines are waiting for a processor. A yield runs only those in
// our own processor's queue, and the global queue gets one turn in 61. That is soon enough between
// polls, but not between sleeps. An answer of no stands for a slice, since asking takes the scheduler's lock.
func (w *Waiter) othersAreQueued(now time.Duration) bool {
	runnable.Lock()
	defer runnable.Unlock()
	if metrics.Read(runnable.sample[:]); runnable.sample[0].Value.Uint64() > 0 {
		return true
	}
	w.queuesEmptyUntil = now + w.slice
	return false
}

// runnable is shared so that reading it does not allocate.
var runnable = struct {
	sync.Mutex
	sample [1]metrics.Sample
}{sample: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}}

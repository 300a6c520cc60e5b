package spin

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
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

// pauseAfterInterrupt is how many waits have a limit after one without has been interrupted. That takes a
// signal, and net/http's server interrupts a read in each request.
const pauseAfterInterrupt = 256

// blocking is the part of a Waiter that decides whether to block, and how.
type blocking struct {
	blocker    transport.Blocker // nil if the source is not one
	blocks     policy            // pauses blocks that fail, as it does spins
	slice      time.Duration
	blocked    bool          // the last wait that did not spin was ended by a block
	lastBlock  time.Duration // when that began
	needsLimit int           // for so many more waits

	// This is what the scheduler was last seen to be doing, and stands until seenUntil.
	seenUntil     time.Duration
	idleProcessor bool
	alone         bool // besides, no goroutine was waiting for a yield
}

// BlockOn has the waits that don't spin try b before they park.
func (w *Waiter) BlockOn(b transport.Blocker) {
	w.blocking = blocking{blocker: b, blocks: policy{fixed: true, skip: waitsBeforeBlocking}}
}

// WouldBlock reports whether the waiter never spins, and blocked for the last bytes. The caller
// may then call Block before it looks for the next, since that looks for them in any case.
func (w *Waiter) WouldBlock() bool { return w.blocked && w.policy.limit == 0 }

// sleep waits without spinning.
func (w *Waiter) sleep(was uint32) {
	if w.blocks.skip > 0 {
		w.blocks.skip--
	} else if w.blocker != nil {
		if _, over := w.Block(nil, was); over {
			return
		}
	}
	w.source.Park()
}

// Block is Wait that neither spins nor parks, and reports whether the wait is over. It then reads what it can into p.
func (w *Waiter) Block(p []byte, was uint32) (n int, over bool) {
	if w.slice == 0 {
		w.slice = blockSlice()
	}
	how := transport.GaveUp
	// The slices come to longestLimit at most, as a spin does.
	for left := longestLimit; left >= w.slice; left -= w.slice {
		start := realtime.Now()
		if w.countWaiters(start); w.waiters > w.procs || (start >= w.seenUntil || !w.alone) && !w.makeWay(start) {
			break
		}
		// A long sleep with no limit would keep sysmon busy, so it is for traffic that comes in quick succession.
		quick := w.blocked && start-w.lastBlock < w.slice
		if w.lastBlock = start; quick && w.idleProcessor && w.needsLimit == 0 {
			letPollerRun(start, w.waiters) // The idle processor's thread may be asleep somewhere else.
			if n, how = w.blocker.Block(p, transport.NoLimit); how == transport.GaveUp || w.stop.Load() != was {
				w.needsLimit = pauseAfterInterrupt
			}
			break
		}
		w.needsLimit = max(w.needsLimit-1, 0)
		if n, how = w.blocker.Block(p, w.slice); how != transport.GaveUp || realtime.Now()-start < w.slice {
			break
		}
	}
	if w.blocked = how == transport.Waited; how == transport.GaveUp {
		w.blocks.ranOut()
	} else {
		w.blocks.won()
	}
	return n, how != transport.GaveUp
}

// makeWay runs other goroutines, and reports whether none is left that needs our processor. A yield runs only
// those in our own processor's queue, and the global queue gets one turn in 61. That is soon enough between
// polls, but not between sleeps. So it asks the scheduler, but only once in a slice, since that takes its lock.
func (w *Waiter) makeWay(now time.Duration) bool {
	if now < w.seenUntil {
		w.yield()
		return true
	}
	queued, running := goroutines()
	alone := queued == 0
	if w.yield(); !alone {
		if queued, running = goroutines(); queued > 0 {
			return false
		}
	}
	// The other waiters may hold processors without running.
	w.seenUntil, w.idleProcessor = now+w.slice, running+max(w.waiters-1, 0) < w.procs
	w.alone = alone && w.idleProcessor // which would take any goroutine that we wake meanwhile
	return true
}

func (w *Waiter) yield() {
	if w.procs == 1 {
		runtime.Gosched() // No other processor would run those in the global queue.
	} else {
		yieldGoroutine()
	}
}

// goroutines counts those that are waiting for a processor, and those that are running Go code.
func goroutines() (queued, running int) {
	scheduler.Lock()
	defer scheduler.Unlock()
	metrics.Read(scheduler.samples[:])
	return int(scheduler.samples[0].Value.Uint64()), int(scheduler.samples[1].Value.Uint64())
}

// scheduler is shared so that reading it does not allocate.
var scheduler = struct {
	sync.Mutex
	samples [2]metrics.Sample
}{samples: [2]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}, {Name: "/sched/goroutines/running:goroutines"}}}

package spin

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// Go consults its network poller when a processor has nothing to run, or else only
// every 10 ms. A goroutine on a TCP connection parks for each message, and so gives the
// others their turn. One that spins does not. So now and then a waiter checks whether
// the poller has events that nobody is taking. If so, all waiters park until it has run.
const (
	// pollInterval is a few TCP round trips.
	pollInterval = 100 * time.Microsecond
	// Checks are at least this many times their measured cost apart, up to longestLimit,
	// which keeps them to half a percent of the time.
	pollCostFactor = 200
	// pollDelay is added for each waiter. It is about what a message costs over TCP,
	// where the poller waits for every runnable connection to have its turn.
	pollDelay = 10 * time.Microsecond
)

var poller struct {
	_    [64]byte
	next atomic.Int64 // when to check, on realtime's clock, or parking
	cost atomic.Int64 // of the last check
	_    [64]byte
	// running is held by the waiter that waits for the poller, and others park on it.
	running sync.RWMutex
}

const parking = -1

// letPollerRun parks the caller if the poller needs to run, and reports whether it did.
func letPollerRun(now time.Duration, waiters int) bool {
	return int64(now) >= poller.next.Load() && checkPoller(now, waiters)
}

func checkPoller(now time.Duration, waiters int) bool {
	was := poller.next.Load()
	if was == parking {
		poller.running.RLock()
		defer poller.running.RUnlock()
		return true
	}
	// The first waiter to get here checks, and postpones the others' checks meanwhile.
	if int64(now) < was || !poller.next.CompareAndSwap(was, int64(now+longestLimit)) {
		return false
	}
	start := realtime.Now()
	parked := pollerHasEvents()
	end := realtime.Now()
	cost := min(end-start, time.Duration(poller.cost.Swap(int64(end-start)))) // one slow check may be chance
	interval := min(max(pollInterval, pollCostFactor*cost), longestLimit)
	if parked {
		poller.running.Lock()
		defer poller.running.Unlock()
		poller.next.Store(parking)
		awaitPoller()
		end = realtime.Now()
	}
	poller.next.Store(int64(end + interval + time.Duration(waiters)*pollDelay))
	return parked
}

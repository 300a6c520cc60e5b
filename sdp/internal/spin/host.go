package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// checkInterval is how often the host is looked at. It is a small part of a CPU
// quota's usual period of 100 ms, and many times what a look costs.
const checkInterval = 2 * time.Millisecond

var host hostWatch

// A hostWatch knows what spinning would take from the rest of the host. It has no
// goroutine: whichever waiter comes first when a check is due makes it, for the whole
// process. Its times are on realtime's clock.
type hostWatch struct {
	_           [64]byte // every wait reads this group, so it has a cache line to itself
	nextCheck   atomic.Int64
	pausedUntil atomic.Int64 // by the CPU quota
	contended   atomic.Bool  // other programs are waiting for our processors
	lastAllowed atomic.Int64 // the last check that allowed spinning
	_           [64]byte

	mu         sync.Mutex // held by the waiter that checks
	budget     budget
	sample     usageSample
	nextSample time.Duration
}

// check brings pausedUntil and contended up to date.
func (h *hostWatch) check(now time.Duration) {
	if !h.mu.TryLock() {
		return
	}
	defer h.mu.Unlock()
	var pause time.Duration
	if q := limits.CPUQuota(); q.Time > 0 && q.Processors() < float64(runtime.NumCPU()) {
		pause = h.budget.charge(q, now, ownUsage().total)
	}
	late := now - time.Duration(h.nextCheck.Swap(int64(now+max(pause, checkInterval))))
	switch {
	case pause > 0:
		h.pausedUntil.Store(int64(now + pause))
		return
	case late > asleepAfter:
		if late > longestSample {
			h.contended.Store(false) // the last result is too old to trust
		}
		h.sample, h.nextSample = usageSample{}, max(h.nextSample, now+awakeAfter)
	case now >= h.nextSample:
		sample, interval := usageSample{Usage: hostUsage(), own: ownUsage(), at: now}, shortestSample
		if sample.took = realtime.Now() - now; h.sample.User > 0 {
			h.contended.Store(sample.contendedSince(h.sample))
			interval = sample.intervalAfter(h.sample)
		}
		h.sample, h.nextSample = sample, now+interval
	}
	h.lastAllowed.Store(int64(now))
	extendSysmonTimer(now)
}

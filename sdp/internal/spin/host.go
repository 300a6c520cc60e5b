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

	mu      sync.Mutex // held by the waiter that checks
	budget  budget
	samples sampler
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
		if late > longestGap {
			h.contended.Store(false) // the last result is too old to trust
		}
		h.samples.woke(now)
	case now >= h.samples.next:
		if own := ownUsage(); h.samples.due(now, own.total) {
			usage := hostUsage()
			if contended, known := h.samples.add(usageSample{usage, own, now, realtime.Now() - now}); known {
				h.contended.Store(contended)
			}
		}
	}
	h.lastAllowed.Store(int64(now))
	extendSysmonTimer(now)
}

package spin

import (
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// The kernel often wakes a peer on our own processor, and sched_yield then lets it
// run at once. But if a thread that computes is waiting there instead, that thread
// gets a whole time slice. So long yields are limited by a token bucket.
const (
	// A yield that takes longYield has lost a time slice. Linux's shortest is 0.7 ms.
	longYield = 500 * time.Microsecond
	// Long yields may take one part in yieldShare of the time, and yieldBurst more at
	// once. The burst is for a garbage collection in the peer, which soon passes.
	yieldShare = 10
	yieldBurst = 3 * time.Millisecond
)

var yields yieldBucket

// YieldThread lets other threads have the processor, unless spinners have found the host busy or that has lately cost too much.
func YieldThread() {
	if !host.contended.Load() {
		yields.try(realtime.Now())
	}
}

// A yieldBucket holds the time, on realtime's clock, from which yields are allowed again.
type yieldBucket struct{ allowedAt atomic.Int64 }

// try calls sched_yield, unless that has lately cost too much, and reports whether it did.
func (b *yieldBucket) try(now time.Duration) bool {
	if int64(now) < b.allowedAt.Load() {
		return false
	}
	yieldThread()
	b.charge(now, realtime.Now())
	return true
}

func (b *yieldBucket) charge(start, end time.Duration) {
	if took := end - start; took >= longYield {
		// The bound on the charge is for a process that was stopped meanwhile.
		b.allowedAt.Store(max(b.allowedAt.Load(), int64(end-yieldShare*yieldBurst)) + int64(min(yieldShare*took, time.Second)))
	}
}

package spin

import (
	"sync/atomic"
	"time"
)

// Waiters are counted in epochs of this length. That is long enough for each of
// many busy connections to wait at least once, and shorter than a time slice.
const epochLength = 2 * time.Millisecond

// Each count has its epoch in the high half, and the number of waiters in the low.
var thisCount, lastCount atomic.Uint64

// countWaiter counts a waiter in an epoch, and returns how many the epoch before had.
func countWaiter(epoch uint32) int {
	for {
		old := thisCount.Load()
		next := old + 1
		// A caller that read the clock just before the epoch changed joins the new one.
		if at := uint32(old >> 32); at != epoch && at != epoch+1 {
			next = uint64(epoch)<<32 | 1
			lastCount.Store(old)
		}
		if thisCount.CompareAndSwap(old, next) {
			break
		}
	}
	if last := lastCount.Load(); uint32(last>>32) == epoch-1 {
		return int(uint32(last))
	}
	return 0
}

package spin

import (
	"sync/atomic"
	"time"
)

// Waiters are counted in beats of this length, which is long enough for each of
// many busy connections to wait at least once.
const beatTime = 2 * time.Millisecond

// census has the latest beat in its high half, and its waiters in the low.
var census, lastCensus atomic.Uint64

// enrol counts a waiter in a beat, and returns how many the beat before had.
func enrol(beat uint32) int {
	for {
		old := census.Load()
		next := old + 1
		if at := uint32(old >> 32); at != beat && at != beat+1 {
			next = uint64(beat)<<32 | 1
			lastCensus.Store(old)
		}
		if census.CompareAndSwap(old, next) {
			break
		}
	}
	if last := lastCensus.Load(); uint32(last>>32) == beat-1 {
		return int(uint32(last))
	}
	return 0
}

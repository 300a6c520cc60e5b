package spin

import (
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A sleeper is a source that counts how it is waited for.
type sleeper struct {
	block                    func(limit time.Duration) bool
	blocks, unlimited, parks int
}

func (*sleeper) Ready() bool { return false }
func (s *sleeper) Park()     { s.parks++ }
func (s *sleeper) Block(_ []byte, limit time.Duration) (int, transport.Outcome) {
	if s.blocks++; limit == transport.NoLimit {
		s.unlimited++
	}
	if s.block(limit) {
		return 0, transport.Waited
	}
	return 0, transport.GaveUp
}

// blockingWaiter ignores whatever waiters and goroutines other tests have left.
func blockingWaiter(s *sleeper) *Waiter {
	w := New(s, new(atomic.Uint32), 0)
	w.BlockOn(s)
	w.procs, w.seenUntil = math.MaxInt, math.MaxInt64
	return &w
}

func waitFor(waits int, block func(limit time.Duration) bool) *sleeper {
	s := &sleeper{block: block}
	w := blockingWaiter(s)
	for range waits {
		w.Wait(0)
	}
	return s
}

func TestShortWaitsBlockOnceAConnectionHasLasted(t *testing.T) {
	s := waitFor(waitsBeforeBlocking+100, func(time.Duration) bool { return true })
	assert.Equal(t, waitsBeforeBlocking, s.parks)
	assert.Equal(t, 100, s.blocks)
	assert.Zero(t, s.unlimited, "no processor is idle")
}

func TestOnlyQuickTrafficBlocksWithNoLimit(t *testing.T) {
	s := &sleeper{block: func(time.Duration) bool { return true }}
	w := blockingWaiter(s)
	w.idleProcessor = true
	for range waitsBeforeBlocking + 3 {
		time.Sleep(blockSlice())
		w.Wait(0)
	}
	assert.Zero(t, s.unlimited)
	testkit.Eventually(t, "a block with no limit", func() bool {
		w.Wait(0)
		w.Wait(0)
		return s.unlimited > 0
	})
}

func TestBlocksWithNoLimitPauseAfterOneIsCutShort(t *testing.T) {
	for name, cutShort := range map[string]func(*Waiter) (over bool){
		"by the source": func(*Waiter) bool { return false },
		"by the program": func(w *Waiter) bool {
			w.stop.Add(1)
			return true
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := new(sleeper)
			w := blockingWaiter(s)
			w.idleProcessor = true
			s.block = func(limit time.Duration) bool { return limit != transport.NoLimit || cutShort(w) }
			for range 10 * pauseAfterInterrupt {
				w.Wait(w.stop.Load())
			}
			assert.InDelta(t, 5.5, s.unlimited, 4.5)
		})
	}
}

func TestTheOnlyProcessorIsNeverHeldWithNoLimit(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	s := &sleeper{block: func(time.Duration) bool { return true }}
	w := New(s, new(atomic.Uint32), 0)
	w.BlockOn(s)
	testkit.Eventually(t, "many blocks", func() bool {
		for range 100 {
			w.Wait(0)
		}
		return s.blocks > 1000
	})
	assert.Zero(t, s.unlimited)
}

func TestBlocksThatFailAreSeldomTriedAgain(t *testing.T) {
	const waits = 10_000
	s := waitFor(waits, func(time.Duration) bool { return false })
	assert.Equal(t, waits, s.parks)
	assert.Less(t, s.blocks, waits/100)
}

func TestALongWaitBlocksInSlicesAndThenParks(t *testing.T) {
	var asked time.Duration
	s := waitFor(waitsBeforeBlocking+1, func(limit time.Duration) bool {
		assert.Equal(t, blockSlice(), limit)
		asked += limit
		time.Sleep(limit)
		return false
	})
	assert.Equal(t, waitsBeforeBlocking+1, s.parks)
	assert.InDelta(t, longestLimit*3/4, asked, float64(longestLimit/4))
}

func TestNoBlockKeepsAProcessorFromGoroutinesThatCompute(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	s := &sleeper{block: func(time.Duration) bool { return true }}
	w := New(s, new(atomic.Uint32), 0)
	w.procs = math.MaxInt // as in waitFor
	w.BlockOn(s)

	// The other processor can run only one of these. The third makes up for one that is between queues.
	var stop atomic.Bool
	var computing sync.WaitGroup
	for range 3 {
		computing.Go(func() {
			for !stop.Load() {
			}
		})
	}
	for range waitsBeforeBlocking + 10 {
		w.Wait(0)
	}
	stop.Store(true)
	computing.Wait()
	assert.Zero(t, s.blocks)

	testkit.Eventually(t, "a block once they have ended", func() bool {
		w.Wait(0)
		return s.blocks > 0
	})
}

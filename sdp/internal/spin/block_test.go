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
)

// A sleeper is a source that counts how it is waited for.
type sleeper struct {
	block         func(limit time.Duration) bool
	blocks, parks int
}

func (*sleeper) Ready() bool { return false }
func (s *sleeper) Park()     { s.parks++ }
func (s *sleeper) Block(limit time.Duration) bool {
	s.blocks++
	return s.block(limit)
}

func waitFor(waits int, block func(limit time.Duration) bool) *sleeper {
	s := &sleeper{block: block}
	w := New(s, new(atomic.Uint32), 0)
	w.procs, w.queuesEmptyUntil = math.MaxInt, math.MaxInt64 // whatever waiters and goroutines other tests have left
	w.BlockOn(s)
	for range waits {
		w.Wait(0)
	}
	return s
}

func TestShortWaitsBlockOnceAConnectionHasLasted(t *testing.T) {
	s := waitFor(waitsBeforeBlocking+100, func(time.Duration) bool { return true })
	assert.Equal(t, waitsBeforeBlocking, s.parks)
	assert.Equal(t, 100, s.blocks)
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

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
	hasBytes      bool
	blocks, parks int
}

func (*sleeper) Ready() bool { return false }
func (s *sleeper) Park()     { s.parks++ }
func (s *sleeper) Block(p []byte, limit time.Duration) (n int, over, waited bool) {
	switch {
	case s.hasBytes:
		return len(p), true, false
	case limit == 0:
		return 0, false, true
	}
	if s.blocks++; !s.block(limit) {
		return 0, false, true
	}
	return len(p), true, true
}

func waitFor(waits int, block func(limit time.Duration) bool) *sleeper {
	s := &sleeper{block: block}
	s.waiter(waits)
	return s
}

// waiter returns one that has waited for s so many times.
func (s *sleeper) waiter(waits int) *Waiter {
	w := New(s, new(atomic.Uint32), 0)
	w.procs, w.queuesEmptyUntil = math.MaxInt, math.MaxInt64 // whatever waiters and goroutines other tests have left
	w.BlockOn(s)
	for range waits {
		w.Wait(0)
	}
	return &w
}

func TestAReadBlocksFirstOnlyWhileThatIsNeededAndWorks(t *testing.T) {
	works := true
	s := &sleeper{block: func(time.Duration) bool { return works }}
	w, p := s.waiter(waitsBeforeBlocking), make([]byte, 3)
	assert.False(t, w.WouldBlock())
	for range 100 {
		w.Wait(0)
	}
	assert.True(t, w.WouldBlock())
	assert.Equal(t, len(p), w.ReadBlocking(p))

	w.policy.limit = shortestLimit
	assert.False(t, w.WouldBlock(), "a waiter that may spin must time each wait")
	w.policy.limit = 0

	s.hasBytes, w.procs = true, -1 // which would refuse any block that yields first
	assert.Equal(t, len(p), w.ReadBlocking(p))
	assert.False(t, w.WouldBlock())

	s.hasBytes, w.procs, works = false, math.MaxInt, false
	assert.Zero(t, w.ReadBlocking(p))
	blocks, parks := s.blocks, s.parks
	w.Wait(0)
	assert.Equal(t, []int{blocks, parks + 1}, []int{s.blocks, s.parks}, "one wait must not block twice")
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

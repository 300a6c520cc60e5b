// Package spin decides when a blocked call should busy-wait before it parks.
package spin

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/stream"
)

const (
	// A spin starts with tightPolls that neither yield nor read the clock, except
	// that one spin in tightRun does without, to find out who else is waiting.
	tightPolls = 256
	tightRun   = 64

	// A spin that runs out counts for missWeight that paid. Each further miss
	// doubles the waits that pass before the next attempt.
	missWeight = 4
	maxMisses  = 9 * missWeight
	// Even those waits yield a little, since others' work passes the time for free.
	freeYields = 2

	// Go's poller is consulted only by a processor with nothing to run, so
	// spinners that kept winning would starve every parked goroutine. They all park
	// once a beat, which is this many limits long.
	beatLength = 32
	longStreak = 8
)

var epoch = time.Now()

// DefaultLimit is a few times what it costs here to park and be woken. That goes
// with the cost of a system call, which differs widely from machine to machine.
var DefaultLimit = sync.OnceValue(func() time.Duration {
	const calls = 8
	best := time.Hour
	for range 8 {
		start := time.Now()
		for range calls {
			os.Getppid()
		}
		best = min(best, time.Since(start)/calls)
	}
	return min(max(600*best, 30*time.Microsecond), 2*time.Millisecond)
})

// A Spinner waits for one side of one connection, and learns from how it goes.
type Spinner struct {
	limit   time.Duration
	misses  int
	skip    int  // waits to pass before the next attempt
	crowded bool // the last yield ran other goroutines
	streak  uint // waits since the last that ended in parking
	beat    int64
}

// New returns a spinner that waits for at most limit at a time.
func New(limit time.Duration) Spinner {
	if runtime.NumCPU() == 1 || runtime.GOMAXPROCS(0) == 1 {
		limit = 0 // whoever we wait for needs this processor
	}
	return Spinner{limit: limit}
}

// Wait reports whether the side became ready, or stop changed from was, soon
// enough. If not, the caller should park.
func (sp *Spinner) Wait(s stream.Stream, side stream.Side, stop *atomic.Uint32, was uint32) bool {
	if sp.limit == 0 {
		return false
	}
	if sp.streak++; sp.skip == 0 && !sp.crowded && sp.streak%tightRun != 0 {
		for range tightPolls {
			if s.Ready(side) {
				sp.misses = max(sp.misses-1, 0)
				return true
			}
		}
	}
	if sp.waitYielding(s, side, stop, was) {
		return true
	}
	sp.streak = 0
	return false
}

func (sp *Spinner) waitYielding(s stream.Stream, side stream.Side, stop *atomic.Uint32, was uint32) bool {
	start, lastBeat := time.Since(epoch), sp.beat
	if sp.beat = int64(start / (beatLength * sp.limit)); sp.beat != lastBeat && sp.streak > longStreak {
		return false
	}
	if sp.skip > 0 {
		sp.skip--
		for range freeYields {
			if yield(); s.Ready(side) || stop.Load() != was {
				return true
			}
		}
		return false
	}
	for first := true; ; first = false {
		yield()
		ready, spent := s.Ready(side), time.Since(epoch)-start
		if first {
			sp.crowded = spent > sp.limit/64
		}
		switch {
		case ready:
			sp.misses = max(sp.misses-1, 0)
			return true
		case stop.Load() != was:
			return true // which says nothing about the peer
		case spent > sp.limit:
			sp.misses = min(sp.misses+missWeight, maxMisses)
			sp.skip = 1<<(sp.misses/missWeight-1) - 1
			return false
		}
	}
}

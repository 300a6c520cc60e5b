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
	tightPolls = 256
	maxMisses  = 9
)

var epoch = time.Now()

// DefaultLimit is about what it costs here to park and be woken. That goes with
// the cost of a system call, which differs widely from machine to machine.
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
	misses  int  // recent spins that did not pay
	skip    int  // waits to park for without trying
	crowded bool // the last wait had to make way for other goroutines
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
	if sp.skip > 0 {
		sp.skip--
		return false
	}
	if !sp.crowded {
		for range tightPolls {
			if s.Ready(side) {
				sp.misses = 0
				return true
			}
		}
	}
	start := time.Since(epoch)
	for polls := 0; ; polls++ {
		yield()
		if s.Ready(side) || stop.Load() != was {
			sp.misses, sp.crowded = 0, time.Since(epoch)-start > sp.limit/32
			return true
		}
		if time.Since(epoch)-start > sp.limit {
			sp.misses = min(sp.misses+1, maxMisses)
			sp.skip = 1<<(sp.misses-1) - 1
			return false
		}
	}
}

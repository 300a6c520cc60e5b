// Package spin waits for a stream: by polling while that pays, and else by parking.
package spin

import (
	"math/bits"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/stream"
)

const (
	// A spin starts with tightPolls that neither yield nor read the clock, except
	// that one spin in tightRun does without, to find out who else is waiting.
	tightPolls = 256
	tightRun   = 64

	// What parking costs differs a hundredfold between machines, so the adaptive
	// limit is a multiple of what this side's waits take when it parks.
	shortestLimit = 50 * time.Microsecond
	longestLimit  = 4 * time.Millisecond
	limitFactor   = 4

	// A spin that runs out counts for missWeight that paid, and one that saved
	// little for one. Each missWeight doubles the waits between attempts.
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

// A Waiter waits for one side of one connection, and learns from how it goes.
type Waiter struct {
	stream stream.Stream
	side   stream.Side
	stop   *atomic.Uint32

	adaptive bool
	limit    time.Duration
	parked   time.Duration // follows the median of the waits that park from the start
	misses   int
	skip     int  // waits to pass before the next attempt
	crowded  bool // the last yield ran other goroutines
	streak   uint // waits since the last that ended in parking
	beat     int64
}

// New returns a waiter that spins for at most limit, or if that is negative for
// as long as it finds best. A change to stop ends a spin.
func New(s stream.Stream, side stream.Side, stop *atomic.Uint32, limit time.Duration) Waiter {
	if runtime.NumCPU() == 1 || runtime.GOMAXPROCS(0) == 1 {
		limit = 0 // whoever we wait for needs this processor
	}
	w := Waiter{stream: s, side: side, stop: stop, limit: limit, parked: shortestLimit}
	if limit < 0 {
		w.adaptive, w.limit = true, shortestLimit
	}
	return w
}

// Wait returns when the side is ready, or stop is no longer was and the stream
// has been woken. It may return early.
func (w *Waiter) Wait(was uint32) {
	if w.limit == 0 {
		w.stream.Wait(w.side)
		return
	}
	if w.streak++; w.skip == 0 && !w.crowded && w.streak%tightRun != 0 {
		for range tightPolls {
			if w.stream.Ready(w.side) {
				w.misses = max(w.misses-1, 0)
				return
			}
		}
	}
	start, lastBeat := time.Since(epoch), w.beat
	w.beat = int64(start / w.beatTime())
	switch {
	case w.beat != lastBeat && w.streak > longStreak:
	case w.skip > 0:
		w.skip--
		for range freeYields {
			if yield(); w.stream.Ready(w.side) || w.stop.Load() != was {
				return
			}
		}
	default:
		if !w.spin(start, was) {
			w.streak = 0
			w.stream.Wait(w.side)
		}
		return
	}
	w.streak = 0
	w.stream.Wait(w.side)
	if w.adaptive && w.stop.Load() == was {
		w.learn(time.Since(epoch) - start)
	}
}

// beatTime is a power of two, so that waiters with unlike limits park together.
func (w *Waiter) beatTime() time.Duration { return 1 << (bits.Len64(uint64(beatLength*w.limit)) - 1) }

// spin reports whether the wait ended within the limit.
func (w *Waiter) spin(start time.Duration, was uint32) bool {
	for first := true; ; first = false {
		yield()
		ready, spent := w.stream.Ready(w.side), time.Since(epoch)-start
		if first {
			w.crowded = spent > w.limit/64
		}
		switch {
		case ready && (!w.adaptive || spent < max(w.parked*3/4, shortestLimit/2)):
			w.misses = max(w.misses-1, 0)
			return true
		case ready:
			w.miss(1)
			return true
		case w.stop.Load() != was:
			return true // which says nothing about the peer
		case spent > w.limit:
			w.miss(missWeight)
			return false
		}
	}
}

func (w *Waiter) miss(weight int) {
	w.misses = min(w.misses+weight, maxMisses)
	w.skip = max(1<<(w.misses/missWeight)/2-1, 0)
}

func (w *Waiter) learn(took time.Duration) {
	if took > w.parked {
		w.parked = min(w.parked+w.parked/4, longestLimit)
	} else {
		w.parked = max(w.parked-w.parked/5, shortestLimit/limitFactor)
	}
	w.limit = min(limitFactor*w.parked, longestLimit)
	if w.parked > longestLimit/2 {
		w.limit = shortestLimit // the peer is slow, not the waking
	}
}

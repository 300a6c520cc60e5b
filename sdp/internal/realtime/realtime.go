// Package realtime keeps the library out of testing/synctest bubbles.
//
// A goroutine, timer or channel belongs to the bubble in which it was made. It
// runs on that bubble's fake clock, and using it from outside is a fatal error.
// Package net's sockets belong to no bubble, so ours must not either: whatever
// outlives a call, or is shared with another, is made through this package.
package realtime

import (
	"runtime"
	"sync"
	"time"
)

// InBubble reports whether the calling goroutine is in a bubble, where times
// have no monotonic reading.
func InBubble() bool { return IsFake(time.Now()) }

// IsFake reports whether now, a result of [time.Now], came from a bubble's clock.
func IsFake(now time.Time) bool {
	return now == now.Round(0) //nolint:staticcheck // Equal would ignore the monotonic reading
}

// Go runs f in a new goroutine that belongs to no bubble.
func Go(f func()) {
	if InBubble() {
		escape(f)
	} else {
		go f()
	}
}

// Do runs f outside any bubble and waits for it. As with a system call, the
// caller's bubble does not count as idle meanwhile.
func Do(f func()) {
	if !InBubble() {
		f()
		return
	}
	// A mutex is the one way to wait that bubbles take no notice of.
	var done sync.Mutex
	done.Lock()
	escape(func() {
		defer done.Unlock()
		f()
	})
	done.Lock() //nolint:staticcheck // waits for the Unlock above
}

// starterLinger is how long the starter waits for more work. It is short enough
// for a goroutine leak check to outwait.
const starterLinger = 20 * time.Millisecond

// The starter is a goroutine outside every bubble, which starts others.
var starter = struct {
	mu      sync.Mutex
	running bool
	jobs    []func()
	wake    chan struct{}
}{wake: make(chan struct{}, 1)}

// escape has the starter run f outside the caller's bubble. A goroutine that we started would
// inherit the bubble, so the starter is launched by a cleanup function, which the runtime
// calls on a goroutine of its own. That costs a garbage collection, but bubbles exist only in
// tests.
func escape(f func()) {
	starter.mu.Lock()
	starter.jobs = append(starter.jobs, f)
	running := starter.running
	starter.running = true
	starter.mu.Unlock()
	if running {
		select {
		case starter.wake <- struct{}{}:
		default:
		}
		return
	}
	// The object holds a pointer so that it shares its allocation with no other.
	runtime.AddCleanup(new(*byte), func(struct{}) { go runStarter() }, struct{}{})
	runtime.GC()
}

// runStarter starts the queued jobs, and returns once none has come for starterLinger.
func runStarter() {
	for idle := false; ; {
		starter.mu.Lock()
		jobs := starter.jobs
		stop := idle && len(jobs) == 0
		starter.jobs, starter.running = nil, !stop
		starter.mu.Unlock()
		if stop {
			return
		}
		for _, f := range jobs {
			go f()
		}
		select {
		case <-starter.wake:
			idle = false
		case <-time.After(starterLinger):
			idle = true
		}
	}
}

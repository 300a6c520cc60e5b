package sdp

import (
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A deadline reports when a time has passed. Moving it allocates nothing.
type deadline struct {
	// changed is called, with the lock held, to say whether the deadline has now passed.
	changed func(passed bool)

	mu    sync.Mutex
	when  time.Time // on the monotonic clock; zero if none is to come
	timer *time.Timer
}

// farOff stands in for later times, which would overflow the clock.
const farOff = 100 * 365 * 24 * time.Hour

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var now time.Time
	if !t.IsZero() {
		now = time.Now()
	}
	left := min(t.Sub(now), farOff)
	switch {
	case left > 0 && realtime.IsFake(now):
		// As in package net, what is left on a bubble's clock passes on the real one.
		realtime.Do(func() { d.start(time.Now(), left) })
	case left > 0:
		d.start(now, left)
	case !d.when.IsZero():
		d.when = time.Time{}
		d.timer.Stop()
	}
	d.changed(!t.IsZero() && left <= 0)
}

func (d *deadline) start(now time.Time, left time.Duration) {
	d.when = now.Add(left)
	if d.timer == nil {
		d.timer = time.AfterFunc(left, d.fire)
	} else {
		d.timer.Reset(left)
	}
}

func (d *deadline) fire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	// The deadline may have moved since the timer went off.
	if !d.when.IsZero() && time.Until(d.when) <= 0 {
		d.changed(true)
	}
}

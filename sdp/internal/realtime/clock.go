package realtime

import (
	"time"
	_ "unsafe" // for go:linkname
)

// The runtime keeps this name for outside use: see go.dev/issue/67401.
//
//go:linkname nanotime runtime.nanotime
func nanotime() int64

// Now reads the monotonic clock, which a bubble does not fake. Only differences
// between its values have a meaning.
func Now() time.Duration { return time.Duration(nanotime()) }

// A Timer is a [time.Timer] that runs on the real clock, wherever it is made or reset.
type Timer time.Timer

// AfterFunc is [time.AfterFunc]. f runs outside any bubble.
func AfterFunc(d time.Duration, f func()) (t *Timer) {
	Do(func() { t = (*Timer)(time.AfterFunc(d, f)) })
	return t
}

// Reset is [time.Timer.Reset]. It does not allocate outside a bubble.
func (t *Timer) Reset(d time.Duration) {
	if InBubble() {
		// Reset would add d to the bubble's clock.
		Do(func() { (*time.Timer)(t).Reset(d) })
	} else {
		(*time.Timer)(t).Reset(d)
	}
}

// Stop is [time.Timer.Stop]. It does nothing to a nil Timer.
func (t *Timer) Stop() {
	if t != nil {
		(*time.Timer)(t).Stop()
	}
}

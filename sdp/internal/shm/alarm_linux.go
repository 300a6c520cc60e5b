package shm

import (
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// An alarm is a timer that goes off at the earliest of the times asked for. Its owner's lock guards it.
type alarm struct {
	expire func() // is called when it goes off, and must set due to 0
	timer  *realtime.Timer
	due    time.Duration // when the timer goes off, on realtime's clock; 0 if it won't
}

// setBy makes sure that the alarm goes off by the given time.
func (a *alarm) setBy(due time.Duration) {
	switch {
	case a.due != 0 && a.due <= due:
		return
	case a.timer == nil:
		a.timer = realtime.AfterFunc(due-realtime.Now(), a.expire)
	default:
		a.timer.Reset(due - realtime.Now())
	}
	a.due = due
}

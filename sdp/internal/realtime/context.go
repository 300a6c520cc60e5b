package realtime

import (
	"context"
	"time"
)

// DoContext is [Do] for a function that takes a context. A bubble's context can't be used
// outside it, so in a bubble f gets a new context, without ctx's values. The new one ends when
// ctx does, or when the time that ctx has left has passed on the real clock, which is how
// package net treats the deadline of a dial.
func DoContext(ctx context.Context, f func(context.Context)) {
	if !InBubble() {
		f(ctx)
		return
	}
	outside, cancel := context.WithCancel(context.Background())
	Do(func() { outside.Done() }) // Done makes its channel on first use, which must be outside the bubble.
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	if ctx.Err() != nil {
		cancel() // AfterFunc would do so only a moment later
	}
	deadline, limited := ctx.Deadline()
	left := time.Until(deadline)
	Do(func() {
		ctx := outside
		if limited {
			var stop context.CancelFunc
			ctx, stop = context.WithTimeout(ctx, left)
			defer stop()
		}
		f(ctx)
	})
}

package realtime

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestWorkLeavesTheBubble(t *testing.T) {
	assert.False(t, InBubble())
	inBubble := make(chan bool, 1)
	report := func() { inBubble <- InBubble() }
	var made chan struct{}
	synctest.Test(t, func(t *testing.T) {
		assert.True(t, InBubble())
		Go(report)
		assert.False(t, <-inBubble)
		Do(report)
		assert.Len(t, inBubble, 1, "Do returned before its function did")
		assert.False(t, <-inBubble)
		Do(func() { made = make(chan struct{}) })
	})
	close(made) // which is fatal for a bubble's channel
}

func TestTimersRunOnTheRealClock(t *testing.T) {
	const delay = 3 * starterLinger // so that the starter has to come back
	fired := make(chan time.Duration, 1)
	var timer *Timer
	synctest.Test(t, func(t *testing.T) {
		start, fakeStart := Now(), time.Now()
		timer = AfterFunc(delay, func() { fired <- Now() })
		assert.GreaterOrEqual(t, <-fired-start, delay)
		timer.Reset(delay)
		assert.GreaterOrEqual(t, <-fired-start, 2*delay)
		assert.Zero(t, time.Since(fakeStart))
	})
	assert.Zero(t, testing.AllocsPerRun(10, func() { timer.Reset(time.Hour) }))
	timer.Stop()
}

func TestAContextCrossesTheBubblesEdge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var err error
		timed, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		DoContext(timed, func(ctx context.Context) { <-ctx.Done(); err = ctx.Err() })
		assert.Equal(t, context.DeadlineExceeded, err)
		assert.NoError(t, timed.Err(), "the bubble's clock has not moved")

		cancel()
		DoContext(timed, func(ctx context.Context) { err = ctx.Err() })
		assert.Equal(t, context.Canceled, err)
	})
	started := make(chan struct{})
	synctest.Test(t, func(t *testing.T) {
		var err error
		ctx, cancel := context.WithCancel(t.Context())
		go func() { <-started; cancel() }()
		DoContext(ctx, func(ctx context.Context) { close(started); <-ctx.Done(); err = ctx.Err() })
		assert.Equal(t, context.Canceled, err)
	})
}

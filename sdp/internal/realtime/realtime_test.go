package realtime

import (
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

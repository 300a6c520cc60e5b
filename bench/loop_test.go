package main

import (
	"bytes"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestLoopTimesOnlyASample(t *testing.T) {
	for _, c := range []struct {
		stride, steps, timed int
		untimed              bool
	}{{1, 100, 100, false}, {7, 105, 15, false}, {7, 105, 0, true}} {
		synctest.Test(t, func(t *testing.T) {
			var confirmed int
			l := loop{
				untimed: c.untimed,
				wait:    func() error { time.Sleep(3 * time.Millisecond); return nil },
				step:    func() error { time.Sleep(time.Millisecond); return nil },
				finish:  func(n int) error { confirmed = n; return nil },
			}
			var got tally
			require.NoError(t, l.run(time.Now(), 400*time.Millisecond, c.stride, &got))
			assert.Equal(t, c.steps, got.steps)
			assert.Equal(t, c.steps, confirmed)
			assert.Len(t, got.latencies, c.timed)
			assert.Subset(t, []float64{1e6}, got.latencies, "the wait is no part of the latency")
		})
	}
	assert.Equal(t, 41, strideFor(250, 25))
	assert.Equal(t, 1, strideFor(30_000, 25))
}

func TestLostBytesAreNoticed(t *testing.T) {
	l := writeLoop(struct {
		io.Reader
		io.Writer
	}{strings.NewReader("\x00\x00\x00\x00\x00\x00\x00\x7f"), io.Discard}, 64)
	assert.EqualError(t, l.finish(2), "127 bytes arrived of 128 sent")
}

func TestRingCarriesEveryByte(t *testing.T) {
	memory := make([]byte, ringPairSize)
	a, b := newRingEnd(memory, 0), newRingEnd(memory, 1)
	sent := testkit.Pattern(0, 3*ringSize+17)
	go func() {
		_, _ = a.Write(sent[:1001])
		_, _ = a.Write(sent[1001:])
	}()
	got := make([]byte, len(sent))
	_, err := io.ReadFull(b, got)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(sent, got))
}

package main

import (
	"bytes"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLoopTimesOnlyASample(t *testing.T) {
	for stride, want := range map[int]int{0: 0, 1: 100, 7: 14} {
		var stop stopFlag
		var steps, confirmed int
		l := loop{
			step:   func() error { steps++; stop.Store(steps == 100); return nil },
			finish: func(n int) error { confirmed = n; return nil },
		}
		var got tally
		require.NoError(t, l.run(&stop, stride, &got))
		assert.Equal(t, 100, got.steps)
		assert.Equal(t, 100, confirmed)
		assert.Len(t, got.latencies, want)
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
	sent := make([]byte, 3*ringSize+17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		_, _ = a.Write(sent[:1001])
		_, _ = a.Write(sent[1001:])
	}()
	got := make([]byte, len(sent))
	_, err := io.ReadFull(b, got)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(sent, got))
}

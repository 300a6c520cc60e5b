package transport

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestALimitThatIsNotPositiveIsNoLimit(t *testing.T) {
	for _, n := range []int{0, -1} {
		l := NewConnLimit(n, func() { t.Error("recount was called") })
		require.Nil(t, l)
		assert.True(t, l.Acquire())
		l.Release()
	}
}

func TestALimitRecountsOnlyWhenItIsFull(t *testing.T) {
	var l *ConnLimit
	recounts, closedSilently := 0, 0
	l = NewConnLimit(2, func() {
		for recounts++; closedSilently > 0; closedSilently-- {
			l.Release()
		}
	})
	require.True(t, l.Acquire())
	require.True(t, l.Acquire())
	assert.Zero(t, recounts)

	require.False(t, l.Acquire())
	assert.Equal(t, 1, recounts)

	l.Release()
	require.True(t, l.Acquire(), "the failed Acquire must not have taken a slot")
	assert.Equal(t, 1, recounts)

	closedSilently = 1
	require.True(t, l.Acquire(), "the slot that recount released")
	require.False(t, l.Acquire())
}

func TestConcurrentCallersGetExactlyTheLimit(t *testing.T) {
	const limit = 1000
	l := NewConnLimit(limit, func() {})
	var acquired atomic.Int64
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for range limit {
				if l.Acquire() {
					acquired.Add(1)
				}
			}
		})
	}
	callers.Wait()
	assert.EqualValues(t, limit, acquired.Load())
}

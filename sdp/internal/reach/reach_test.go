package reach

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	peer      = netip.MustParseAddr("192.0.2.7")
	errSilent = errors.New("silent")
)

func TestProbesBackOffUntilTheHostAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		var mu sync.Mutex
		var at []int
		start := time.Now()
		assert.Equal(t, 500*time.Millisecond, table.Patience(peer))
		table.Silent(peer, start, func(context.Context) error {
			mu.Lock()
			defer mu.Unlock()
			if at = append(at, int(time.Since(start).Seconds())); len(at) < 9 {
				return errSilent
			}
			return nil
		})
		time.Sleep(180 * time.Second)
		assert.True(t, table.Skip(peer))
		time.Sleep(10 * time.Second)
		assert.False(t, table.Skip(peer))
		assert.Equal(t, 5*time.Second, table.Patience(peer))
		time.Sleep(time.Hour)
		assert.Equal(t, 500*time.Millisecond, table.Patience(peer))
		mu.Lock()
		defer mu.Unlock()
		assert.Equal(t, []int{0, 1, 3, 7, 15, 31, 63, 123, 183}, at)
	})
}

func TestAHostThatAnsweredMeanwhileIsNotDemoted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		start := time.Now()
		time.Sleep(time.Second)
		table.Answered(peer)
		table.Silent(peer, start, func(context.Context) error { return errSilent })
		assert.False(t, table.Skip(peer))
	})
}

func TestTheTableIsBoundedAndForgets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		var running, most atomic.Int32
		size := func() int {
			table.mu.Lock()
			defer table.mu.Unlock()
			return len(table.hosts)
		}
		for addr, i := peer, 0; i < maxHosts+100; addr, i = addr.Next(), i+1 {
			table.Silent(addr, time.Now(), func(ctx context.Context) error {
				if n := running.Add(1); n > most.Load() {
					most.Store(n)
				}
				defer running.Add(-1)
				<-ctx.Done()
				return ctx.Err()
			})
		}
		require.Equal(t, maxHosts, size())
		time.Sleep(forgetAfter + 2*lastInterval)
		assert.Zero(t, size())
		assert.Positive(t, most.Load())
		assert.LessOrEqual(t, most.Load(), int32(maxProbes))
	})
}

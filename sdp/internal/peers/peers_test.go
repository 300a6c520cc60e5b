package peers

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
	service   = netip.AddrPortFrom(peer, 80)
	errSilent = errors.New("silent")
)

func TestProbesBackOffUntilTheHostAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		var mu sync.Mutex
		var at []int
		start := time.Now()
		assert.Equal(t, 500*time.Millisecond, table.Patience(peer))
		table.Silent(service, start, func(context.Context, uint16) error {
			mu.Lock()
			defer mu.Unlock()
			if at = append(at, int(time.Since(start).Seconds())); len(at) < 9 {
				return errSilent
			}
			return nil
		})
		time.Sleep(180 * time.Second)
		assert.True(t, table.Skip(service))
		time.Sleep(10 * time.Second)
		assert.False(t, table.Skip(service))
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
		table.Silent(service, start, func(context.Context, uint16) error { return errSilent })
		assert.False(t, table.Skip(service))
	})
}

func TestAHostThatAnsweredLatelyGetsItsWholeTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		defer table.Forget()
		table.Answered(peer)
		for _, waited := range []time.Duration{20 * time.Millisecond, knownPatience} {
			start := time.Now()
			time.Sleep(waited)
			table.Silent(service, start, func(context.Context, uint16) error { return errSilent })
			assert.Equal(t, waited == knownPatience, table.Skip(service))
		}
	})
}

func TestOneStoppedProgramDoesNotKeepItsHostSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		table.Silent(service, time.Now(), func(_ context.Context, port uint16) error {
			if port == service.Port() {
				return errSilent
			}
			return nil
		})
		synctest.Wait()
		healthy := netip.AddrPortFrom(peer, 443)
		require.True(t, table.Skip(healthy))
		time.Sleep(2 * firstInterval)
		assert.False(t, table.Skip(healthy))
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
			table.Silent(netip.AddrPortFrom(addr, 80), time.Now(), func(ctx context.Context, _ uint16) error {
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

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

	"github.com/sdpnet/sdpnet/internal/settings"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	peer      = Key{Transport: settings.RDMA, Host: netip.MustParseAddr("192.0.2.7")}
	errSilent = errors.New("silent")
)

const port = 80

func TestProbesBackOffUntilTheHostAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		var mu sync.Mutex
		var at []int
		start := time.Now()
		assert.Equal(t, 500*time.Millisecond, table.Timeout(peer))
		table.Silent(peer, port, start, errSilent, func(context.Context, uint16) error {
			mu.Lock()
			defer mu.Unlock()
			if at = append(at, int(time.Since(start).Seconds())); len(at) < 9 {
				return errSilent
			}
			return nil
		})
		time.Sleep(180 * time.Second)
		assert.ErrorIs(t, table.Failure(peer, port), errSilent)
		time.Sleep(10 * time.Second)
		assert.NoError(t, table.Failure(peer, port))
		assert.Equal(t, 5*time.Second, table.Timeout(peer))
		time.Sleep(time.Hour)
		assert.Equal(t, 500*time.Millisecond, table.Timeout(peer))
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
		table.Silent(peer, port, start, errSilent, func(context.Context, uint16) error { return errSilent })
		assert.NoError(t, table.Failure(peer, port))
	})
}

func TestAHostThatAnsweredLatelyGetsItsWholeTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		table.Answered(peer)
		for _, waited := range []time.Duration{20 * time.Millisecond, knownTimeout} {
			start := time.Now()
			time.Sleep(waited)
			table.Silent(peer, port, start, errSilent, func(context.Context, uint16) error { return errSilent })
			assert.Equal(t, waited == knownTimeout, table.Failure(peer, port) != nil)
		}
	})
}

func TestOneStoppedProgramDoesNotKeepItsHostSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		table.Silent(peer, port, time.Now(), errSilent, func(_ context.Context, probed uint16) error {
			if probed == port {
				return errSilent
			}
			return nil
		})
		synctest.Wait()
		const healthy = 443
		require.ErrorIs(t, table.Failure(peer, healthy), errSilent)
		time.Sleep(2 * firstInterval)
		assert.NoError(t, table.Failure(peer, healthy))
	})
}

func TestTheTableIsBoundedAndForgets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		var running, most atomic.Int32
		size := func() int {
			table.mu.Lock()
			defer table.mu.Unlock()
			return len(table.entries)
		}
		for addr, i := peer.Host, 0; i < maxEntries+100; addr, i = addr.Next(), i+1 {
			table.Silent(Key{Transport: settings.RDMA, Host: addr}, port, time.Now(), errSilent, func(ctx context.Context, _ uint16) error {
				if n := running.Add(1); n > most.Load() {
					most.Store(n)
				}
				defer running.Add(-1)
				<-ctx.Done()
				return ctx.Err()
			})
		}
		require.Equal(t, maxEntries, size())
		time.Sleep(forgetAfter + 2*lastInterval)
		assert.Zero(t, size())
		assert.Positive(t, most.Load())
		assert.LessOrEqual(t, most.Load(), int32(maxProbes))
	})
}

func TestAFailureLastsASecondForItsTransportAndHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		failure := errors.New("failure")
		table.Failed(peer, failure)
		time.Sleep(time.Second - time.Nanosecond)
		assert.ErrorIs(t, table.Failure(peer, port), failure)
		assert.NoError(t, table.Failure(Key{Transport: settings.SharedMemory, Host: peer.Host}, port))
		assert.NoError(t, table.Failure(Key{Transport: peer.Transport, Host: peer.Host.Next()}, port))
		time.Sleep(time.Nanosecond)
		assert.NoError(t, table.Failure(peer, port))
	})
}

func TestAnMTUIsRememberedForAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		assert.Zero(t, table.MTU(peer))
		table.LimitMTU(peer, 2048)
		table.LimitMTU(peer, 1024)
		assert.Equal(t, 5*time.Second, table.Timeout(peer), "the host has answered")
		time.Sleep(59 * time.Second)
		table.Answered(peer)
		assert.Equal(t, 1024, table.MTU(peer))
		time.Sleep(time.Second)
		assert.Zero(t, table.MTU(peer), "using the limit must not prolong it")
	})
}

func TestADialInAHurryDemotesNoHostUntilItsProbeFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		table.Silent(peer, port, time.Now(), errSilent, func(ctx context.Context, _ uint16) error {
			<-ctx.Done()
			return errSilent
		})
		time.Sleep(probeTimeout / 2)
		assert.NoError(t, table.Failure(peer, port))
		time.Sleep(probeTimeout)
		assert.ErrorIs(t, table.Failure(peer, port), errSilent)
		time.Sleep(2 * forgetAfter)
	})
}

func TestFailedProofsBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		backoff := func() (seconds int) {
			table.BackOff(peer, time.Now(), errSilent)
			table.BackOff(peer, time.Now(), errSilent) // from a dial that ran at the same time
			for ; table.Failure(peer, port) != nil; seconds++ {
				time.Sleep(time.Second)
			}
			return seconds
		}
		for _, want := range []int{1, 2, 4, 8, 16, 30, 30} {
			assert.Equal(t, want, backoff())
		}
		start := time.Now()
		time.Sleep(time.Second)
		table.Answered(peer)
		table.BackOff(peer, start, errSilent)
		assert.NoError(t, table.Failure(peer, port), "a later proof has succeeded")
		assert.Equal(t, 1, backoff())
	})
}

package peers

import (
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/settings"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	peer      = Key{Transport: settings.RDMA, Host: netip.MustParseAddr("192.0.2.7")}
	errSilent = errors.New("silent")
)

const port = 80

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
		assert.Equal(t, 5*time.Second, table.Wait(peer), "the host has answered")
		time.Sleep(59 * time.Second)
		table.Answered(peer)
		assert.Equal(t, 1024, table.MTU(peer))
		time.Sleep(time.Second)
		assert.Zero(t, table.MTU(peer), "using the limit must not prolong it")
	})
}

func TestTheWaitFollowsHowQuicklyHostsAnswer(t *testing.T) {
	const ms = time.Millisecond
	other := Key{Transport: peer.Transport, Host: peer.Host.Next()}
	for answer, want := range map[time.Duration]time.Duration{
		0: 250 * ms, ms: 250 * ms, 10 * ms: 500 * ms, 20 * ms: 1000 * ms, 800 * ms: 2600 * ms, time.Minute: 3000 * ms,
	} {
		synctest.Test(t, func(t *testing.T) {
			var table Table
			table.Answered(other)
			assert.Equal(t, time.Second, table.Wait(peer), "a refusal's time says nothing")
			table.Accepted(other, answer)
			assert.Equal(t, want, table.Wait(peer), answer)
			time.Sleep(24 * time.Hour)
			assert.Equal(t, knownWait, table.Wait(other))
			for range 100 {
				table.Accepted(other, ms)
			}
			assert.Equal(t, shortestWait, table.NewHostWait())
		})
	}
}

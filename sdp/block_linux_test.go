package sdp

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A parked round trip over TCP makes five system calls at each end: write, read, epoll_wait twice, and
// read again. On a card, ours makes one to sleep and one to take the event, or with an idle processor one for both.
// Soft-RoCE adds one each to post, to yield and to arm. A busy host can make any wait too long to block, so
// this looks for a calm stretch.
func TestAParkedRoundTripMakesOneSystemCallAndNoHandOff(t *testing.T) {
	t.Setenv("SDP_SPIN", "0")
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	withAndWithoutCompanion(t, func(t *testing.T, fx *fixture) {
		const rounds = 20
		c, s := fx.pair(t)
		b := make([]byte, 64)
		var server sync.WaitGroup
		defer server.Wait()
		defer c.Close()
		server.Go(func() {
			for b := make([]byte, len(b)); ; {
				if _, err := io.ReadFull(s, b); err != nil {
					return
				}
				for start := time.Now(); time.Since(start) < 50*time.Microsecond; { // so that the client is asleep when the answer comes
				}
				if _, err := s.Write(b); err != nil {
					return
				}
			}
		})
		require.NoError(t, testkit.Poll(testkit.Timeout, func() error {
			before := fx.client.fake.Calls()
			for range rounds {
				roundTrip(t, c, b)
			}
			after := fx.client.fake.Calls()
			waits, events := after.Wait-before.Wait, after.Events-before.Events
			systemCalls := waits + events + after.Block - before.Block + after.Mute - before.Mute
			callsIntoC := total(after) - total(before) + waits + events
			if waits < rounds/2 || after.HandOffs > before.HandOffs || systemCalls > rounds || callsIntoC > 4*rounds+rounds/2 {
				return fmt.Errorf("%d round trips took the calls from %+v to %+v", rounds, before, after)
			}
			return nil
		}))
	})
}

// unlimited has every sleep be the one that a waiter chooses only for quick traffic.
type unlimited struct{ transport.Blocker }

func (u unlimited) Block(p []byte, _ time.Duration) (int, transport.Outcome) {
	return u.Blocker.Block(p, transport.NoLimit)
}

func TestASleepWithNoLimitEndsAsAnyReadDoes(t *testing.T) {
	t.Setenv("SDP_SPIN", "0")
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	cases := map[string]struct {
		end  func(c, peer *Conn) error
		want error
	}{
		"bytes":            {func(_, peer *Conn) error { _, err := peer.Write([]byte{1}); return err }, nil},
		"deadline":         {func(c, _ *Conn) error { return c.SetReadDeadline(time.Now().Add(time.Millisecond)) }, os.ErrDeadlineExceeded},
		"Close":            {func(c, _ *Conn) error { return c.Close() }, net.ErrClosed},
		"CloseRead":        {func(c, _ *Conn) error { return c.CloseRead() }, io.EOF},
		"the peer's Close": {func(_, peer *Conn) error { return peer.Close() }, io.EOF},
	}
	run := func(t *testing.T, fx *fixture) {
		stacks := make([]byte, 1<<20)
		for name, test := range cases {
			c, peer := fx.pair(t)
			c.c.in.waiter.BlockOn(unlimited{c.c.stream.(transport.Blocker)})
			result := make(chan error)
			go func() {
				var err error
				for err == nil {
					_, err = c.Read(make([]byte, 1))
					result <- err
				}
			}()
			testkit.Eventually(t, "the reader to sleep with no limit", func() bool {
				for range 20 {
					must[int](t)(peer.Write([]byte{1}))
					require.NoError(t, <-result)
				}
				time.Sleep(100 * time.Microsecond)
				return bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("hannel).Wait("))
			})
			require.NoError(t, test.end(c, peer))
			require.ErrorIs(t, <-result, test.want, name)
			if _ = c.Close(); test.want == nil {
				require.ErrorIs(t, <-result, net.ErrClosed)
			}
			_ = peer.Close()
		}
	}
	withAndWithoutCompanion(t, run)
	t.Run("device", func(t *testing.T) { run(t, deviceFixture(t, RDMA, "SDP_TEST_ADDR")) })
}

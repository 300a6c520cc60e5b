package cm

import (
	"context"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestDialAndAcceptExchangePrivateData(t *testing.T) {
	eachDevice(t, func(t *testing.T, fx *fixture) {
		fx.client.config.TOS, fx.client.config.HasTOS = 106, true
		c, s := fx.connect(fx.listen(transport.ListenConfig{}), Route{})
		assert.Equal(t, "reply", c.theirs)
		assert.Equal(t, "hello", s.theirs)
		assert.Equal(t, fake.DialParams{TOS: 106, HasTOS: true, AckTimeout: 17, Retry: endpoint.Retries}, fx.client.fake.LastDial())

		c.ep.Discard()
		assert.Equal(t, syscall.ECONNRESET, s.failure(t))
		assert.Empty(t, fx.server.faults, "a reset is no fault")
	})
}

func TestNothingIsHeldWhenIdle(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	require.NoError(t, faketest.CheckIdle(fx.server.fake), "New must open nothing")
	for range 2 {
		ln := fx.listen(transport.ListenConfig{})
		c, s := fx.connect(ln, Route{})
		require.NoError(t, ln.Close())
		require.NoError(t, s.err(), "an accepted connection outlives its listener")
		c.ep.Discard()
		fx.client.awaitIDs(t, 0)
		fx.server.awaitIDs(t, 0)
	}
}

func TestADialFailsWithoutTheRightDevice(t *testing.T) {
	for name, c := range map[string]struct {
		prepare func(*fake.Host)
		route   Route
		want    []error
	}{
		"no device":     {func(h *fake.Host) { h.RemoveDevice("fake0") }, Route{}, []error{ErrUnavailable, verbs.ErrNoDevice}},
		"no descriptor": {func(h *fake.Host) { h.FailOpen(syscall.EMFILE) }, Route{}, []error{ErrUnavailable, syscall.EMFILE}},
		"none on the route": {func(h *fake.Host) {
			h.AddDevice("fake1", netip.MustParseAddr("10.0.0.1"))
			h.RemoveDevice("fake0")
		}, Route{}, []error{syscall.ENODEV, verbs.ErrNoDevice}},
		"one not allowed": {func(*fake.Host) {}, Route{Devices: []string{"fake1"}}, []error{syscall.ENODEV, ErrWrongDevice}},
	} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{})
			c.prepare(fx.client.fake)
			conn, err := fx.dial(c.route)
			for _, want := range c.want {
				require.ErrorIs(t, err, want)
			}
			assert.Nil(t, conn.ep, "the connection was opened for nothing")
		})
	}
}

func TestADialThatCanFallBackUsesIWARPOnlyByName(t *testing.T) {
	fx := newFixture(t, fake.Options{IWARP: true})
	ln := fx.listen(transport.ListenConfig{})
	route := Route{Timeout: func() time.Duration { return testkit.Timeout }}
	_, err := fx.dial(route)
	require.ErrorIs(t, err, ErrWrongDevice)
	route.Devices = []string{"FAKE0"}
	fx.connect(ln, route)
}

func TestASilentPeerEndsADialInTime(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.server.fake.LinkDown()
	requireSilent := func(err error) {
		t.Helper()
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
		require.ErrorIs(t, err, ErrSilent)
	}

	// The timeout is asked for again when it is up, and has grown by then.
	const first, grown = 5 * time.Millisecond, 40 * time.Millisecond
	var waited time.Duration
	var asked int
	var began time.Time
	c := &testConn{onOpen: func() error {
		waited, began = 0, time.Now()
		return nil
	}}
	requireSilent(fx.dialWith(t.Context(), Route{Waited: &waited, Timeout: func() time.Duration {
		if began.IsZero() {
			return testkit.Timeout
		} else if asked++; asked == 1 {
			return first
		}
		return grown
	}}, c))
	assert.GreaterOrEqual(t, time.Since(began), grown)

	// The timeout is for all the steps and tries together.
	waited = time.Hour - first
	requireSilent(fx.dialWith(t.Context(), Route{Waited: &waited, Timeout: func() time.Duration { return time.Hour }}, &testConn{}))
	assert.GreaterOrEqual(t, waited, time.Hour)

	// With no timeout of our own, the kernel gives up.
	fx.client.fake.SetTiming(fake.Timing{Connect: time.Millisecond})
	_, err := fx.dial(Route{})
	requireSilent(err)
}

func TestOurOwnStartUpIsNotCountedAsWaiting(t *testing.T) {
	const slow = 300 * time.Millisecond
	fx := newFixture(t, fake.Options{})
	fx.listen(transport.ListenConfig{})
	fx.client.fake.Stop() // It reports no address meanwhile, as when the library opens the device.
	began := time.Now()
	time.AfterFunc(slow, fx.client.fake.Continue)
	var waited time.Duration
	c := &testConn{onOpen: func() error { time.Sleep(slow); return nil }}
	require.NoError(t, fx.dialWith(t.Context(), Route{Waited: &waited, Timeout: func() time.Duration { return testkit.Timeout }}, c))
	assert.LessOrEqual(t, waited, time.Since(began)-2*slow)
	c.ep.Discard()
}

func TestADialCanBeCancelledAtEachStep(t *testing.T) {
	t.Parallel()
	for at, name := range []string{"beforehand", "awaiting the address", "awaiting the route", "opening", "awaiting the reply"} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{})
			ln := fx.listen(transport.ListenConfig{})
			fx.server.fake.Stop() // so that no reply can beat the cancellation
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			steps := 0
			step := func() error {
				if steps++; steps > at {
					cancel()
				}
				return nil
			}
			_ = step()
			route := Route{Timeout: func() time.Duration { _ = step(); return testkit.Timeout }}
			require.ErrorIs(t, fx.dialWith(ctx, route, &testConn{onOpen: step}), context.Canceled)
			fx.client.awaitIDs(t, 0)

			fx.server.fake.Continue()
			fx.connect(ln, Route{}) // which checks that Accept has no other connection
		})
	}
}

func TestADialThatIsCancelledWithItsReplyUnreadIsNeverAccepted(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	limit := transport.NewConnLimit(1, func() {})
	ln := fx.listen(transport.ListenConfig{Limit: limit})
	ctx, cancel := context.WithCancel(t.Context())
	dialled := start(func() error {
		return fx.dialWith(ctx, Route{}, &testConn{onOpen: func() error { fx.client.fake.Stop(); return nil }})
	})
	testkit.Eventually(t, "the listener to answer", func() bool { return fx.server.fake.Calls().Arm > 0 })
	cancel()
	require.ErrorIs(t, receive(t, dialled), context.Canceled)

	fx.client.awaitIDs(t, 0)
	fx.client.fake.Continue()
	fx.server.awaitIDs(t, 1)
	fx.connect(ln, Route{}) // which needs the place that the first dial had
}

func TestADialSucceedsIfTheReplyBeatsItsCancellation(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{})
	ctx, cancel := context.WithCancel(t.Context())
	c := &testConn{onEstablished: cancel}
	require.NoError(t, fx.dialWith(ctx, Route{}, c))
	require.NoError(t, c.err())
	require.NoError(t, fx.accept(ln).err())
}

// The fake never finds a connection stale, so here it is Open that returns the reject.
func TestOnlyAStaleRejectIsTriedAgainAndOnlyOnce(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.listen(transport.ListenConfig{})
	for _, c := range []struct {
		statuses []int
		tries    int
		want     error
	}{
		{[]int{statusStale}, 2, nil},
		{[]int{statusStale, statusStale}, 2, syscall.ECONNREFUSED},
		{[]int{statusNoListener}, 1, syscall.ECONNREFUSED},
	} {
		tries := 0
		_, err := fx.client.Dial(t.Context(), Route{Remote: service}, func() Conn {
			conn := &testConn{node: fx.client}
			if tries++; tries <= len(c.statuses) {
				conn.onOpen = func() error { return &RejectError{status: c.statuses[tries-1]} }
			}
			return conn
		})
		require.ErrorIs(t, err, c.want)
		assert.Equal(t, c.tries, tries)
	}
}

func (fx *fixture) sourcePort(ln transport.Listener, route Route) uint16 {
	c, _ := fx.connect(ln, route)
	local, _ := c.ep.Addrs()
	return local.Port()
}

func TestSourcePortsLieAboveTheEphemeralRange(t *testing.T) {
	_, high := limits.EphemeralPorts()
	if high == 65535 {
		t.Skip("this host has no ports above its ephemeral range")
	}
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{Addr: netip.MustParseAddrPort("[::]:80")})
	for _, route := range []Route{{}, {Remote: service6}, {Local: netip.AddrPortFrom(clientAddr, 0)}} {
		assert.Greater(t, fx.sourcePort(ln, route), high)
	}
}

func TestAGivenSourcePortIsUsedOrTheDialFails(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln, route := fx.listen(transport.ListenConfig{}), Route{Local: netip.AddrPortFrom(netip.Addr{}, 700)}
	assert.EqualValues(t, 700, fx.sourcePort(ln, route))
	_, err := fx.dial(route)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
}

func TestTheKernelChoosesASourcePortWhenOursRunOut(t *testing.T) {
	const ours = 65535
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{})
	fx.client.ports = limits.NewPortPicker(ours, 0, 0)
	assert.EqualValues(t, ours, fx.sourcePort(ln, Route{}))
	assert.NotContains(t, []uint16{0, ours}, fx.sourcePort(ln, Route{}), "our only port is taken")
	fx.client.ports = limits.NewPortPicker(ours+1, 0, 0)
	assert.NotContains(t, []uint16{0, ours}, fx.sourcePort(ln, Route{}), "we have no ports")
}

func TestADialDoesNotWaitForAStuckRouteLookup(t *testing.T) {
	t.Parallel()
	for name, maxMTU := range map[string]int{"any MTU": 0, "limited MTU": 1024} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{})
			ln := fx.listen(transport.ListenConfig{})
			release := sync.OnceFunc(fx.client.fake.HoldRoutes())
			defer release()
			for range 2 * routeCalls {
				require.ErrorIs(t, receive(t, start(func() error {
					_, err := fx.dial(Route{MaxMTU: maxMTU, Timeout: func() time.Duration { return 10 * time.Millisecond }})
					return err
				})), syscall.ETIMEDOUT)
			}
			idsOfADial := 1 + min(maxMTU, 1)
			testkit.Eventually(t, "only the stuck calls to have ids", func() bool {
				return fx.client.fake.Live().IDs <= routeCalls*idsOfADial
			})

			release()
			fx.client.awaitIDs(t, 0)
			fx.connect(ln, Route{MaxMTU: maxMTU})
		})
	}
}

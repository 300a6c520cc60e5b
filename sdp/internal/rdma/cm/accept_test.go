package cm

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestEachReasonReachesTheDialler(t *testing.T) {
	eachDevice(t, func(t *testing.T, fx *fixture) {
		fx.listenWith(transport.ListenConfig{}, func(hello []byte) (Conn, Reason) { return nil, Reason(hello[0]) })
		for want := ProbeAnswered; want <= NoResources+1; want++ {
			err := fx.dialWith(t.Context(), Route{}, &testConn{ours: string(rune(want))})
			var reject *RejectError
			require.ErrorAs(t, err, &reject)
			assert.Equal(t, want, reject.Reason)
			assert.False(t, reject.Foreign)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			require.EqualError(t, err, "connection refused by the RDMA listener: "+want.String())
		}
		assert.Empty(t, fx.server.faults)
	})
}

func TestNoListenerIsToldFromAForeignOneExceptOnIWARP(t *testing.T) {
	t.Parallel()
	for name, iwarp := range map[string]bool{"RoCE": false, "iWARP": true} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{IWARP: iwarp})
			reject := fx.rejection(Route{})
			require.EqualError(t, reject, "connection refused")
			assert.Equal(t, iwarp, reject.Foreign)

			fx.listenWith(transport.ListenConfig{}, func([]byte) (Conn, Reason) { return nil, 0 })
			reject = fx.rejection(Route{})
			assert.Zero(t, reject.Reason)
			assert.True(t, reject.Foreign)
		})
	}
}

func TestAFailureToOpenIsRejectedAndReported(t *testing.T) {
	t.Parallel()
	for cause, want := range map[error]Reason{
		mem.ErrNoMemory: NoMemory, syscall.EMFILE: BacklogFull, syscall.ENFILE: BacklogFull, errTest: NoResources,
	} {
		t.Run(cause.Error(), func(t *testing.T) {
			fx := newFixture(t, fake.Options{})
			config := transport.ListenConfig{Backlog: 1, Limit: transport.NewConnLimit(1, func() {})}
			result := cause
			ln := fx.listenWith(config, func([]byte) (Conn, Reason) {
				err := result
				result = nil
				return &testConn{node: fx.server, onOpen: func() error { return err }}, 0
			})
			assert.Equal(t, want, fx.rejection(Route{}).Reason)
			assert.Equal(t, cause, receive(t, fx.server.faults))
			if want == BacklogFull {
				_, err := ln.Accept()
				assert.Equal(t, cause, err, "Accept reports a lack of descriptors, once")
			}
			fx.server.awaitIDs(t, 1)
			fx.connect(ln, Route{}) // which needs the places that the first dial had
		})
	}
}

// awaitQueued waits until n connections are ready for Accept. A dial may return before its own is.
func awaitQueued(t *testing.T, listener transport.Listener, n int) {
	t.Helper()
	ln := listener.(*Listener)
	testkit.Eventually(t, "the connection to be queued", func() bool {
		ln.mu.Lock()
		defer ln.mu.Unlock()
		return len(ln.queue) == n
	})
}

func TestTheBacklogHoldsConnectionsInOrderUntilAccept(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{Backlog: 2})
	dial := func(name string, place int) {
		require.NoError(t, fx.dialWith(t.Context(), Route{}, &testConn{ours: name}))
		awaitQueued(t, ln, place)
	}
	dial("first", 1)
	dial("second", 2)
	assert.Equal(t, BacklogFull, fx.rejection(Route{}).Reason)
	assert.Equal(t, "first", fx.accept(ln).theirs)
	dial("third", 2)
	assert.Equal(t, BacklogFull, fx.rejection(Route{}).Reason)
	assert.Equal(t, "second", fx.accept(ln).theirs)
	assert.Equal(t, "third", fx.accept(ln).theirs)
}

func TestAnUnfinishedHandshakeHasAPlaceUntilItFails(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{Backlog: 1})
	peer := faketest.NewPeer(t, fx.network, fake.Options{})
	peer.Connect(service, nil) // and it never takes the reply
	testkit.Eventually(t, "the listener to answer", func() bool { return fx.server.fake.Calls().Arm > 0 })
	assert.Equal(t, BacklogFull, fx.rejection(Route{}).Reason)

	peer.Host.Kill()
	fx.server.awaitIDs(t, 1)
	fx.connect(ln, Route{})
}

func TestTheConnLimitLastsUntilTheCallerReleasesAPlace(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	limit := transport.NewConnLimit(1, func() {})
	ln := fx.listen(transport.ListenConfig{Limit: limit})
	c, s := fx.connect(ln, Route{})
	assert.Equal(t, TooManyConns, fx.rejection(Route{}).Reason)

	c.ep.Discard()
	require.Error(t, s.failure(t))
	assert.Equal(t, TooManyConns, fx.rejection(Route{}).Reason)
	limit.Release()
	fx.connect(ln, Route{})
}

func TestAListenerServesOnlyItsFamiliesAndDevices(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	wildcard6, second := netip.MustParseAddrPort("[::]:80"), netip.MustParseAddrPort("127.77.1.1:80")
	fx.server.fake.AddDevice("fake1", second.Addr())
	for name, c := range map[string]struct {
		config          transport.ListenConfig
		served, refused []netip.AddrPort
	}{
		"one address": {transport.ListenConfig{Addr: service}, []netip.AddrPort{service}, []netip.AddrPort{second, service6}},
		"IPv4":        {transport.ListenConfig{Addr: wildcard}, []netip.AddrPort{service, second}, []netip.AddrPort{service6}},
		"IPv6":        {transport.ListenConfig{Addr: wildcard6, V6Only: true}, []netip.AddrPort{service6}, []netip.AddrPort{service}},
		"both":        {transport.ListenConfig{Addr: wildcard6}, []netip.AddrPort{service, service6}, nil},
		"one device": {
			transport.ListenConfig{Addr: wildcard, Config: transport.Config{Devices: []string{"fake1"}}},
			[]netip.AddrPort{second}, []netip.AddrPort{service},
		},
	} {
		ln := fx.listen(c.config)
		for _, to := range c.refused {
			assert.Contains(t, []Reason{0, NotOffered}, fx.rejection(Route{Remote: to}).Reason, name)
		}
		for _, to := range c.served {
			fx.connect(ln, Route{Remote: to})
		}
		require.NoError(t, ln.Close())
	}
}

func TestListenFailsWhereItCouldNotServe(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.listen(transport.ListenConfig{})
	removed := netip.MustParseAddrPort("127.77.1.1:80")
	fx.server.fake.AddDevice("fake1", removed.Addr())
	fx.server.fake.RemoveDevice("fake1")
	for want, config := range map[error]transport.ListenConfig{
		syscall.EADDRINUSE: {Addr: wildcard},
		ErrLoopback:        {Addr: netip.MustParseAddrPort("127.0.0.1:81")},
		ErrWrongDevice:     {Addr: service6, Config: transport.Config{Devices: []string{"fake1"}}},
		verbs.ErrNoDevice:  {Addr: removed},
	} {
		config.Backlog = 1
		_, err := fx.server.Listen(config, fx.serve)
		require.ErrorIs(t, err, want)
		assert.Equal(t, 1, fx.server.fake.Live().IDs)
	}
}

func TestCloseEndsAcceptAndFreesThePort(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{})
	accepted := start(func() error {
		_, err := ln.Accept()
		return err
	})
	require.NoError(t, ln.Close())
	assert.Equal(t, net.ErrClosed, receive(t, accepted))
	assert.Zero(t, fx.rejection(Route{}).Reason)
	fx.connect(fx.listen(transport.ListenConfig{}), Route{})
}

func TestCloseResetsWhatAcceptHasNotReturned(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{})
	c, err := fx.dial(Route{})
	require.NoError(t, err)
	require.NoError(t, ln.Close())
	assert.Equal(t, syscall.ECONNRESET, c.failure(t))
	_, err = ln.Accept()
	assert.Equal(t, net.ErrClosed, err)
	fx.server.awaitIDs(t, 0)
}

func TestBothEndsSetTheAckTimeout(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.connect(fx.listen(transport.ListenConfig{}), Route{})
	assert.EqualValues(t, 17, fx.client.fake.LastDial().AckTimeout)
	assert.EqualValues(t, 17, fx.server.fake.LastAccept().AckTimeout)
}

func TestARequestThatOutlivesItsListenerIsRejectedWithAReason(t *testing.T) {
	eachDevice(t, func(t *testing.T, fx *fixture) {
		// This is what the dispatcher finds if the listener closes just after a request was fetched.
		ln := fx.listen(transport.ListenConfig{}).(*Listener)
		fx.server.setHandler(ln.ids[provider.Addr{IP: service.Addr()}], nil)
		reject := fx.rejection(Route{})
		assert.Equal(t, NotOffered, reject.Reason)
		assert.False(t, reject.Foreign)
	})
}

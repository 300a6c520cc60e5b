package sdp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// twoHosts is a fake fixture that may fall back. It leaves out shared memory, which
// would notice that the hosts are one.
func (f fakeSetup) twoHosts(t *testing.T) *fixture {
	fx := f.fixture(t, RDMA)
	fx.allowed = []Transport{RDMA, Rsocket, TCP}
	return fx
}

func requireNoArrival(t *testing.T, ln *Listener) {
	t.Helper()
	require.NoError(t, ln.SetDeadline(time.Now().Add(100*time.Millisecond)))
	_, err := ln.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, ln.SetDeadline(time.Time{}))
}

func TestOneAcceptServesEveryTransport(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	fx.allowed = nil
	ln := fx.listen(t)
	for want, allowed := range map[Transport][]Transport{SharedMemory: nil, RDMA: {TCP, Rsocket, RDMA}, TCP: {TCP}} {
		require.NoError(t, ln.TransportErr(want))
		fx.allowed = allowed
		c, s := fx.connect(t, ln, want)
		transfer(t, c, s, 1000)
		assert.EqualValues(t, 1, fx.client.stats().Transports[want].Dialed)
		assert.EqualValues(t, 1, fx.server.stats().Transports[want].Accepted)
	}
	assert.Empty(t, fx.client.stats().Fallbacks)
}

func TestAPlainServerThatSpeaksFirst(t *testing.T) {
	for _, device := range []fake.Options{ordinary, {IWARP: true}} {
		t.Setenv("SDP_DEVICE", "fake0")
		fx := fakeSetup{device: device}.twoHosts(t)
		ln, err := net.Listen("tcp", fx.host+":0")
		require.NoError(t, err)
		defer ln.Close()
		c, s := fx.connect(t, ln, TCP)
		transfer(t, s, c, 20)
		require.NoError(t, c.Close())
		rest, err := io.ReadAll(s)
		require.NoError(t, err)
		assert.Empty(t, rest)
		assert.Equal(t, map[string]uint64{"no-listener": 1}, fx.client.stats().Fallbacks)
	}
}

func TestASilentHostIsRememberedAndProbed(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	fx.server.fake.Stop()
	start := time.Now()
	fx.connect(t, ln, TCP)
	assert.GreaterOrEqual(t, time.Since(start), time.Second)
	silence := func() error {
		return fx.client.peers.Failure(peers.Key{Transport: settings.RDMA, Host: ln.l.config.Addr.Addr()}, ln.l.config.Addr.Port())
	}
	require.ErrorIs(t, silence(), cm.ErrSilent)

	// A dial that asked the device would now fail.
	fx.client.fake.FailOpen(syscall.EMFILE)
	fx.connect(t, ln, TCP)
	fx.client.fake.FailOpen(nil)
	stats := fx.client.stats()
	assert.Equal(t, map[string]uint64{"no-answer": 2}, stats.Fallbacks)
	assert.EqualValues(t, 1, stats.DialWaits)
	assert.WithinRange(t, start.Add(stats.DialWaitTime), start.Add(time.Second), time.Now())

	fx.server.fake.Continue()
	testkit.Eventually(t, "a probe to get through", func() bool { return silence() == nil })
	requireNoArrival(t, ln)
	fx.connect(t, ln, RDMA)
}

func TestAHostThatHasAnsweredGetsLonger(t *testing.T) {
	t.Parallel()
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	fx.connect(t, ln, RDMA)
	fx.server.fake.Stop()
	defer time.AfterFunc(1200*time.Millisecond, fx.server.fake.Continue).Stop()
	fx.connect(t, ln, RDMA)
}

func TestAShortDeadlineKeepsTimeForTCP(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	fx.connect(t, ln, RDMA) // so that the dial would wait 5 s
	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	d := fx.dialer()
	d.Timeout = 2 * time.Second
	c, err := d.Dial("tcp", ln.Addr().String())
	own(t, c, err, TCP)
}

func TestIWARPIsUsedOnlyWhenAskedFor(t *testing.T) {
	fx := fakeSetup{device: fake.Options{IWARP: true}}.twoHosts(t)
	ln := fx.listen(t)
	fx.connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"wrong-device": 1}, fx.client.stats().Fallbacks)
	assert.Zero(t, fx.client.fake.LastDial())
	require.ErrorContains(t, ln.TransportErr(RDMA), "name it in SDP_DEVICE")
	assert.Empty(t, fx.server.fake.TakenFromTCP())
	t.Setenv("SDP_DEVICE", "fake0")
	fx.connect(t, fx.listen(t), RDMA)
}

func TestRDMAAloneReportsTheRealError(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	d := fx.dialer()

	_, err := d.Dial("tcp", "127.0.0.2:1")
	require.ErrorContains(t, err, "use the address of the RDMA interface")
	_, err = fx.listenConfig().Listen(context.Background(), "tcp", "127.0.0.2:0")
	require.ErrorContains(t, err, "use the address of the RDMA interface")

	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	d.Timeout = 700 * time.Millisecond
	start := time.Now()
	_, err = d.Dial("tcp", ln.Addr().String())
	assert.GreaterOrEqual(t, time.Since(start), d.Timeout)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, "no answer over RDMA")
	assert.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // as net/http does
}

func TestCancellingAtEveryStepLeaksNothing(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	var connected, cancelled int
	for i := 0; connected < 20 || cancelled < 100; i++ {
		require.Less(t, i, 100_000)
		ctx, cancel := context.WithCancel(context.Background())
		go func() {
			for start := time.Now(); time.Since(start) < time.Duration(i%100)*4*time.Microsecond; { //nolint:revive // a sleep is too coarse
			}
			cancel()
		}()
		c, err := fx.dialer().DialContext(ctx, "tcp", ln.Addr().String())
		if <-ctx.Done(); err != nil {
			require.ErrorIs(t, err, context.Canceled)
			cancelled++
			continue
		}
		connected++
		s, err := ln.Accept()
		require.NoError(t, err)
		require.Equal(t, c.LocalAddr(), s.RemoteAddr(), "Accept saw a dial that was given up")
		require.NoError(t, errors.Join(c.Close(), s.Close()))
	}
	requireNoArrival(t, ln)
}

func TestAHostWithoutRDMAGoesOnWithoutIt(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	why := fmt.Errorf("%w: install them", verbs.ErrNoLibrary)
	fx.server.fake.FailOpen(why)
	fx.client.fake.FailOpen(why)
	ln := fx.listen(t)
	require.ErrorIs(t, ln.TransportErr(RDMA), why)
	require.ErrorIs(t, ln.TransportErr(SharedMemory), errNotAllowed)
	fx.connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"no-rdma": 1}, fx.client.stats().Fallbacks)

	fx.allowed = []Transport{RDMA}
	_, err := fx.listenConfig().Listen(context.Background(), "tcp", fx.host+":0")
	require.ErrorIs(t, err, why)
	_, err = fx.dialer().Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, why)
}

func TestNoDescriptorIsNoReasonToFallBack(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	fx.client.fake.FailOpen(fmt.Errorf("opening a channel: %w", syscall.EMFILE))
	_, err := fx.dialer().Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, syscall.EMFILE)
	assert.True(t, err.(*net.OpError).Temporary()) //nolint:errorlint // as net/http does
	fx.client.fake.FailOpen(nil)
	fx.connect(t, ln, RDMA)
}

func TestControlCanForbidAnyTransport(t *testing.T) {
	eachFixture(t, func(t *testing.T, fx *fixture) {
		ln := fx.listen(t)
		var asked []string
		var result error
		d := fx.dialer()
		d.Control = func(network, address string, _ syscall.RawConn) error {
			asked = append(asked, network+" "+address)
			return result
		}
		result = syscall.EACCES
		_, err := d.Dial("tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EACCES)
		requireNoArrival(t, ln)

		result = nil
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, fx.want)
		assert.Equal(t, []string{"tcp4 " + ln.Addr().String(), "tcp4 " + ln.Addr().String()}, asked)
	})
}

func TestDevicesKeepBothEndsToThoseNamed(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	other := serverAddr.Next().Next()
	fx.server.fake.AddDevice("fake1", other)
	dial := func(host string, ln net.Listener) (net.Conn, error) {
		return fx.dialer().Dial("tcp", fmt.Sprint(host, ":", ln.Addr().(*net.TCPAddr).Port))
	}
	fx.host = "0.0.0.0"
	both := fx.listen(t)
	lc := fx.listenConfig()
	lc.Devices = []string{"FAKE1"}
	one := fx.listenWith(t, lc)
	for _, host := range []string{serverAddr.String(), other.String()} {
		c, err := dial(host, both)
		own(t, c, err, RDMA)
	}
	c, err := dial(other.String(), one)
	own(t, c, err, RDMA)
	_, err = dial(serverAddr.String(), one)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	t.Setenv("SDP_DEVICE", "fake1")
	_, err = dial(other.String(), both)
	require.ErrorIs(t, err, cm.ErrWrongDevice)
	require.ErrorContains(t, err, "the route gives fake0")
}

func TestFallbackReasons(t *testing.T) {
	// Each case returns the address to dial, and may change the dialler.
	for name, c := range map[string]struct {
		reason string
		setUp  func(t *testing.T, fx *fixture, d *Dialer) string
	}{
		"no RDMA on the route": {"no-route", func(t *testing.T, fx *fixture, _ *Dialer) string {
			fx.client.fake.AddDevice("fake1", netip.MustParseAddr("127.200.0.1")) // or it would have no RDMA at all
			fx.client.fake.RemoveDevice("fake0")
			return fx.listen(t).Addr().String()
		}},
		"loopback": {"no-route", func(t *testing.T, fx *fixture, _ *Dialer) string {
			fx.host = "127.0.0.2"
			return fx.listen(t).Addr().String()
		}},
		"a full backlog": {"refused", func(t *testing.T, fx *fixture, _ *Dialer) string {
			lc := fx.listenConfig()
			lc.Backlog = 1
			ln := fx.listenWith(t, lc)
			for range 2 { // one more is held ready for Accept
				c, err := fx.rdmaAlone().Dial("tcp", ln.Addr().String())
				own(t, c, err, RDMA)
			}
			return ln.Addr().String()
		}},
		"the listener excludes the device": {"refused", func(t *testing.T, fx *fixture, _ *Dialer) string {
			fx.server.fake.AddDevice("fake1", serverAddr.Next().Next())
			fx.host = "0.0.0.0"
			lc := fx.listenConfig()
			lc.Devices = []string{"fake1"}
			return fmt.Sprint(serverAddr, ":", fx.listenWith(t, lc).Addr().(*net.TCPAddr).Port)
		}},
		"the local port is taken on the device": {"other", func(t *testing.T, fx *fixture, d *Dialer) string {
			ln := fx.listen(t)
			first := fx.rdmaAlone()
			first.LocalAddr = unusedAddr(t, clientAddr.String())
			c, err := first.Dial("tcp", ln.Addr().String())
			d.LocalAddr = own(t, c, err, RDMA).LocalAddr()
			return ln.Addr().String()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			d := fx.dialer()
			address := c.setUp(t, fx, d)
			conn, err := d.Dial("tcp", address)
			own(t, conn, err, TCP)
			assert.Equal(t, map[string]uint64{c.reason: 1}, fx.client.stats().Fallbacks)
		})
	}
}

func (fx *fixture) rdmaAlone() *Dialer {
	return &Dialer{Transports: []Transport{RDMA}, Timeout: testkit.Timeout, stack: fx.client.stack}
}

func TestAListenerThatWeCannotUnderstandMeansTCP(t *testing.T) {
	future := sdpwire.Hello{Header: sdpwire.Header{Kind: sdpwire.KindHelloAck, Bufs: faketest.PeerReceives, Window: 1 << 20}, Newest: 2, Oldest: 2}
	for name, answer := range map[string]func(id provider.ID) error{
		"too new":        func(id provider.ID) error { return id.Reject(cm.BadVersion.Bytes()) },
		"unknown reason": func(id provider.ID) error { return id.Reject(cm.Reason(200).Bytes()) },
		"wrong version":  func(id provider.ID) error { return id.Accept(verbs.ConnParams{PrivateData: future.Bytes()}) },
		"rubbish":        func(id provider.ID) error { return id.Accept(verbs.ConnParams{PrivateData: testkit.Pattern(1, 100)}) },
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			p := faketest.NewPeer(t, fx.network, fake.Options{})
			ln, err := net.Listen("tcp", p.Addr.String()+":0")
			require.NoError(t, err)
			defer ln.Close()
			p.Listen(uint16(portOf(ln.Addr())))
			answered := make(chan error, 1)
			go func() {
				request := p.Next()
				p.MakeQP(request.ID)
				answered <- answer(request.ID)
			}()
			fx.connect(t, ln, TCP)
			require.NoError(t, <-answered)
			assert.NotContains(t, fx.client.stats().Fallbacks, "no-answer")
		})
	}
}

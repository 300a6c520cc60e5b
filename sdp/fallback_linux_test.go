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
	"github.com/sdpnet/sdpnet/verbs"
)

// twoHosts is a fake rig that may fall back. It leaves out shared memory, which
// would notice that the hosts are one.
func (f fakeSetup) twoHosts(t *testing.T) *rig {
	r := f.rig(t, RDMA)
	r.allowed = []Transport{RDMA, Rsocket, TCP}
	return r
}

func requireNoArrival(t *testing.T, ln *Listener) {
	t.Helper()
	require.NoError(t, ln.SetDeadline(time.Now().Add(100*time.Millisecond)))
	_, err := ln.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, ln.SetDeadline(time.Time{}))
}

func TestOneAcceptServesEveryTransport(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	r.allowed = nil
	ln := r.listen(t)
	for want, allowed := range map[Transport][]Transport{SharedMemory: nil, RDMA: {TCP, Rsocket, RDMA}, TCP: {TCP}} {
		require.NoError(t, ln.TransportErr(want))
		r.allowed = allowed
		c, s := r.connect(t, ln, want)
		transfer(t, c, s, 1000)
		assert.EqualValues(t, 1, r.client.stats().Transports[want].Dialed)
		assert.EqualValues(t, 1, r.server.stats().Transports[want].Accepted)
	}
	assert.Empty(t, r.client.stats().Fallbacks)
}

func TestAPlainServerThatSpeaksFirst(t *testing.T) {
	for _, card := range []fake.Options{ordinary, {IWARP: true}} {
		t.Setenv("SDP_DEVICE", "fake0")
		r := fakeSetup{card: card}.twoHosts(t)
		ln, err := net.Listen("tcp", r.host+":0")
		require.NoError(t, err)
		defer ln.Close()
		c, s := r.connect(t, ln, TCP)
		transfer(t, s, c, 20)
		require.NoError(t, c.Close())
		rest, err := io.ReadAll(s)
		require.NoError(t, err)
		assert.Empty(t, rest)
		assert.Equal(t, map[string]uint64{"no-listener": 1}, r.client.stats().Fallbacks)
	}
}

func TestASilentHostIsRememberedAndProbed(t *testing.T) {
	r := fakeSetup{card: ordinary}.twoHosts(t)
	ln := r.listen(t)
	r.server.card.Stop()
	start := time.Now()
	r.connect(t, ln, TCP)
	assert.GreaterOrEqual(t, time.Since(start), 500*time.Millisecond)
	silence := func() error {
		return r.client.peers.Failure(peers.Key{Transport: settings.RDMA, Host: ln.l.bound.Addr()}, ln.l.bound.Port())
	}
	require.ErrorIs(t, silence(), cm.ErrSilent)

	// A dial that asked the card would now fail.
	r.client.card.FailOpen(syscall.EMFILE)
	r.connect(t, ln, TCP)
	r.client.card.FailOpen(nil)
	assert.Equal(t, map[string]uint64{"no-answer": 2}, r.client.stats().Fallbacks)

	r.server.card.Continue()
	testkit.Eventually(t, "a probe to get through", func() bool { return silence() == nil })
	requireNoArrival(t, ln)
	r.connect(t, ln, RDMA)
}

func TestAHostThatHasAnsweredGetsLonger(t *testing.T) {
	r := fakeSetup{card: ordinary}.twoHosts(t)
	ln := r.listen(t)
	r.connect(t, ln, RDMA)
	r.server.card.Stop()
	defer time.AfterFunc(700*time.Millisecond, r.server.card.Continue).Stop()
	r.connect(t, ln, RDMA)
}

func TestAShortDeadlineKeepsTimeForTCP(t *testing.T) {
	r := fakeSetup{card: ordinary}.twoHosts(t)
	ln := r.listen(t)
	r.connect(t, ln, RDMA) // so that the dial would wait 5 s
	r.server.card.LinkDown()
	defer r.server.card.LinkUp()
	d := r.dialer()
	d.Timeout = 2 * time.Second
	c, err := d.Dial("tcp", ln.Addr().String())
	own(t, c, err, TCP)
}

func TestIWARPIsUsedOnlyWhenAskedFor(t *testing.T) {
	r := fakeSetup{card: fake.Options{IWARP: true}}.twoHosts(t)
	ln := r.listen(t)
	r.connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"wrong-device": 1}, r.client.stats().Fallbacks)
	assert.Zero(t, r.client.card.LastDial())
	t.Setenv("SDP_DEVICE", "fake0")
	r.connect(t, ln, RDMA)
}

func TestRDMAAloneReportsTheRealError(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	ln := r.listen(t)
	d := r.dialer()

	_, err := d.Dial("tcp", "127.0.0.1:1")
	require.ErrorContains(t, err, "use the address of the RDMA interface")
	_, err = r.listenConfig().Listen(context.Background(), "tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, "use the address of the RDMA interface")

	r.server.card.LinkDown()
	defer r.server.card.LinkUp()
	d.Timeout = 700 * time.Millisecond
	start := time.Now()
	_, err = d.Dial("tcp", ln.Addr().String())
	assert.GreaterOrEqual(t, time.Since(start), d.Timeout)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, "no answer over RDMA")
	assert.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // as net/http does
}

func TestCancellingAtEveryStepLeaksNothing(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	ln := r.listen(t)
	var connected, cancelled int
	for i := 0; connected < 20 || cancelled < 100; i++ {
		require.Less(t, i, 100_000)
		ctx, cancel := context.WithCancel(context.Background())
		go func() {
			for start := time.Now(); time.Since(start) < time.Duration(i%100)*4*time.Microsecond; { //nolint:revive // a sleep is too coarse
			}
			cancel()
		}()
		c, err := r.dialer().DialContext(ctx, "tcp", ln.Addr().String())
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
	r := fakeSetup{card: ordinary}.twoHosts(t)
	why := fmt.Errorf("%w: install them", verbs.ErrNoLibrary)
	r.server.card.FailOpen(why)
	r.client.card.FailOpen(why)
	ln := r.listen(t)
	require.ErrorIs(t, ln.TransportErr(RDMA), why)
	require.ErrorIs(t, ln.TransportErr(SharedMemory), errNotAllowed)
	r.connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"no-rdma": 1}, r.client.stats().Fallbacks)

	r.allowed = []Transport{RDMA}
	_, err := r.listenConfig().Listen(context.Background(), "tcp", r.host+":0")
	require.ErrorIs(t, err, why)
	_, err = r.dialer().Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, why)
}

func TestNoDescriptorIsNoReasonToFallBack(t *testing.T) {
	r := fakeSetup{card: ordinary}.twoHosts(t)
	ln := r.listen(t)
	r.client.card.FailOpen(fmt.Errorf("opening a channel: %w", syscall.EMFILE))
	_, err := r.dialer().Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, syscall.EMFILE)
	assert.True(t, err.(*net.OpError).Temporary()) //nolint:errorlint // as net/http does
	r.client.card.FailOpen(nil)
	r.connect(t, ln, RDMA)
}

func TestControlCanForbidAnyTransport(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		ln := r.listen(t)
		var asked []string
		var verdict error
		d := r.dialer()
		d.Control = func(network, address string, _ syscall.RawConn) error {
			asked = append(asked, network+" "+address)
			return verdict
		}
		verdict = syscall.EACCES
		_, err := d.Dial("tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EACCES)
		requireNoArrival(t, ln)

		verdict = nil
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, r.want)
		assert.Equal(t, []string{"tcp4 " + ln.Addr().String(), "tcp4 " + ln.Addr().String()}, asked)
	})
}

func TestDevicesKeepBothEndsToThoseNamed(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	other := serverAddr.Next().Next()
	r.server.card.AddDevice("fake1", other)
	dial := func(host string, ln net.Listener) (net.Conn, error) {
		return r.dialer().Dial("tcp", fmt.Sprint(host, ":", ln.Addr().(*net.TCPAddr).Port))
	}
	r.host = "0.0.0.0"
	both := r.listen(t)
	lc := r.listenConfig()
	lc.Devices = []string{"FAKE1"}
	one := r.listenWith(t, lc)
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
		setUp  func(t *testing.T, r *rig, d *Dialer) string
	}{
		"no RDMA on the route": {"no-route", func(t *testing.T, r *rig, _ *Dialer) string {
			r.client.card.AddDevice("fake1", netip.MustParseAddr("127.77.1.1")) // or it would have no RDMA at all
			r.client.card.RemoveDevice("fake0")
			return r.listen(t).Addr().String()
		}},
		"loopback": {"no-route", func(t *testing.T, r *rig, _ *Dialer) string {
			r.host = "127.0.0.1"
			return r.listen(t).Addr().String()
		}},
		"a full backlog": {"refused", func(t *testing.T, r *rig, _ *Dialer) string {
			lc := r.listenConfig()
			lc.Backlog = 1
			ln := r.listenWith(t, lc)
			for range 2 { // one more is on offer to Accept
				c, err := r.rdmaAlone().Dial("tcp", ln.Addr().String())
				own(t, c, err, RDMA)
			}
			return ln.Addr().String()
		}},
		"the listener excludes the device": {"refused", func(t *testing.T, r *rig, _ *Dialer) string {
			r.server.card.AddDevice("fake1", serverAddr.Next().Next())
			r.host = "0.0.0.0"
			lc := r.listenConfig()
			lc.Devices = []string{"fake1"}
			return fmt.Sprint(serverAddr, ":", r.listenWith(t, lc).Addr().(*net.TCPAddr).Port)
		}},
		"the local port is taken on the card": {"other", func(t *testing.T, r *rig, d *Dialer) string {
			ln := r.listen(t)
			first := r.rdmaAlone()
			first.LocalAddr = unusedAddr(t, clientAddr.String())
			c, err := first.Dial("tcp", ln.Addr().String())
			d.LocalAddr = own(t, c, err, RDMA).LocalAddr()
			return ln.Addr().String()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := fakeSetup{card: ordinary}.twoHosts(t)
			d := r.dialer()
			address := c.setUp(t, r, d)
			conn, err := d.Dial("tcp", address)
			own(t, conn, err, TCP)
			assert.Equal(t, map[string]uint64{c.reason: 1}, r.client.stats().Fallbacks)
		})
	}
}

func (r *rig) rdmaAlone() *Dialer {
	return &Dialer{Transports: []Transport{RDMA}, Timeout: testkit.Timeout, stack: r.client.stack}
}

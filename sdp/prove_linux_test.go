package sdp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func (fx *fixture) plainListener(t *testing.T) *net.TCPListener {
	ln := must[net.Listener](t)(net.Listen("tcp", fx.host+":0"))
	t.Cleanup(func() { _ = ln.Close() })
	return ln.(*net.TCPListener)
}

// squat listens on RDMA alone at an address, as another program could. With no prove, it
// is a listener of the first release.
func (fx *fixture) squat(t *testing.T, at net.Addr, allowed settings.Transport, prove transport.VerifyFunc) (accepted *atomic.Int32) {
	ln := must[transport.Listener](t)(fx.server.drivers[1].Listen(transport.ListenConfig{
		Config: transport.Config{Allowed: allowed.Only()}, Addr: addrPort(at.(*net.TCPAddr)), Prove: prove,
	}))
	accepted, done := new(atomic.Int32), make(chan struct{})
	go func() {
		defer close(done)
		for s, err := ln.Accept(); err == nil; s, err = ln.Accept() {
			accepted.Add(1)
			defer s.Abort()
		}
	}()
	t.Cleanup(func() {
		_ = ln.Close()
		<-done
	})
	return accepted
}

// honestProver does the proof for a TCP port of its own, which no dial reaches.
func (fx *fixture) honestProver(t *testing.T) transport.VerifyFunc {
	l := companion.NewListener(fx.plainListener(t), &companion.Config{ProofFailed: scope{stack: fx.server.stack}.proofFailed})
	t.Cleanup(func() { _ = l.Close() })
	return l.Verify
}

// liar answers each of the dialler's messages with the next of its own kinds, and then waits.
func liar(kinds ...byte) transport.VerifyFunc {
	return func(ctx context.Context, c transport.Channel, _ transport.Path) (transport.Stream, error) {
		for i, kind := range kinds {
			if i == 1 { // The port came with the handshake, and the proof itself goes to another program.
				_ = c.Receive(ctx, make([]byte, 20))
			}
			_ = c.Send(append([]byte{kind}, make([]byte, 19)...))
		}
		return nil, errors.Join(io.EOF, c.Receive(ctx, make([]byte, 100)))
	}
}

// requireOnlyClient checks that the next connection to a plain server is the client's, with
// its bytes and no others, and that no other follows.
func requireOnlyClient(t *testing.T, ln *net.TCPListener, c net.Conn) {
	t.Helper()
	s, err := ln.Accept()
	own(t, s, err, TCP)
	must[int](t)(c.Write([]byte("hello")))
	require.NoError(t, c.Close())
	assert.Equal(t, "hello", string(must[[]byte](t)(io.ReadAll(s))))
	require.NoError(t, ln.SetDeadline(time.Now().Add(20*time.Millisecond)))
	_, err = ln.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, ln.SetDeadline(time.Time{}))
}

func TestASquatterGetsNoClientOfAPlainServer(t *testing.T) {
	const expecting, busy, held, secret = 2, 3, 5, 7
	for name, c := range map[string]struct {
		protocol settings.Transport
		prove    func(t *testing.T, fx *fixture) transport.VerifyFunc
		failure  string
	}{
		"of this release":      {settings.RDMA, func(t *testing.T, fx *fixture) transport.VerifyFunc { return fx.honestProver(t) }, "not-held"},
		"of the first release": {settings.RDMA, nil, "unsupported"},
		"on rsockets":          {settings.Rsocket, nil, "unsupported"},
		"that is busy":         {settings.RDMA, func(*testing.T, *fixture) transport.VerifyFunc { return liar(busy) }, "busy"},
		"that falls silent":    {settings.RDMA, func(*testing.T, *fixture) transport.VerifyFunc { return liar(expecting) }, "no-answer"},
		"that talks nonsense":  {settings.RDMA, func(*testing.T, *fixture) transport.VerifyFunc { return liar(expecting, 99) }, "bad-message"},
		"that skips a step":    {settings.RDMA, func(*testing.T, *fixture) transport.VerifyFunc { return liar(expecting, secret) }, "bad-message"},
		"that has no secret":   {settings.RDMA, func(*testing.T, *fixture) transport.VerifyFunc { return liar(expecting, held, secret) }, "bad-message"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			ln := fx.plainListener(t)
			var prove transport.VerifyFunc
			if c.prove != nil {
				prove = c.prove(t, fx)
			}
			stolen := fx.squat(t, ln.Addr(), c.protocol, prove)
			for dial := range 2 {
				conn, err := fx.dialer().Dial("tcp", ln.Addr().String())
				own(t, conn, err, TCP)
				if name == "that has no secret" && dial == 0 {
					// This is all that a liar can do to the server: one connection, with bytes that it did not choose.
					s, err := ln.Accept()
					got, err := io.ReadAll(own(t, s, err, TCP))
					require.ErrorIs(t, err, syscall.ECONNRESET)
					assert.Len(t, got, 40)
				}
				requireOnlyClient(t, ln, conn)
			}
			assert.Zero(t, stolen.Load())
			assert.Equal(t, map[string]uint64{c.failure: 1}, fx.client.stats().FailedProofs, "the second dial backs off")
			assert.Equal(t, map[string]uint64{"unproven": 2}, fx.client.stats().Fallbacks)
		})
	}
}

func TestWhereTCPIsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		protocol settings.Transport
		proves   bool
		verify   Verify
		want     Transport // 0 for TCP's error
	}{
		"our listener is not reached":             {settings.RDMA, true, VerifyAuto, 0},
		"nor is one of the first release":         {settings.RDMA, false, VerifyAuto, 0},
		"an rsockets listener is":                 {settings.Rsocket, false, VerifyAuto, Rsocket},
		"but not under require":                   {settings.Rsocket, false, VerifyRequire, 0},
		"under off ours is":                       {settings.RDMA, true, VerifyOff, RDMA},
		"and so is one of the first release":      {settings.RDMA, false, VerifyOff, RDMA},
		"and so is an rsockets listener, at once": {settings.Rsocket, false, VerifyOff, Rsocket},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			var prove transport.VerifyFunc
			if c.proves {
				prove = fx.honestProver(t)
			}
			at := must[*net.TCPAddr](t)(net.ResolveTCPAddr("tcp", reservedAddr(t, serverAddr)))
			accepted := fx.squat(t, at, c.protocol, prove)
			d := fx.dialer()
			d.Verify = c.verify
			conn, err := d.Dial("tcp", at.String())
			if c.want != 0 {
				own(t, conn, err, c.want)
				testkit.Eventually(t, "one connection", func() bool { return accepted.Load() == 1 })
				return
			}
			_, want := net.Dial("tcp", at.String())
			require.EqualError(t, err, want.Error())
			assert.Zero(t, accepted.Load())
		})
	}
}

func TestAFirstReleaseListenerWithoutTCPIsReached(t *testing.T) {
	for _, want := range []Transport{RDMA, Rsocket} {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		ln := fx.plainListener(t)
		go func() {
			if c, err := ln.AcceptTCP(); err == nil {
				companion.Reset(c)
			}
		}()
		accepted := fx.squat(t, ln.Addr(), settings.Transport(want), nil)
		c, err := fx.dialer().Dial("tcp", ln.Addr().String())
		own(t, c, err, want)
		testkit.Eventually(t, "one connection", func() bool { return accepted.Load() == 1 })
	}
}

func TestVerifyAndTransportsAtEachEnd(t *testing.T) {
	all, rdma, rsocket := []Transport{RDMA, Rsocket, TCP}, []Transport{RDMA}, []Transport{Rsocket}
	for _, c := range []struct {
		dialler, listener []Transport
		dials, listens    Verify
		want              Transport // 0 for an error
		proved            bool
	}{
		{all, all, VerifyAuto, VerifyAuto, RDMA, true},
		{all, all, VerifyOff, VerifyOff, RDMA, true},
		{all, all, VerifyRequire, VerifyRequire, RDMA, true},
		{all, rdma, VerifyAuto, VerifyAuto, RDMA, true},
		{rdma, all, VerifyAuto, VerifyAuto, RDMA, false},
		{rdma, rdma, VerifyRequire, VerifyAuto, RDMA, true},
		{rdma, rdma, VerifyOff, VerifyRequire, RDMA, true},
		{all, rsocket, VerifyAuto, VerifyAuto, Rsocket, true},
		{[]Transport{Rsocket, TCP}, all, VerifyAuto, VerifyAuto, Rsocket, true},
		{[]Transport{RDMA, TCP}, []Transport{Rsocket, TCP}, VerifyAuto, VerifyAuto, TCP, false},
		{[]Transport{Rsocket, TCP}, all, VerifyAuto, VerifyRequire, TCP, false},
		{rsocket, all, VerifyAuto, VerifyRequire, 0, false},
		{rsocket, all, VerifyRequire, VerifyAuto, 0, false},
	} {
		t.Run(fmt.Sprintf("%v %d to %v %d", c.dialler, c.dials, c.listener, c.listens), func(t *testing.T) {
			t.Parallel()
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			proofs := countProofs(fx.server.drivers[1])
			fx.server.drivers[1] = proofs
			lc, d := fx.allowing(c.listener...).listenConfig(), fx.allowing(c.dialler...).dialer()
			lc.Verify, d.Verify = c.listens, c.dials
			ln := fx.listenWith(t, lc)
			if c.want == 0 {
				_, err := d.Dial("tcp", ln.Addr().String())
				require.Error(t, err)
			} else {
				connectBy(t, d, ln, c.want)
			}
			requireNoArrival(t, ln)
			assert.Equal(t, c.proved, proofs.proofs.Load() > 0)
		})
	}
}

func TestBadVerifyAndStall(t *testing.T) {
	_, err := (&Dialer{Verify: 9}).Dial("tcp", "127.0.0.1:1")
	require.ErrorContains(t, err, "unknown value 9 in Verify")
	for _, stall := range []time.Duration{-1, time.Millisecond, time.Hour} {
		_, err = (&ListenConfig{Stall: stall}).Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.ErrorContains(t, err, "must be from 100ms to 1m0s")
	}
}

func setOption(level, option int) func(string, string, syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) }), err)
	}
}

// A TCP connection from another address than RDMA's is what source NAT looks like.
func TestATranslatedAddressEndsOnTCP(t *testing.T) {
	t.Setenv("SDP_LOG", "info")
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	var out lockedBuffer
	fx.client.log.out, fx.server.log.out = &out, io.Discard
	lc, d, calls := fx.listenConfig(), fx.dialer(), 0
	lc.MaxConns = 1 // The attempt over RDMA must not take the only place.
	d.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		calls++
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.Bind(int(fd), &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 9}}) }), err)
	}
	connectBy(t, d, fx.listenWith(t, lc), TCP)
	assert.Equal(t, 1, calls)
	assert.Regexp(t, `msg="sdp: proof failed" .* reason=not-held error=".*address was translated`, out.String())
	testkit.Eventually(t, "the listener to count it too", func() bool { return fx.server.stats().FailedProofs["not-held"] == 1 })
}

func TestTheCompanionIsTheProgramsOwnTCPDial(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	d, seen := fx.dialer(), map[uint64]bool{}
	var companionFD int
	d.KeepAlive = 7 * time.Second
	d.Control = func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			var socket unix.Stat_t
			assert.NoError(t, unix.Fstat(int(fd), &socket))
			assert.False(t, seen[socket.Ino], "Control saw one socket twice") // It sees another if the port is taken.
			seen[socket.Ino], companionFD = true, int(fd)
		})
	}
	c := connectBy(t, d, ln, RDMA).(*Conn)
	assert.Equal(t, portOf(c.LocalAddr()), must[unix.Sockaddr](t)(unix.Getsockname(companionFD)).(*unix.SockaddrInet4).Port)
	idle := func() int { return must[int](t)(unix.GetsockoptInt(companionFD, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)) }
	assert.Equal(t, 7, idle())
	require.NoError(t, c.SetKeepAlivePeriod(time.Minute))
	assert.Equal(t, 60, idle())

	d.Control = nil
	for _, local := range []*net.TCPAddr{{IP: clientAddr.AsSlice()}, unusedAddr(t, clientAddr.String())} {
		d.LocalAddr = local
		port := local.Port
		if got := portOf(connectBy(t, d, ln, RDMA).LocalAddr()); port != 0 {
			assert.Equal(t, port, got)
		}
		assert.Equal(t, port, local.Port, "the caller's address was changed")
	}
}

func TestATakenSourcePortIsReplaced(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	for _, local := range []net.Addr{nil, &net.TCPAddr{IP: clientAddr.AsSlice()}} {
		d := fx.dialer()
		d.LocalAddr = local
		// A port that some other connection comes from can't be listened on, and yet a dial may share it.
		var next int
		testkit.EventuallyNoError(t, func() error {
			next = portOf(connectBy(t, d, ln, RDMA).LocalAddr()) + 1 // Ports are taken in turn.
			taken, err := net.Listen("tcp", fmt.Sprint(":", next))
			if err == nil {
				t.Cleanup(func() { taken.Close() })
			}
			return err
		})
		assert.NotEqual(t, next, portOf(connectBy(t, d, ln, RDMA).LocalAddr()))
	}
}

func TestAListenerThatCantHoldACompanionSaysSo(t *testing.T) {
	t.Run("TCP_DEFER_ACCEPT", func(t *testing.T) {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		lc := fx.listenConfig()
		lc.Control = setOption(unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT)
		c, err := fx.dialer().Dial("tcp", fx.listenWith(t, lc).Addr().String())
		own(t, c, err, TCP)
		assert.Equal(t, map[string]uint64{"busy": 1}, fx.client.stats().FailedProofs)
	})
	t.Run("too many plain clients wait", func(t *testing.T) {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		ln := fx.listen(t)
		var clients []net.Conn
		dial := func(dial func(string, string) (net.Conn, error), want Transport, n int) {
			for range n {
				c, err := dial("tcp", ln.Addr().String())
				if own(t, c, err, want); want == TCP {
					clients = append(clients, c)
				}
			}
		}
		dial(net.Dial, TCP, 10)
		dial(fx.dialer().Dial, RDMA, 1)
		dial(net.Dial, TCP, 70)
		dial(fx.dialer().Dial, TCP, 2)
		assert.Positive(t, fx.client.stats().FailedProofs["busy"])
		for len(clients) > 0 {
			s := must[net.Conn](t)(ln.Accept())
			defer s.Close()
			if TransportOf(s) == TCP {
				require.Equal(t, clients[0].LocalAddr().String(), s.RemoteAddr().String(), "the order has changed")
				clients = clients[1:]
			}
		}
	})
}

// socketsAt counts the host's TCP sockets that have the port at either end.
func socketsAt(t *testing.T, port int) int {
	return strings.Count(string(must[[]byte](t)(os.ReadFile("/proc/net/tcp"))), fmt.Sprintf("01004D7F:%04X ", port))
}

// TestShortConnectionsUseUpNoMorePorts counts the sockets that are left, since each of them keeps
// a port from being used again.
func TestShortConnectionsUseUpNoMorePorts(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	conns := 1000
	if testkit.Long() {
		conns = 50_000
	}
	churn := func(ln net.Listener, dial func(string, string) (net.Conn, error), want Transport) (most int) {
		for i := range conns {
			c := must[net.Conn](t)(dial("tcp", ln.Addr().String()))
			s := must[net.Conn](t)(ln.Accept())
			require.Equal(t, [2]Transport{want, want}, [2]Transport{TransportOf(c), TransportOf(s)}, "connection %d", i)
			if i%2 == 0 {
				c, s = s, c
			}
			must[int](t)(c.Write([]byte("bye")))
			require.NoError(t, c.Close())
			require.Equal(t, "bye", string(must[[]byte](t)(io.ReadAll(s))))
			require.NoError(t, s.Close())
			if (i+1)%(conns/4) == 0 {
				most = max(most, socketsAt(t, portOf(ln.Addr())))
			}
		}
		return most
	}
	ours, plain := churn(fx.listen(t), fx.dialer().Dial, RDMA), churn(fx.plainListener(t), net.Dial, TCP)
	t.Logf("%d connections left at most %d sockets, and package net's %d", conns, ours, plain)
	assert.Less(t, ours, plain/10)
	assert.Empty(t, fx.client.stats().Moves)
}

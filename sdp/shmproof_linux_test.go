package sdp

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A proofCounter is a driver with a count of the proofs that its listeners have begun.
type proofCounter struct {
	transport.Driver
	transport.Claimer
	proofs atomic.Int32
}

func countProofs(d transport.Driver) *proofCounter {
	return &proofCounter{Driver: d, Claimer: d.(transport.Claimer)}
}

func (d *proofCounter) Listen(config transport.ListenConfig) (transport.Listener, error) {
	prove := config.Prove
	config.Prove = func(ctx context.Context, channel transport.Channel, path transport.Path) (transport.Stream, error) {
		d.proofs.Add(1)
		return prove(ctx, channel, path)
	}
	return d.Driver.Listen(config)
}

// shmAndTCP returns a fixture that has counters and back-offs of its own.
func shmAndTCP() (*fixture, *proofCounter) {
	n := node{stack: &stack{}}
	driver := countProofs(shm.Driver{Peers: &n.peers})
	n.drivers = []transport.Driver{driver}
	return &fixture{server: n, client: n, host: "127.0.0.1", want: SharedMemory, allowed: []Transport{SharedMemory, TCP}}, driver
}

// connectBy is fixture.connect with any dialler, and sends bytes both ways.
func connectBy(t *testing.T, d *Dialer, ln net.Listener, want Transport) net.Conn {
	t.Helper()
	c, err := d.Dial("tcp", ln.Addr().String())
	client := own(t, c, err, want)
	c, err = ln.Accept()
	server := own(t, c, err, want)
	require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String(), "Accept gave some other connection")
	transfer(t, client, server, 100)
	transfer(t, server, client, 100)
	return client
}

func TestShmNameOfAPlainServerTakesNoClient(t *testing.T) {
	fx, driver := shmAndTCP()
	plain := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	defer plain.Close()
	elsewhere := companion.NewListener(must[*net.TCPListener](t)(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})),
		&companion.Config{ProofFailed: func(netip.AddrPort, *companion.ProofError) {}})
	defer elsewhere.Close()
	impostor := must[transport.Listener](t)(driver.Listen(transport.ListenConfig{Addr: plain.Addr().(*net.TCPAddr).AddrPort(), Prove: elsewhere.Verify}))
	taken := make(chan error, 1)
	go func() {
		_, err := impostor.Accept()
		taken <- err
	}()

	// The server sees each dial once, and only the program's bytes.
	for range 3 {
		connectBy(t, fx.dialer(), plain, TCP)
	}
	require.Equal(t, map[string]uint64{"unproven": 3}, fx.client.stats().Fallbacks)
	require.NoError(t, plain.Close())
	_, err := fx.dialer().Dial("tcp", plain.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	fresh, _ := shmAndTCP()
	_, err = fresh.dialer().Dial("tcp", plain.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED, "with no back-off")

	require.NoError(t, impostor.Close())
	require.ErrorIs(t, <-taken, net.ErrClosed)
}

func TestShmProofByVerify(t *testing.T) {
	both, alone := []Transport{SharedMemory, TCP}, []Transport{SharedMemory}
	for name, tc := range map[string]struct {
		listener, dialler Verify
		listens, dials    []Transport
		proofs            int32 // for two dials
	}{
		"the dialler is off":                    {VerifyAuto, VerifyOff, both, both, 0},
		"the dialler has no tcp":                {VerifyAuto, VerifyAuto, both, alone, 0},
		"the dialler requires":                  {VerifyAuto, VerifyRequire, both, both, 2},
		"it requires, and has no tcp":           {VerifyAuto, VerifyRequire, both, alone, 2},
		"it requires of a listener that is off": {VerifyOff, VerifyRequire, both, both, 2},
		"the listener requires":                 {VerifyRequire, VerifyAuto, both, both, 2},
		"it requires of a dialler that is off":  {VerifyRequire, VerifyOff, both, both, 2},
		"it requires, and neither has tcp":      {VerifyRequire, VerifyAuto, alone, alone, 2},
	} {
		t.Run(name, func(t *testing.T) {
			fx, driver := shmAndTCP()
			ln := fx.listenWith(t, &ListenConfig{Transports: tc.listens, Verify: tc.listener, stack: fx.server.stack})
			for range 2 {
				connectBy(t, &Dialer{Transports: tc.dials, Verify: tc.dialler, stack: fx.client.stack}, ln, SharedMemory)
			}
			require.Equal(t, tc.proofs, driver.proofs.Load())
			require.Empty(t, fx.client.stats().FailedProofs)
		})
	}
}

func TestShmProofIsKeptForASecond(t *testing.T) {
	t.Parallel()
	fx, driver := shmAndTCP()
	ln := fx.listen(t)
	start, dials := time.Now(), 0
	testkit.Eventually(t, "a second proof", func() bool {
		dials++
		client, server := fx.connect(t, ln, SharedMemory)
		closeAll(t, client, server)
		return driver.proofs.Load() == 2
	})
	require.GreaterOrEqual(t, time.Since(start), time.Second, "after %d dials", dials)

	hooked, calls := fx.dialer(), 0
	hooked.Control = func(string, string, syscall.RawConn) error { calls++; return nil }
	connectBy(t, hooked, ln, SharedMemory)
	require.EqualValues(t, 3, driver.proofs.Load(), "with a hook")
	require.Equal(t, 1, calls)

	require.NoError(t, ln.Close())
	again := must[net.Listener](t)(fx.listenConfig().Listen(t.Context(), "tcp", ln.Addr().String()))
	defer again.Close()
	fx.connect(t, again, SharedMemory)
	require.EqualValues(t, 4, driver.proofs.Load(), "after a restart")
	requireNoArrival(t, again.(*Listener))
}

func TestShmProofFromAChosenPort(t *testing.T) {
	for _, verify := range []Verify{VerifyAuto, VerifyRequire} {
		fx, driver := shmAndTCP()
		ln := fx.listenWith(t, &ListenConfig{Transports: fx.allowed, Verify: verify, stack: fx.server.stack})
		d := fx.dialer()
		// The listener on 127.0.0.1 keeps others off the number.
		d.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2), Port: portOf(ln.Addr())}
		require.Equal(t, d.LocalAddr.String(), connectBy(t, d, ln, SharedMemory).LocalAddr().String())
		require.EqualValues(t, 1, driver.proofs.Load())
	}
}

func TestShmListenerOnASharedPortGetsOnlyItsShare(t *testing.T) {
	fx, _ := shmAndTCP()
	lc := fx.listenConfig()
	lc.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return err
	}
	first := fx.listenWith(t, lc)
	second := must[net.Listener](t)(lc.Listen(t.Context(), "tcp", first.Addr().String()))
	defer second.Close()
	type arrival struct {
		net.Conn
		at net.Listener
	}
	arrivals := make(chan arrival, 1)
	for _, ln := range []net.Listener{first, second} {
		go func() {
			for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
				arrivals <- arrival{c, ln}
			}
		}()
	}

	// The kernel picks a listener at random. A kept proof would give the first a long run of
	// clients, and a back-off would put its clients on TCP.
	turns := 0
	for last, dials := net.Listener(nil), 0; turns < 10; dials++ {
		require.Less(t, dials, 100, "one listener gets nearly all the clients")
		c, err := fx.dialer().Dial("tcp", first.Addr().String())
		require.NoError(t, err)
		got, want := <-arrivals, TCP
		if got.at == first {
			want = SharedMemory
		}
		transfer(t, own(t, c, nil, want), own(t, got.Conn, nil, want), 100)
		if got.at != last {
			last, turns = got.at, turns+1
		}
	}
}

// With an IPv6 source, package net dials 0.0.0.0 on an IPv6 socket, where it means ::1.
func TestShmDialToTheWildcardFromAnIPv6Address(t *testing.T) {
	fx, _ := shmAndTCP()
	ln, err := fx.listenConfig().Listen(t.Context(), "tcp", "[::1]:0")
	if err != nil {
		t.Skip("the host has no IPv6:", err)
	}
	defer ln.Close()
	d := fx.dialer()
	d.LocalAddr = &net.TCPAddr{IP: net.IPv6unspecified}
	c, err := d.Dial("tcp", fmt.Sprint(":", portOf(ln.Addr())))
	require.Equal(t, ln.Addr().String(), own(t, c, err, SharedMemory).RemoteAddr().String())
}

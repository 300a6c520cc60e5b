package rdma_test

import (
	"cmp"
	"context"
	"io"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestMain(m *testing.M) {
	faketest.RaiseParallelism()
	goleak.VerifyTestMain(m)
}

const (
	RDMA    = settings.RDMA
	Rsocket = settings.Rsocket

	// baseSlab is the memory of up to eight idle connections.
	baseSlab = 64 << 10
)

var (
	serverAddr = netip.MustParseAddr("127.77.0.1")
	clientAddr = netip.MustParseAddr("127.77.0.2")
	ordinary   = fake.Options{Inline: 236}
)

func must[T any](t testing.TB) func(T, error) T {
	return func(v T, err error) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

// A node is a driver on a fake host of its own.
type node struct {
	*rdma.Driver
	fake   *fake.Host
	addr   netip.Addr
	faults chan error // the first few faults of its connections
}

func (n node) onFault(remote netip.AddrPort, err error) {
	if remote.IsValid() {
		select {
		case n.faults <- err:
		default:
		}
	}
}

// pinned returns what the device has registered.
func (n node) pinned() int64 { return n.fake.Live().Pinned }

func (n node) usage() (u transport.Usage) {
	n.AddUsage(&u)
	return u
}

// fakeSetup says how nodes are made.
type fakeSetup struct {
	device    fake.Options
	budget    int64 // 0 means plenty
	configure func(*cm.Config)
}

func tickEvery(d time.Duration) func(*cm.Config) {
	return func(c *cm.Config) { c.MemoryTick = d }
}

func (f fakeSetup) node(t *testing.T, network *fake.Network, addr netip.Addr) (n node) {
	t.Cleanup(func() {
		testkit.Eventually(t, "the budget to be unused", func() bool { return n.usage().PinnedBytes == 0 })
	})
	n = node{fake: faketest.AddHost(t, network, f.device, addr), addr: addr, faults: make(chan error, 4)}
	config := cm.Config{Fault: n.onFault, MaxPinned: cmp.Or(f.budget, 1<<30), Account: &faketest.Account{}}
	if f.configure != nil {
		f.configure(&config)
	}
	n.Driver = rdma.NewDriver(rdma.Config{Host: n.fake, Peers: &peers.Table{}, Manager: config})
	t.Cleanup(func() { n.fake.FailOpen(verbs.ErrNoDevice) }) // so that probes of a silent host leave the device alone
	return n
}

// A fixture is a server and a client, and the transport that they must get.
type fixture struct {
	server, client node
	network        *fake.Network
	want           settings.Transport
	allowed        settings.TransportSet
}

// fixture returns two nodes that use only transport want. It makes the test a parallel one.
func (f fakeSetup) fixture(t *testing.T, want settings.Transport) *fixture {
	t.Parallel()
	network := fake.NewNetwork()
	return &fixture{
		server: f.node(t, network, serverAddr), client: f.node(t, network, clientAddr),
		network: network, want: want, allowed: want.Only(),
	}
}

// allowing returns the same two nodes with other transports allowed.
func (fx fixture) allowing(transports ...settings.Transport) *fixture {
	fx.allowed = 0
	for _, t := range transports {
		fx.allowed |= t.Only()
	}
	return &fx
}

type listener struct {
	transport.Listener
	addr netip.AddrPort
}

// ports gives each listener its own, because dials that wait for room at one address
// share a queue in the whole process, whichever fake network they are on.
var ports atomic.Uint32

func (fx *fixture) listen(t *testing.T) listener { return fx.listenWith(t, transport.ListenConfig{}) }

func (fx *fixture) listenWith(t *testing.T, config transport.ListenConfig) listener {
	config.Addr, config.Allowed = netip.AddrPortFrom(fx.server.addr, uint16(1+ports.Add(1)%9000)), fx.allowed
	ln := must[transport.Listener](t)(fx.server.Listen(config))
	t.Cleanup(func() { assert.NoError(t, ln.Close()) })
	return listener{ln, config.Addr}
}

func (fx *fixture) dialConfig(to netip.AddrPort) transport.DialConfig {
	return transport.DialConfig{Config: transport.Config{Allowed: fx.allowed}, Remote: to}
}

func (fx *fixture) dial(ln listener) (transport.Stream, error) {
	return fx.client.Dial(context.Background(), fx.dialConfig(ln.addr))
}

// connect makes a connection to ln, which must have the given transport.
func (fx *fixture) connect(t *testing.T, ln listener, want settings.Transport) (client, server *conn) {
	t.Helper()
	s, err := fx.dial(ln)
	client, server = own(t, s, err, want), ln.accept(t, want)
	from, to := client.stream.Addrs()
	local, remote := server.stream.Addrs()
	require.Equal(t, [3]netip.AddrPort{from, ln.addr, ln.addr}, [3]netip.AddrPort{remote, to, local}, "Accept gave some other connection")
	return client, server
}

func (ln listener) accept(t *testing.T, want settings.Transport) *conn {
	t.Helper()
	s, err := ln.Accept()
	return own(t, s, err, want)
}

func (fx *fixture) pair(t *testing.T) (client, server *conn) {
	t.Helper()
	return fx.connect(t, fx.listen(t), fx.want)
}

// A conn makes a stream's Read and Write block. Unlike sdp.Conn it never spins, and
// passes errors on as they are.
type conn struct {
	stream  transport.Stream
	timeout time.Duration // for each wait
	written atomic.Int64
	closed  sync.Once
}

// own checks that s has the transport, and closes it when the test ends.
func own(t *testing.T, s transport.Stream, err error, want settings.Transport) *conn {
	t.Helper()
	require.NoError(t, err)
	c := &conn{stream: s, timeout: testkit.Timeout}
	t.Cleanup(c.close)
	require.Equal(t, want, s.Transport())
	return c
}

func (c *conn) close() { c.closed.Do(c.stream.Close) }
func (c *conn) abort() { c.closed.Do(c.stream.Abort) }

// until calls try until it is done, and waits for the side in between.
func (c *conn) until(side transport.Side, try func() (done bool, err error)) error {
	for {
		if done, err := try(); done || err != nil {
			return err
		}
		timer := time.AfterFunc(c.timeout, func() { c.stream.Wake(side) })
		if c.stream.Wait(side); !timer.Stop() {
			return os.ErrDeadlineExceeded
		}
	}
}

func (c *conn) Read(p []byte) (n int, err error) {
	err = c.until(transport.In, func() (_ bool, err error) {
		n, err = c.stream.Read(p)
		return n > 0, err
	})
	return n, err
}

func (c *conn) Write(p []byte) (n int, err error) {
	err = c.until(transport.Out, func() (bool, error) {
		k, err := c.stream.Write(p[n:])
		n += k
		c.written.Add(int64(k))
		return n == len(p), err
	})
	return n, err
}

// borrow waits for a loan from Peek or Reserve.
func (c *conn) borrow(t *testing.T, side transport.Side, lend func() ([]byte, error)) (loan []byte) {
	t.Helper()
	require.NoError(t, c.until(side, func() (_ bool, err error) {
		loan, err = lend()
		return len(loan) > 0, err
	}))
	return loan
}

// transfer sends n bytes in one Write, and checks what arrives.
func transfer(t *testing.T, from, to *conn, n int) {
	t.Helper()
	got, wrote := make([]byte, n), make(chan error, 1)
	go func() {
		_, err := from.Write(testkit.PatternAt(int64(n), n))
		wrote <- err
	}()
	_, err := io.ReadFull(to, got)
	require.NoError(t, err)
	require.NoError(t, <-wrote)
	require.NoError(t, testkit.Check(int64(n), got))
}

// fill writes until the peer has taken want bytes and takes no more.
func fill(t *testing.T, c *conn, data []byte, want int) {
	t.Helper()
	must[int](t)(c.Write(data[:want]))
	c.timeout = 50 * time.Millisecond
	n, err := c.Write(data[want:])
	c.timeout = testkit.Timeout
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.Zero(t, n)
}

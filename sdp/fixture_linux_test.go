package sdp

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// Fake devices sit on loopback addresses, so that real TCP works beside them. The client
// has the one from which TCP connects, since the proof expects both transports from one address.
var (
	serverAddr = netip.MustParseAddr("127.77.0.1")
	clientAddr = netip.MustParseAddr("127.0.0.1")
)

func must[T any](t testing.TB) func(T, error) T {
	return func(v T, err error) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

// A node is one process.
type node struct {
	*stack
	fake *fake.Host // nil with a real device, or none
}

// A fixture is a server and a client, and the transport that they must get.
type fixture struct {
	server, client node
	network        *fake.Network
	host           string
	want           Transport
	allowed        []Transport
	stall          time.Duration
}

// fakeSetup says how the nodes of a fake fixture are made.
type fakeSetup struct {
	device    fake.Options
	budget    int64 // 0 means plenty
	configure func(*cm.Config)
}

var ordinary = fake.Options{Inline: 236}

func (f fakeSetup) node(t testing.TB, network *fake.Network, addr netip.Addr) node {
	n := node{stack: &stack{}, fake: network.AddHost(f.device, addr)}
	if f.device.LateEstablished {
		// The peer hears of an early close only when the id goes, and must not time out first.
		n.fake.SetTiming(fake.Timing{Send: testkit.Timeout})
	}
	config := cm.Config{MaxPinned: 1 << 30, Account: &faketest.Account{}}
	if f.budget > 0 {
		config.MaxPinned = f.budget
	}
	if f.configure != nil {
		f.configure(&config)
	}
	n.useRDMA(n.fake, config)
	t.Cleanup(func() {
		n.fake.FailOpen(verbs.ErrNoDevice) // so that probes of a silent host leave the device alone
		assert.NoError(t, testkit.Poll(testkit.Timeout, func() error {
			if live, pinned := n.fake.Live(), n.stats().PinnedBytes; !assert.ObjectsAreEqual(fake.Resources{}, live) || pinned != 0 {
				return fmt.Errorf("%+v and %d pinned bytes were left on the device", live, pinned)
			}
			return nil
		}))
		assert.Empty(t, n.fake.Violations())
	})
	return n
}

// useRDMA gives the node the drivers of a real process, but with RDMA on host.
func (n node) useRDMA(host provider.Host, config cm.Config) {
	if config.Fault == nil {
		config.Fault = n.log.fault
	}
	n.drivers = []transport.Driver{
		shm.Driver{Peers: &n.peers},
		rdma.NewDriver(rdma.Config{Host: host, Peers: &n.peers, Manager: config}),
	}
}

// fixture returns two nodes on fake devices that use only transport want.
func (f fakeSetup) fixture(t testing.TB, want Transport) *fixture {
	if testkit.InGuest() && !testkit.Long() {
		t.Skip("the fake device is tested outside guests, which is far quicker: SDP_TEST_LONG is not set")
	}
	network := fake.NewNetwork()
	return &fixture{
		server: f.node(t, network, serverAddr), client: f.node(t, network, clientAddr),
		network: network, host: serverAddr.String(), want: want, allowed: []Transport{want},
	}
}

// localFixture has both ends in this process, on its loopback address.
func localFixture(want Transport) *fixture {
	n := node{stack: processStack()}
	return &fixture{server: n, client: n, host: "127.0.0.1", want: want, allowed: []Transport{want}}
}

// deviceFixture has both ends in this process, on the real device whose address is
// in the named variable.
func deviceFixture(t testing.TB, want Transport, variable string) *fixture {
	fx := localFixture(want)
	if fx.host = os.Getenv(variable); fx.host == "" {
		t.Skipf("%s does not give the address of an RDMA device", variable)
	}
	if want == Rsocket && testkit.OnSoftIWARP() {
		t.Skip("iWARP has no rsocket")
	}
	return fx
}

// withCompanion allows TCP on a real device, as programs do by default. The test fails if a
// connection moves, or a proof fails other than as that of a cancelled dial does.
func (fx *fixture) withCompanion(t *testing.T) *fixture {
	if testkit.OnSoftIWARP() {
		t.Skip("software iWARP has no companion")
	}
	require.NoError(t, testkit.MakeKnown(fx.host, func(address string) error {
		_, err := fx.allowing(RDMA).dialer().Dial("tcp", address)
		return err
	}))
	troubles := func() Stats {
		s := ReadStats()
		delete(s.FailedProofs, "declined")
		delete(s.FailedProofs, "no-answer") // If a dial that goes on meets this, it gets the wrong transport.
		// The end that leaves first counts the cause, and both are here. A starved guest can
		// also count this one when the other end's Close is seconds late.
		delete(s.Moves, "peer")
		return Stats{Moves: s.Moves, FailedProofs: s.FailedProofs}
	}
	before := troubles()
	t.Cleanup(func() { assert.Equal(t, before, troubles()) })
	return fx.allowing(RDMA, TCP)
}

func (fx *fixture) listenConfig() *ListenConfig {
	return &ListenConfig{Transports: fx.allowed, Stall: fx.stall, stack: fx.server.stack}
}

func (fx *fixture) dialer() *Dialer {
	return &Dialer{Transports: fx.allowed, Stall: fx.stall, stack: fx.client.stack}
}

func (fx *fixture) listen(t testing.TB) *Listener { return fx.listenWith(t, fx.listenConfig()) }

func (fx *fixture) listenWith(t testing.TB, lc *ListenConfig) *Listener {
	t.Helper()
	ln, err := lc.Listen(context.Background(), "tcp", net.JoinHostPort(fx.host, "0"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln.(*Listener)
}

// own closes c when the test ends, and checks that it has the transport.
func own(t testing.TB, c net.Conn, err error, want Transport) net.Conn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.Equal(t, want.String(), TransportOf(c).String())
	require.NoError(t, c.SetDeadline(time.Now().Add(testkit.Timeout)))
	return c
}

// connect makes a connection to ln, which must have the given transport.
func (fx *fixture) connect(t testing.TB, ln net.Listener, want Transport) (client, server net.Conn) {
	t.Helper()
	c, err := fx.dialer().Dial("tcp", ln.Addr().String())
	client = own(t, c, err, want)
	c, err = ln.Accept()
	server = own(t, c, err, want)
	require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String(), "Accept gave some other connection")
	return client, server
}

func (fx *fixture) pair(t testing.TB) (client, server *Conn) {
	t.Helper()
	c, s := fx.connect(t, fx.listen(t), fx.want)
	return c.(*Conn), s.(*Conn)
}

// eachFixture runs a test on shared memory, the fake device and any real device.
func eachFixture(t *testing.T, test func(t *testing.T, fx *fixture)) {
	t.Run("shm", func(t *testing.T) { test(t, localFixture(SharedMemory)) })
	t.Run("fake", func(t *testing.T) { test(t, fakeSetup{device: ordinary}.fixture(t, RDMA)) })
	t.Run("fake with companion", func(t *testing.T) { test(t, fakeSetup{device: ordinary}.fixture(t, RDMA).allowing(RDMA, TCP)) })
	t.Run("device", func(t *testing.T) { test(t, deviceFixture(t, RDMA, "SDP_TEST_ADDR")) })
	t.Run("device with companion", func(t *testing.T) { test(t, deviceFixture(t, RDMA, "SDP_TEST_ADDR").withCompanion(t)) })
}

// eachRDMATransport runs a test on both RDMA protocols, on the fake device and any real device.
func eachRDMATransport(t *testing.T, test func(t *testing.T, fx *fixture)) {
	for _, want := range []Transport{RDMA, Rsocket} {
		t.Run("fake "+want.String(), func(t *testing.T) {
			t.Parallel() // most of its time goes on waiting for the device to be closed
			test(t, fakeSetup{device: ordinary}.fixture(t, want))
		})
		t.Run("device "+want.String(), func(t *testing.T) { test(t, deviceFixture(t, want, "SDP_TEST_ADDR")) })
	}
}

// eachFastTransport runs a test on every transport but TCP.
func eachFastTransport(t *testing.T, test func(t *testing.T, fx *fixture)) {
	t.Run("shm", func(t *testing.T) { test(t, localFixture(SharedMemory)) })
	eachRDMATransport(t, test)
}

// transfer sends n bytes in one Write, and checks what arrives.
func transfer(t testing.TB, from, to net.Conn, n int) {
	t.Helper()
	sent, got, wrote := testkit.Pattern(n, n), make([]byte, n), make(chan error, 1)
	go func() {
		_, err := from.Write(sent)
		wrote <- err
	}()
	_, err := io.ReadFull(to, got)
	require.NoError(t, err)
	require.NoError(t, <-wrote)
	require.True(t, string(sent) == string(got), "the bytes differ") //nolint:testifylint // too long to print
}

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
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// Fake cards sit on loopback addresses, so that real TCP works beside them.
var (
	serverAddr = netip.MustParseAddr("127.77.0.1")
	clientAddr = netip.MustParseAddr("127.77.0.2")
)

// A node is one process.
type node struct {
	*stack
	card *fake.Host // nil with a real device, or none
}

// A rig is a server and a client, and the transport that they must get.
type rig struct {
	server, client node
	network        *fake.Network
	host           string
	want           Transport
	allowed        []Transport
}

// fakeSetup says how the nodes of a fake rig are made.
type fakeSetup struct {
	card   fake.Options
	budget int64 // 0 means plenty
	tweak  func(*cm.Config)
}

// unconfined keeps a memory limit on the tests from changing what fake nodes do.
type unconfined struct{ mem.Account }

func (unconfined) Confined() bool { return false }

var ordinary = fake.Options{Inline: 236}

func (f fakeSetup) node(t testing.TB, network *fake.Network, addr netip.Addr) node {
	n := node{stack: &stack{}, card: network.AddHost(f.card, addr)}
	if f.card.LateEstablished {
		// The peer hears of an early close only when the id goes, and must not time out first.
		n.card.SetTiming(fake.Timing{Send: testkit.Timeout})
	}
	config := cm.Config{MaxPinned: 1 << 30, Account: unconfined{}}
	if f.budget > 0 {
		config.MaxPinned = f.budget
	}
	if f.tweak != nil {
		f.tweak(&config)
	}
	n.useRDMA(n.card, config)
	t.Cleanup(func() {
		n.card.FailOpen(verbs.ErrNoDevice) // so that probes of a silent host leave the device alone
		assert.NoError(t, testkit.Poll(testkit.Timeout, func() error {
			if live, pinned := n.card.Live(), n.stats().PinnedBytes; !assert.ObjectsAreEqual(fake.Resources{}, live) || pinned != 0 {
				return fmt.Errorf("%+v and %d pinned bytes were left on the device", live, pinned)
			}
			return nil
		}))
		assert.Empty(t, n.card.Violations())
	})
	return n
}

// useRDMA gives the node the drivers of a real process, but with RDMA on host.
func (n node) useRDMA(host provider.Host, config cm.Config) {
	n.drivers = []transport.Driver{
		shm.Driver{Peers: &n.peers},
		rdma.NewDriver(rdma.Config{Host: host, Peers: &n.peers, Fault: n.log.fault, Manager: config}),
	}
}

// rig returns two nodes on fake cards that use only transport want.
func (f fakeSetup) rig(t testing.TB, want Transport) *rig {
	network := fake.NewNetwork()
	return &rig{
		server: f.node(t, network, serverAddr), client: f.node(t, network, clientAddr),
		network: network, host: serverAddr.String(), want: want, allowed: []Transport{want},
	}
}

// localRig has both ends in this process, on its loopback address.
func localRig(want Transport) *rig {
	n := node{stack: processStack()}
	return &rig{server: n, client: n, host: "127.0.0.1", want: want, allowed: []Transport{want}}
}

// deviceRig has both ends in this process, on the real device whose address is
// in the named variable.
func deviceRig(t testing.TB, want Transport, variable string) *rig {
	r := localRig(want)
	if r.host = os.Getenv(variable); r.host == "" {
		t.Skipf("%s does not give the address of an RDMA device", variable)
	}
	return r
}

func (r *rig) listenConfig() *ListenConfig {
	return &ListenConfig{Transports: r.allowed, stack: r.server.stack}
}

func (r *rig) dialer() *Dialer { return &Dialer{Transports: r.allowed, stack: r.client.stack} }

func (r *rig) listen(t testing.TB) *Listener { return r.listenWith(t, r.listenConfig()) }

func (r *rig) listenWith(t testing.TB, lc *ListenConfig) *Listener {
	t.Helper()
	ln, err := lc.Listen(context.Background(), "tcp", net.JoinHostPort(r.host, "0"))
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
func (r *rig) connect(t testing.TB, ln net.Listener, want Transport) (client, server net.Conn) {
	t.Helper()
	c, err := r.dialer().Dial("tcp", ln.Addr().String())
	client = own(t, c, err, want)
	c, err = ln.Accept()
	server = own(t, c, err, want)
	require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String(), "Accept gave some other connection")
	return client, server
}

func (r *rig) pair(t testing.TB) (client, server *Conn) {
	t.Helper()
	c, s := r.connect(t, r.listen(t), r.want)
	return c.(*Conn), s.(*Conn)
}

// eachRig runs a test on shared memory, the fake card and any real device.
func eachRig(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Run("shm", func(t *testing.T) { test(t, localRig(SharedMemory)) })
	t.Run("fake", func(t *testing.T) { test(t, fakeSetup{card: ordinary}.rig(t, RDMA)) })
	t.Run("device", func(t *testing.T) { test(t, deviceRig(t, RDMA, "SDP_TEST_ADDR")) })
}

// eachFabricRig runs a test on both RDMA protocols, on the fake card and any real device.
func eachFabricRig(t *testing.T, test func(t *testing.T, r *rig)) {
	for _, want := range []Transport{RDMA, Rsocket} {
		t.Run("fake "+want.String(), func(t *testing.T) {
			t.Parallel() // most of its time goes on waiting for the device to be closed
			test(t, fakeSetup{card: ordinary}.rig(t, want))
		})
		t.Run("device "+want.String(), func(t *testing.T) { test(t, deviceRig(t, want, "SDP_TEST_ADDR")) })
	}
}

// eachFastRig runs a test on every transport but TCP.
func eachFastRig(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Run("shm", func(t *testing.T) { test(t, localRig(SharedMemory)) })
	eachFabricRig(t, test)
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

package cm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestMain(m *testing.M) {
	faketest.RaiseParallelism()
	goleak.VerifyTestMain(m)
}

var (
	service     = netip.MustParseAddrPort("127.77.0.1:80")
	service6    = netip.MustParseAddrPort("[fd00::1]:80")
	wildcard    = netip.MustParseAddrPort("0.0.0.0:80")
	clientAddr  = netip.MustParseAddr("127.77.0.2")
	clientAddr6 = netip.MustParseAddr("fd00::2")
	errTest     = errors.New("the test's own error")
)

// A testConn exchanges private data and nothing else. The end of the connection
// manager's handshake confirms it.
type testConn struct {
	transport.Stream // nil, since this package calls none of its methods

	node          *node
	ours, theirs  string       // private data
	onOpen        func() error // if set, it ends Open
	onEstablished func()
	maxMTU        int
	canLowerMTU   bool

	ep          *endpoint.Endpoint
	established bool
}

func (c *testConn) Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error) {
	c.ep = ep
	c.node.opened.Store(ep, nil)
	err := ep.Attach(ctx, c)
	if err == nil {
		_, err = ep.NewQP(ctx, nil, verbs.QPConfig{SendDepth: 1, RecvDepth: 1})
	}
	if err == nil && c.onOpen != nil {
		err = c.onOpen()
	}
	return verbs.ConnParams{PrivateData: []byte(c.ours), Retry: endpoint.Retries}, err
}

func (c *testConn) Established(reply []byte) error {
	c.established, c.theirs = true, cmp.Or(c.theirs, unpad(reply))
	if c.onEstablished != nil {
		c.onEstablished()
	}
	return nil
}

func (c *testConn) Is(condition endpoint.Condition) bool {
	return condition == endpoint.Confirmed && c.established
}

func (c *testConn) MaxMTU() (int, bool) { return c.maxMTU, c.canLowerMTU }

func (*testConn) Complete(*verbs.Completion) error { return nil }
func (*testConn) Advance() error                   { return nil }
func (*testConn) Probe() error                     { return nil }
func (*testConn) Deregister()                      {}
func (*testConn) Release() int                     { return 0 }

func unpad(data []byte) string { return strings.TrimRight(string(data), "\x00") }

// err returns why the connection is down, or nil.
func (c *testConn) err() error {
	c.ep.Lock()
	defer c.ep.Unlock()
	return c.ep.Err()
}

// failure waits until the connection is down, and returns why.
func (c *testConn) failure(t *testing.T) error {
	testkit.Eventually(t, "the connection to fail", func() bool { return c.err() != nil })
	return c.err()
}

// A node is a manager on a fake host of its own.
type node struct {
	*Manager
	fake   *fake.Host
	faults chan error
	opened sync.Map // its keys are the endpoints to discard when the test ends
}

func newNode(t *testing.T, network *fake.Network, options fake.Options, addrs ...netip.Addr) *node {
	n := &node{fake: faketest.AddHost(t, network, options, addrs...), faults: make(chan error, 64)}
	n.Manager = New(n.fake, Config{
		MaxPinned: 1 << 20, Account: &faketest.Account{},
		Fault: func(_ netip.AddrPort, err error) { n.faults <- err },
	})
	t.Cleanup(func() {
		for ep := range n.opened.Range {
			ep.(*endpoint.Endpoint).Discard()
		}
	})
	return n
}

// awaitIDs waits until the node has no connection and no open device, and that many ids.
func (n *node) awaitIDs(t *testing.T, ids int) {
	t.Helper()
	testkit.Eventually(t, "only the expected ids to be left", func() bool {
		want := fake.Resources{IDs: ids}
		if ids > 0 { // The first channel for handshakes stays with the main one.
			want.Managers = min(n.fake.Made().Managers, 2)
		}
		return assert.ObjectsAreEqual(want, n.fake.Live())
	})
}

// A fixture is a server and a client.
type fixture struct {
	t              *testing.T
	network        *fake.Network
	server, client *node
}

// newFixture also makes the test a parallel one.
func newFixture(t *testing.T, options fake.Options) *fixture {
	t.Parallel()
	network := fake.NewNetwork()
	return &fixture{
		t: t, network: network,
		server: newNode(t, network, options, service.Addr(), service6.Addr()),
		client: newNode(t, network, options, clientAddr, clientAddr6),
	}
}

// eachDevice runs a test on RoCE and on iWARP.
func eachDevice(t *testing.T, test func(t *testing.T, fx *fixture)) {
	t.Parallel()
	t.Run("RoCE", func(t *testing.T) { test(t, newFixture(t, fake.Options{})) })
	t.Run("iWARP", func(t *testing.T) { test(t, newFixture(t, fake.Options{IWARP: true})) })
}

// serve is the HelloFunc that takes every request.
func (fx *fixture) serve(hello []byte) (Conn, Reason) {
	return &testConn{node: fx.server, ours: "reply", theirs: unpad(hello)}, 0
}

// listen fills in the address and the backlog if they are zero.
func (fx *fixture) listen(config transport.ListenConfig) transport.Listener {
	return fx.listenWith(config, fx.serve)
}

func (fx *fixture) listenWith(config transport.ListenConfig, onHello HelloFunc) transport.Listener {
	config.Addr, config.Backlog = cmp.Or(config.Addr, service), cmp.Or(config.Backlog, 16)
	ln, err := fx.server.Listen(config, onHello)
	require.NoError(fx.t, err)
	fx.t.Cleanup(func() { assert.NoError(fx.t, ln.Close()) })
	return ln
}

// dialWith connects c, to the service unless the route says otherwise.
func (fx *fixture) dialWith(ctx context.Context, route Route, c *testConn) error {
	c.node, route.Remote = fx.client, cmp.Or(route.Remote, service)
	got, err := fx.client.Dial(ctx, route, func() Conn { return c })
	if err == nil {
		assert.Same(fx.t, c, got)
	}
	return err
}

func (fx *fixture) dial(route Route) (*testConn, error) {
	c := &testConn{ours: "hello"}
	return c, fx.dialWith(fx.t.Context(), route, c)
}

func (fx *fixture) accept(ln transport.Listener) *testConn {
	s, err := ln.Accept()
	require.NoError(fx.t, err)
	return s.(*testConn)
}

// connect makes a connection, and checks that it is the next that Accept returns.
func (fx *fixture) connect(ln transport.Listener, route Route) (client, server *testConn) {
	fx.t.Helper()
	client, err := fx.dial(route)
	require.NoError(fx.t, err)
	server = fx.accept(ln)
	from, to := client.ep.Addrs()
	local, remote := server.ep.Addrs()
	require.Equal(fx.t, [2]netip.AddrPort{from, to}, [2]netip.AddrPort{remote, local})
	return client, server
}

// rejection dials, and returns the reject that the dial must end in.
func (fx *fixture) rejection(route Route) *RejectError {
	fx.t.Helper()
	_, err := fx.dial(route)
	var reject *RejectError
	require.ErrorAs(fx.t, err, &reject)
	return reject
}

func receive(t *testing.T, c <-chan error) (err error) {
	t.Helper()
	select {
	case err = <-c:
	case <-time.After(testkit.Timeout):
		t.Fatal("timed out")
	}
	return err
}

// start runs f in a goroutine.
func start(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

package endpoint

import (
	"cmp"
	"errors"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// An endpoint's timers run on the real clock even in a synctest bubble. So these
// tests don't use bubbles, and make a long timer expire by resetting it.

func TestMain(m *testing.M) {
	faketest.RaiseParallelism()
	goleak.VerifyTestMain(m)
}

var (
	hostAddr = netip.MustParseAddr("127.77.0.1")
	errTest  = errors.New("the test's own error")
)

const (
	recvID    = 1
	recvDepth = 64
)

// A handler is a protocol of empty messages, each of which counts as one unread byte.
// The endpoint's lock guards it.
type handler struct {
	t  *testing.T
	e  *Endpoint
	qp provider.QP

	reply                    []byte
	unposted, unread         int
	probes, releases         int
	writable, unsent         bool
	confirmed, undelivered   bool
	establishedErr           error
	completeErr, advanceErr  error
	readerExpectedInLastCall bool // of Advance
}

func (h *handler) checkLocked() {
	if h.e.mu.TryLock() {
		h.e.mu.Unlock()
		h.t.Error("the handler was called without the lock")
	}
}

func (h *handler) Established(reply []byte) error {
	h.checkLocked()
	h.reply = reply
	return h.establishedErr
}

func (h *handler) Complete(c *verbs.Completion) error {
	h.checkLocked()
	if c.ID == recvID {
		h.unposted, h.unread, h.confirmed = h.unposted+1, h.unread+1, true
	}
	return h.completeErr
}

func (h *handler) Advance() error {
	h.checkLocked()
	h.readerExpectedInLastCall = h.e.ReaderExpected()
	return cmp.Or(h.advanceErr, h.repost())
}

func (h *handler) repost() error {
	for ; h.unposted > 0; h.unposted-- {
		if err := h.qp.PostRecv([]verbs.RecvRequest{{ID: recvID}}); err != nil {
			return err
		}
	}
	return nil
}

// Probe writes no bytes, which uses none of the peer's receives.
func (h *handler) Probe() error {
	h.checkLocked()
	h.probes++
	return h.qp.PostSend([]verbs.SendRequest{{Op: verbs.OpWrite, Signal: true}})
}

func (h *handler) Is(c Condition) bool {
	h.checkLocked()
	return [...]bool{
		Readable: h.unread > 0, Writable: h.writable, Unsent: h.unsent, Confirmed: h.confirmed, Delivered: !h.undelivered,
	}[c]
}

func (h *handler) Release() int {
	h.checkLocked()
	h.releases++
	return h.unread
}

func (*handler) Deregister() {}

// A fixture is a group on a fake host. It does by hand what package cm would do.
type fixture struct {
	t       *testing.T
	network *fake.Network
	host    *fake.Host
	manager provider.Manager
	group   *Group
	account *faketest.Account
	ends    sync.Map // from each peer's address to its *end
}

// newFixture also makes the test a parallel one.
func newFixture(t *testing.T, options fake.Options) *fixture {
	t.Parallel()
	fx := &fixture{t: t, network: fake.NewNetwork(), account: faketest.ConfinedAccount(t, 1<<20)}
	fx.host = faketest.AddHost(t, fx.network, options, hostAddr)
	var err error
	fx.manager, err = fx.host.Open()
	require.NoError(t, err)
	fx.group = NewGroup(Config{
		Memory: mem.NewManager(1<<20, time.Hour, fx.account), HandshakeTimeout: time.Hour,
		CloseID: func(id provider.ID) { assert.NoError(t, id.Close()) },
		Fault: func(remote netip.AddrPort, err error) {
			e, _ := fx.ends.Load(remote.Addr())
			e.(*end).record(e.(*end).faults, err)
		},
	})
	t.Cleanup(func() {
		testkit.Eventually(t, "every id to be closed", func() bool { return fx.host.Live().IDs == 0 })
		assert.NoError(t, fx.manager.Close())
		assert.Empty(t, fx.group.Loads())
	})
	return fx
}

// next waits for an event of one kind for an id or its listener, and drops those before it.
func (fx *fixture) next(id provider.ID, kind verbs.EventType) provider.Event {
	for {
		event, err := fx.manager.Next()
		require.NoError(fx.t, err)
		if event.Type == kind && (event.ID == id || event.Listener == id) {
			return event
		}
	}
}

// An end is an endpoint with its handler, its reports and a peer of its own.
type end struct {
	*Endpoint
	t                  *testing.T
	fx                 *fixture
	h                  *handler
	peer               *faketest.Peer
	handshakes, faults chan error
	handshakeTaken     bool
	inSetup            bool // the test has yet to call endSetup
}

// newEnd returns an endpoint with no handler. When the test ends it is discarded, and
// must have made exactly one report of its handshake and at most one of a fault.
func (fx *fixture) newEnd(id provider.ID, peer *faketest.Peer) *end {
	e := &end{t: fx.t, fx: fx, peer: peer, handshakes: make(chan error, 8), faults: make(chan error, 8), inSetup: true}
	e.Endpoint = fx.group.New(id, func(err error) { e.record(e.handshakes, err) })
	e.h = &handler{t: fx.t, e: e.Endpoint, unposted: recvDepth}
	fx.ends.Store(peer.Addr, e)
	fx.t.Cleanup(func() {
		if e.Discard(); e.inSetup {
			e.endSetup(nil)
		}
		e.Ended(syscall.ECONNRESET) // the peer's answer
		if !e.handshakeTaken {
			_ = e.handshake()
		}
		if e.handler != nil {
			e.await(released)
			e.locked(func() { assert.Equal(e.t, 1, e.h.releases) })
		}
		assert.Empty(e.t, e.handshakes, "onHandshake was called again")
		assert.LessOrEqual(e.t, len(e.faults), 1)
	})
	return e
}

// record takes a report, and checks that its caller does not hold the endpoint's lock.
func (e *end) record(reports chan<- error, err error) {
	assert.NoError(e.t, testkit.Poll(testkit.Timeout, func() error {
		if !e.mu.TryLock() {
			return errors.New("a report was made with the lock held")
		}
		e.mu.Unlock()
		return nil
	}))
	reports <- err
}

// resolved returns a dialler's endpoint with no handler, whose peer is listening.
func (fx *fixture) resolved(from netip.Addr) *end {
	peer := faketest.NewPeer(fx.t, fx.network, fake.Options{})
	id, err := fx.manager.NewID()
	require.NoError(fx.t, err)
	require.NoError(fx.t, id.ResolveAddr(netip.AddrPortFrom(from, 0), peer.Listen(1), time.Second))
	require.NoError(fx.t, id.ResolveRoute(time.Second))
	return fx.newEnd(id, peer)
}

// attach gives the endpoint its handler and queues.
func (e *end) attach() *end {
	require.NoError(e.t, e.Attach(e.t.Context(), e.h))
	var err error
	e.h.qp, err = e.NewQP(e.t.Context(), nil, verbs.QPConfig{SendDepth: 4, RecvDepth: recvDepth})
	require.NoError(e.t, err)
	e.locked(func() { require.NoError(e.t, e.h.repost()) })
	return e
}

// connect sends a dialler's request, and passes on the peer's reply.
func (e *end) connect() {
	require.NoError(e.t, e.id.Connect(verbs.ConnParams{Retry: Retries}))
	e.peer.Accept([]byte("reply"))
	e.Established(e.fx.next(e.id, verbs.EventEstablished).PrivateData)
}

// open returns a dialler's endpoint that is open and has no hold.
func (fx *fixture) open() *end { return fx.openFrom(hostAddr) }

func (fx *fixture) openFrom(from netip.Addr) *end {
	e := fx.resolved(from).attach()
	e.connect()
	require.NoError(fx.t, e.handshake())
	e.endSetup(nil)
	return e
}

// accepting returns an acceptor's endpoint with no hold. The peer has had its reply.
func (fx *fixture) accepting() *end {
	listener, err := fx.manager.NewID()
	require.NoError(fx.t, err)
	require.NoError(fx.t, listener.Bind(netip.AddrPortFrom(hostAddr, 0), false))
	require.NoError(fx.t, listener.Listen(1))
	peer := faketest.NewPeer(fx.t, fx.network, fake.Options{})
	peer.Connect(listener.LocalAddr(), nil)
	e := fx.newEnd(fx.next(listener, verbs.EventConnectRequest).ID, peer).attach()
	require.NoError(fx.t, listener.Close())
	require.NoError(fx.t, e.ExpectPeer())
	require.NoError(fx.t, e.id.Accept(verbs.ConnParams{}))
	require.Equal(fx.t, verbs.EventEstablished, peer.Next().Type)
	e.endSetup(nil)
	return e
}

func (e *end) endSetup(err error) {
	e.inSetup = false
	e.EndSetup(err)
}

// handshake waits for the call of onHandshake, and returns its argument.
func (e *end) handshake() error {
	e.handshakeTaken = true
	return receive(e.t, e.handshakes)
}

func receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(testkit.Timeout):
		t.Fatal("timed out")
	}
	return v
}

func (e *end) locked(f func()) {
	e.Lock()
	defer e.Unlock()
	f()
}

func (e *end) fail(err error) { e.locked(func() { e.Fail(err) }) }

func (e *end) stateNow() (s state) {
	e.locked(func() { s = e.state })
	return s
}

// eventually waits for a condition, which it checks with the lock held.
func (e *end) eventually(what string, condition func() bool) {
	e.t.Helper()
	testkit.Eventually(e.t, what, func() (holds bool) {
		e.locked(func() { holds = condition() })
		return holds
	})
}

func (e *end) await(s state) {
	e.t.Helper()
	e.eventually("the next state", func() bool { return e.state == s })
}

// failure waits until the endpoint is down, and returns why.
func (e *end) failure() (err error) {
	e.t.Helper()
	receive(e.t, e.done)
	e.locked(func() { err = e.Err() })
	return err
}

// expire makes one of the endpoint's timers run out now.
func (e *end) expire(timer **realtime.Timer) {
	e.locked(func() {
		require.NotNil(e.t, *timer)
		(*timer).Reset(0)
	})
}

// start runs f in a goroutine, and closes the channel when it has returned.
func start(f func()) <-chan struct{} {
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		f()
	}()
	return returned
}

// park returns once a goroutine is parked in Wait.
func (e *end) park(side transport.Side) (returned <-chan struct{}) {
	returned = start(func() { e.Wait(side) })
	e.eventually("the caller to park", func() bool { return e.polling.waiting[side] })
	return returned
}

// startClose returns once the endpoint is closing, with bytes that it has yet to deliver.
func (e *end) startClose() (returned <-chan struct{}) {
	returned = start(func() {
		e.Lock()
		e.h.undelivered = true
		e.Close()
	})
	e.await(closing)
	return returned
}

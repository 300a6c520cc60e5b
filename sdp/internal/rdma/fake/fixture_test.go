package fake

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const depth = 4

var (
	ip      = netip.MustParseAddr
	at      = netip.MustParseAddrPort
	service = at("127.0.0.3:80")
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// An end is a host with one connection. Its memory has a 64-byte buffer for
// sending and then one for each receive.
type end struct {
	tb      testing.TB
	host    *Host
	cm      provider.Manager
	id      provider.ID
	pd      provider.PD
	channel provider.Channel
	watcher provider.Watcher
	cq      provider.CQ
	qp      provider.QP
	mr      provider.MR
	mem     []byte
}

// A fixture is a dialler a and an acceptor b, which listens on every address.
type fixture struct {
	testing.TB
	net      *Network
	a, b     *end
	listener provider.ID
}

func newFixture(tb testing.TB, o Options) *fixture {
	r := &fixture{TB: tb, net: NewNetwork()}
	r.a = &end{tb: tb, host: r.net.AddHost(o, ip("127.0.0.2"), ip("2001:db8::2"))}
	r.b = &end{tb: tb, host: r.net.AddHost(o, service.Addr(), ip("2001:db8::3"))}
	r.a.cm, r.b.cm = must(r.a.host.Open()), must(r.b.host.Open())
	r.listener = r.b.listen("[::]:80", false)
	return r
}

// run gives f a fixture in virtual time, where a missing event is a deadlock.
func run(t *testing.T, name string, o Options, f func(*fixture)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { f(newFixture(t, o)) }) })
}

func (e *end) listen(addr string, v6only bool) provider.ID {
	l := must(e.cm.NewID())
	require.NoError(e.tb, l.Bind(at(addr), v6only))
	require.NoError(e.tb, l.Listen(1))
	return l
}

func (e *end) expect(kind verbs.EventType, status int) provider.Event {
	e.tb.Helper()
	ev := must(e.cm.Next())
	require.Equal(e.tb, kind, ev.Type)
	require.Equal(e.tb, status, ev.Code)
	return ev
}

func (e *end) expectNoEvent() {
	e.tb.Helper()
	e.host.net.mu.Lock()
	defer e.host.net.mu.Unlock()
	require.Zero(e.tb, e.cm.(*manager).events.n)
}

func (e *end) createQP() {
	dev := e.id.Device()
	if e.watcher == nil {
		e.watcher = must(dev.Watch())
	}
	e.pd, e.channel, e.mem = must(dev.NewPD()), must(dev.NewChannel()), make([]byte, 64*(depth+1))
	e.mr, e.cq = must(e.pd.Register(e.mem, verbs.AccessLocal)), must(e.channel.NewCQ(2*depth, 0, 7))
	e.qp = must(e.id.NewQP(e.pd, e.cq, verbs.QPConfig{SendDepth: depth, RecvDepth: depth}))
}

func (e *end) resolve(to netip.AddrPort) {
	e.id = must(e.cm.NewID())
	require.NoError(e.tb, e.id.ResolveAddr(netip.AddrPort{}, to, 0))
	require.Equal(e.tb, e.id, e.expect(verbs.EventAddrResolved, 0).ID)
	require.NoError(e.tb, e.id.ResolveRoute(0))
	e.expect(verbs.EventRouteResolved, 0)
	e.createQP()
}

func (e *end) dial(to netip.AddrPort, private string) {
	e.resolve(to)
	require.NoError(e.tb, e.id.Connect(verbs.ConnParams{PrivateData: []byte(private)}))
}

func (e *end) takeRequest() provider.Event {
	ev := e.expect(verbs.EventConnectRequest, 0)
	e.id = ev.ID
	e.createQP()
	return ev
}

func (e *end) drop() {
	e.tb.Helper()
	for _, c := range []interface{ Close() error }{e.qp, e.cq, e.mr, e.channel, e.pd, e.watcher, e.id} {
		require.NoError(e.tb, c.Close())
	}
	e.watcher = nil
}

func (r *fixture) accept(params verbs.ConnParams) {
	r.a.dial(service, "")
	r.b.takeRequest()
	require.NoError(r, r.b.id.Accept(params))
}

func (r *fixture) connectWith(params verbs.ConnParams) {
	r.accept(params)
	r.a.expect(verbs.EventEstablished, 0)
	r.b.expect(verbs.EventEstablished, 0)
}

func (r *fixture) connect() { r.connectWith(verbs.ConnParams{}) }

func (e *end) post(requests ...verbs.SendRequest) error { return e.qp.PostSend(requests) }

func (e *end) message(text string) verbs.SendRequest {
	return verbs.SendRequest{ID: 100, Data: append(e.mem[:0], text...), LKey: e.mr.LKey(), Signal: true}
}

func (e *end) send(text string) { require.NoError(e.tb, e.post(e.message(text))) }

func (e *end) receive(n int) {
	for i := 1; i <= n; i++ {
		require.NoError(e.tb, e.qp.PostRecv([]verbs.RecvRequest{{ID: uint64(i), Data: e.mem[64*i:][:16], LKey: e.mr.LKey()}}))
	}
}

// expectCompletions empties the completion queue and checks the statuses.
func (e *end) expectCompletions(want ...verbs.Status) []verbs.Completion {
	e.tb.Helper()
	synctest.Wait()
	into := make([]verbs.Completion, 4*depth)
	into = into[:must(e.cq.Poll(into))]
	var got []verbs.Status
	for _, c := range into {
		got = append(got, c.Status)
	}
	require.Equal(e.tb, want, got)
	return into
}

func (e *end) expectMessage(text string) {
	e.tb.Helper()
	c := e.expectCompletions(verbs.StatusSuccess)[0]
	require.Equal(e.tb, text, string(e.mem[64*c.ID:][:c.Len]))
}

func (e *end) expectAsync(want verbs.AsyncType, tag uint64) {
	e.tb.Helper()
	require.Equal(e.tb, verbs.AsyncEvent{Type: want, Tag: tag}, must(e.watcher.Next()))
}

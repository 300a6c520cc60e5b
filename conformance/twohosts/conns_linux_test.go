package twohosts

import (
	"math"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	mib     = 1 << 20
	forever = math.MaxInt64 // bytes
)

// A listener is the tests' handle on one in an agent.
type listener struct {
	Listening
	p        *process
	expected int64 // connections that a dialler has been given
}

func (p *process) listen(t *testing.T, order ListenOrder) *listener {
	t.Helper()
	return &listener{Listening: call[Listening](t, p, "Listen", order), p: p}
}

func (p *process) listenAnywhere(t *testing.T) *listener {
	t.Helper()
	return p.listen(t, ListenOrder{Network: "tcp", Address: ":0"})
}

func (l *listener) at(host netip.Addr) string { return netip.AddrPortFrom(host, l.Port).String() }

func (l *listener) close(t *testing.T) { call[struct{}](t, l.p, "CloseListener", l.ID) }

func (l *listener) requireNoStrays(t *testing.T) {
	t.Helper()
	require.Equal(t, l.expected, call[int64](t, l.p, "Accepted", l.ID), "connections that the server saw")
}

// A conn is the tests' handle on one end of a connection.
type conn struct {
	End
	p *process
}

// A link is both ends of a connection, and how its dial went.
type link struct {
	client, server conn
	dial           Span
	fallbacks      []string
}

// dial requires success, and that this is the listener's very next connection.
func (p *process) dial(t *testing.T, l *listener, order DialOrder) link {
	t.Helper()
	d := call[Dialed](t, p, "Dial", order)
	require.Empty(t, d.Outcome.Err, "dialling %+v", order)
	accepted := call[End](t, l.p, "Accept", l.ID)
	l.expected++
	require.Equal(t, d.End.Transport, accepted.Transport, "the two ends' transports")
	require.Equal(t, d.End.Local, accepted.Remote, "the server accepted another connection")
	require.Equal(t, order.Address, accepted.Local.String())
	return link{conn{d.End, p}, conn{accepted, l.p}, d.Outcome.Span, d.Fallbacks}
}

// connect dials with the default settings, and requires a transport.
func (p *process) connect(t *testing.T, l *listener, host netip.Addr, want sdp.Transport) link {
	t.Helper()
	k := p.dial(t, l, DialOrder{Address: l.at(host)})
	k.requireTransport(t, want)
	return k
}

func (k link) requireTransport(t *testing.T, want sdp.Transport) {
	t.Helper()
	require.Equal(t, want.String(), k.client.Transport, "after %v, with the fallbacks %q", k.dial.took(), k.fallbacks)
}

func (k link) requireFallback(t *testing.T, reason string) {
	t.Helper()
	k.requireTransport(t, sdp.TCP)
	require.Equal(t, []string{reason}, k.fallbacks)
}

// connectAfresh is connect on rdma, to a host that may not have answered lately.
// A starved guest can take over 500 ms to do so. Then, and only then, TCP is the
// right result, until a probe has got through.
func (p *process) connectAfresh(t *testing.T, l *listener, host netip.Addr) link {
	t.Helper()
	k := p.dial(t, l, DialOrder{Address: l.at(host)})
	t.Logf("a dial to %v got %s in %v", host, k.client.Transport, k.dial.took())
	if k.client.Transport == sdp.RDMA.String() {
		return k
	}
	k.requireFallback(t, "no-answer")
	require.GreaterOrEqual(t, k.dial.took(), firstPatience)
	return p.awaitRDMA(t, l, host)
}

// awaitRDMA dials with the default settings until it gets rdma.
func (p *process) awaitRDMA(t *testing.T, l *listener, host netip.Addr) (k link) {
	t.Helper()
	await(t, "a dial gets rdma", func() bool {
		k = p.dial(t, l, DialOrder{Address: l.at(host)})
		if k.client.Transport == sdp.RDMA.String() {
			return true
		}
		k.requireFallback(t, "no-answer")
		k.close(t)
		return false
	})
	return k
}

// meet has p learn that a server's host answers over RDMA at some addresses.
func (p *process) meet(t *testing.T, server *process, hosts ...netip.Addr) {
	t.Helper()
	l := server.listenAnywhere(t)
	for _, host := range hosts {
		k := p.dial(t, l, DialOrder{Address: l.at(host), Transports: []sdp.Transport{sdp.RDMA}})
		k.requireTransport(t, sdp.RDMA)
		k.close(t)
	}
	l.close(t)
}

func (p *process) requireRefused(t *testing.T, order DialOrder) {
	t.Helper()
	d := call[Dialed](t, p, "Dial", order)
	require.Equal(t, syscall.ECONNREFUSED, d.Outcome.Errno, "dialling %+v gave %q %s", order, d.Outcome.Err, d.End.Transport)
}

func (c conn) send(n int64, then Sequel) pending[Outcome] {
	return begin[Outcome](c.p, "Send", Transfer{c.ID, n, then})
}

func (c conn) receive(n int64) pending[Outcome] {
	return begin[Outcome](c.p, "Receive", Transfer{ID: c.ID, Bytes: n})
}

func (c conn) close(t *testing.T) time.Duration {
	t.Helper()
	o := call[Outcome](t, c.p, "Close", c.ID)
	require.Empty(t, o.Err)
	return o.took()
}

func (c conn) setKeepAlive(t *testing.T, config net.KeepAliveConfig) Span {
	t.Helper()
	return call[Span](t, c.p, "SetKeepAlive", KeepAliveOrder{c.ID, config})
}

func (k link) close(t *testing.T) {
	t.Helper()
	k.client.close(t)
	k.server.close(t)
}

// flood starts an endless stream, and returns once it is well under way.
func flood(t *testing.T, from, to conn) (writing, reading pending[Outcome]) {
	t.Helper()
	writing, reading = from.send(forever, stayOpen), to.receive(forever)
	await(t, "the stream flows", func() bool {
		for _, side := range []pending[Outcome]{writing, reading} {
			if side.done() {
				t.Fatalf("the stream ended before any fault: %+v", side.wait(t))
			}
		}
		return call[int64](t, to.p, "Received", to.ID) >= mib
	})
	return writing, reading
}

// exchange sends n bytes each way at once, each followed by a clean EOF.
func (k link) exchange(t *testing.T, n int64) time.Duration {
	t.Helper()
	up, down := k.server.receive(forever), k.client.receive(forever)
	for _, writing := range []pending[Outcome]{k.client.send(n, closeWrite), k.server.send(n, closeWrite)} {
		require.Empty(t, writing.wait(t).Err)
	}
	return max(requireWhole(t, up, n).took(), requireWhole(t, down, n).took())
}

// requireWhole requires exactly n bytes, and then EOF.
func requireWhole(t *testing.T, reading pending[Outcome], n int64) Outcome {
	t.Helper()
	o := reading.wait(t)
	require.True(t, o.EOF, "after %d of %d bytes: %s", o.Bytes, n, o.Err)
	require.Equal(t, n, o.Bytes)
	return o
}

// requireFailure requires one of some errors. Neither EOF nor a wrong byte has an
// errno, so a reader that passes has had an exact prefix.
func requireFailure(t *testing.T, p pending[Outcome], allowed ...syscall.Errno) Outcome {
	t.Helper()
	o := p.wait(t)
	require.Contains(t, allowed, o.Errno, "after %d bytes: %q", o.Bytes, o.Err)
	return o
}

func requireBetween(t *testing.T, what string, d, least, most time.Duration) {
	t.Helper()
	t.Logf("%s: %v", what, d.Round(time.Millisecond))
	require.GreaterOrEqual(t, d, least, what)
	require.Less(t, d, most, what)
}

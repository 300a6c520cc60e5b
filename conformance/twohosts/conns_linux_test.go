package twohosts

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

const mib = 1 << 20

// A transfer is a Send or Receive that is under way. Its value is a count of bytes.
type transfer = agent.Pending[int64]

// A listener is the tests' handle on a listener in an agent.
type listener struct {
	p        *process
	id       agent.ID
	port     uint16
	expected int64 // the number of dials to it that have succeeded
}

var anywhere = agent.Endpoint{Network: "tcp", Address: ":0"}

// listenWith listens with one command, and starts to accept with another.
func (p *process) listenWith(t *testing.T, listen agent.Command[agent.Endpoint, agent.Listening], e agent.Endpoint,
	serve agent.Command[agent.ID, agent.None],
) *listener {
	t.Helper()
	ln := listen.Call(t, p, e)
	serve.Call(t, p, ln.ID)
	return &listener{p: p, id: ln.ID, port: netip.MustParseAddrPort(ln.Address).Port()}
}

func (p *process) listen(t *testing.T, e agent.Endpoint) *listener {
	t.Helper()
	return p.listenWith(t, agent.Listen, e, agent.AcceptAll)
}

func (p *process) listenPlain(t *testing.T, e agent.Endpoint) *listener {
	t.Helper()
	return p.listenWith(t, agent.ListenPlain, e, agent.AcceptAll)
}

// at returns the endpoint that dials l at one of its host's addresses. With no
// transports given, it has the default settings.
func (l *listener) at(host netip.Addr, only ...sdp.Transport) agent.Endpoint {
	return agent.Endpoint{Network: "tcp", Address: netip.AddrPortFrom(host, l.port).String(), Transports: only, Any: true}
}

func (l *listener) close(t *testing.T) { agent.CloseListener.Call(t, l.p, l.id) }

func (l *listener) requireNoStrays(t *testing.T) {
	t.Helper()
	require.Equal(t, l.expected, agent.Accepted.Call(t, l.p, l.id), "connections that the server saw")
}

// A conn is the tests' handle on one end of a connection.
type conn struct {
	agent.Conn
	p *process
}

// A link is both ends of a connection, and how its dial went.
type link struct {
	client, server conn
	dial           agent.Span
}

// dial requires success, and that this is the listener's very next connection.
func (p *process) dial(t *testing.T, l *listener, e agent.Endpoint) link {
	t.Helper()
	return p.dialWith(t, agent.Dial, l, e)
}

func (p *process) dialWith(t *testing.T, dial agent.Command[agent.Endpoint, agent.Conn], l *listener, e agent.Endpoint) link {
	t.Helper()
	d := dial.Start(p, e).Wait(t)
	accepted := agent.Accept.Call(t, l.p, l.id)
	l.expected++
	require.Equal(t, d.Value.Transport, accepted.Transport, "the two ends' transports")
	require.Equal(t, d.Value.Local, accepted.Remote, "the server accepted another connection")
	require.Equal(t, e.Address, accepted.Local.String())
	return link{conn{d.Value, p}, conn{accepted, l.p}, d.Span}
}

// connect dials with the default settings, and requires a transport.
func (p *process) connect(t *testing.T, l *listener, host netip.Addr, want sdp.Transport) link {
	t.Helper()
	k := p.dial(t, l, l.at(host))
	k.requireTransport(t, want)
	return k
}

func (k link) requireTransport(t *testing.T, want sdp.Transport) {
	t.Helper()
	require.Equal(t, want.String(), k.client.Transport, "after %v, with the fallbacks %q", k.dial.Took(), k.client.Fallbacks)
}

func (k link) requireFallback(t *testing.T, reason string) {
	t.Helper()
	k.requireTransport(t, sdp.TCP)
	require.Equal(t, []string{reason}, k.client.Fallbacks)
}

// connectAfresh is connect on rdma, to a host that may not have answered lately.
// A guest that is short of processor time can take longer than unknownHostTimeout
// to answer. Only then may the dial get TCP, and a later dial must get rdma.
func (p *process) connectAfresh(t *testing.T, l *listener, host netip.Addr) link {
	t.Helper()
	k := p.dial(t, l, l.at(host))
	t.Logf("a dial to %v got %s in %v", host, k.client.Transport, k.dial.Took())
	if k.client.Transport == sdp.RDMA.String() {
		return k
	}
	k.requireFallback(t, "no-answer")
	require.GreaterOrEqual(t, k.dial.Took(), unknownHostTimeout)
	return p.awaitRDMA(t, l, host)
}

// awaitRDMA dials with the default settings until it gets rdma.
func (p *process) awaitRDMA(t *testing.T, l *listener, host netip.Addr) (k link) {
	t.Helper()
	// A silent host may be probed only once a minute, so this waits longer than usual.
	require.NoError(t, testkit.Poll(2*testkit.Timeout, func() error {
		k = p.dial(t, l, l.at(host))
		if k.client.Transport == sdp.RDMA.String() {
			return nil
		}
		k.requireFallback(t, "no-answer")
		k.close(t)
		return errors.New("dials still get tcp")
	}))
	return k
}

// meet dials over RDMA alone, so that p learns that the server's host answers at
// these addresses, and later waits for it for knownHostTimeout.
func (p *process) meet(t *testing.T, server *process, hosts ...netip.Addr) {
	t.Helper()
	l := server.listen(t, anywhere)
	for _, host := range hosts {
		k := p.dial(t, l, l.at(host, sdp.RDMA))
		k.requireTransport(t, sdp.RDMA)
		k.close(t)
	}
	l.close(t)
}

func (p *process) requireRefused(t *testing.T, e agent.Endpoint) {
	t.Helper()
	d := agent.Dial.Start(p, e).Reply(t)
	require.Equal(t, syscall.ECONNREFUSED, d.Errno, "dialling %+v gave %q %s", e, d.Err, d.Value.Transport)
}

func (c conn) send(n int64, then agent.Sequel) transfer {
	return agent.Send.Start(c.p, agent.Transfer{Conn: c.ID, Bytes: n, Then: then})
}

func (c conn) receive(n int64) transfer {
	return agent.Receive.Start(c.p, agent.Transfer{Conn: c.ID, Bytes: n})
}

func (c conn) close(t *testing.T) time.Duration {
	t.Helper()
	return agent.Close.Start(c.p, c.ID).Wait(t).Took()
}

func (c conn) setKeepAlive(t *testing.T, config net.KeepAliveConfig) agent.Span {
	t.Helper()
	return agent.SetKeepAlive.Start(c.p, agent.KeepAlive{Conn: c.ID, Config: config}).Wait(t).Span
}

func (k link) close(t *testing.T) {
	t.Helper()
	k.client.close(t)
	k.server.close(t)
}

// flood starts an endless stream, and returns once it is well under way.
func flood(t *testing.T, from, to conn) (writing, reading transfer) {
	t.Helper()
	writing, reading = from.send(agent.Forever, agent.StayOpen), to.receive(agent.Forever)
	testkit.Eventually(t, "the stream flows", func() bool {
		for _, side := range []transfer{writing, reading} {
			if side.Done() {
				t.Fatalf("the stream ended before any fault: %+v", side.Reply(t))
			}
		}
		return agent.Progress.Call(t, to.p, to.ID).Received >= mib
	})
	return writing, reading
}

// exchange sends n bytes each way at once, each followed by a clean EOF.
func (k link) exchange(t *testing.T, n int64) time.Duration {
	t.Helper()
	up, down := k.server.receive(agent.Forever), k.client.receive(agent.Forever)
	for _, writing := range []transfer{k.client.send(n, agent.CloseWrite), k.server.send(n, agent.CloseWrite)} {
		writing.Wait(t)
	}
	return max(requireWhole(t, up, n).Took(), requireWhole(t, down, n).Took())
}

// requireWhole requires exactly n bytes, and then EOF.
func requireWhole(t *testing.T, reading transfer, n int64) agent.Reply[int64] {
	t.Helper()
	o := reading.Reply(t)
	require.True(t, o.EOF, "after %d of %d bytes: %s", o.Value, n, o.Err)
	require.Equal(t, n, o.Value)
	return o
}

// requireFailure requires one of the allowed errors. Neither EOF nor a wrong byte
// has an errno, so a reader that passes has read only correct bytes.
func requireFailure(t *testing.T, p transfer, allowed ...syscall.Errno) agent.Reply[int64] {
	t.Helper()
	o := p.Reply(t)
	require.Contains(t, allowed, o.Errno, "after %d bytes: %q", o.Value, o.Err)
	return o
}

func requireBetween(t *testing.T, what string, d, least, most time.Duration) {
	t.Helper()
	t.Logf("%s: %v", what, d.Round(time.Millisecond))
	require.GreaterOrEqual(t, d, least, what)
	require.Less(t, d, most, what)
}

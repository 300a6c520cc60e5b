package twohosts

import (
	"fmt"
	"net/netip"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A library is what a program listens and dials with.
type library struct {
	name   string
	listen agent.Command[agent.Endpoint, agent.Listening]
	dial   agent.Command[agent.Endpoint, agent.Conn]
}

// Package net is the control: it meets the same faults, and shows what is right.
var (
	control   = library{"net", agent.ListenPlain, agent.DialPlain}
	ours      = library{"sdp", agent.Listen, agent.Dial}
	libraries = []library{control, ours}
)

// gets returns the transport that the library should get where sdp should get fast.
func (lib library) gets(fast sdp.Transport) sdp.Transport {
	if lib == control {
		return sdp.TCP
	}
	return fast
}

// eachLibrary runs a subtest for the control, and then one for sdp.
func eachLibrary(t *testing.T, test func(*testing.T, library)) {
	for _, lib := range libraries {
		t.Run(lib.name, func(t *testing.T) { test(t, lib) })
	}
}

// A service is a server on a and its client on b. The server has an address of its
// own, so that faults for that address leave other tests alone.
type service struct {
	*pair
	host           netip.Addr
	server, client *process
	removeAddress  func()
}

// spawnLogging starts an agent that logs, with further settings of the form NAME=value.
func (g *guest) spawnLogging(t *testing.T, settings ...string) *process {
	return g.spawn(t, append([]string{"env", "SDP_LOG=info"}, settings...)...)
}

// newService starts a service in the subnet of like. Its client has met its server.
func (p *pair) newService(t *testing.T, like netip.Addr, settings ...string) *service {
	s := &service{pair: p, host: p.newAddress(like)}
	s.removeAddress = p.a.addAddress(t, s.host)
	s.server, s.client = p.a.spawnLogging(t, settings...), p.b.spawnLogging(t, settings...)
	s.client.meet(t, s.server, s.host)
	return s
}

func (s *service) ends() []*process { return []*process{s.client, s.server} }

func (lib library) listenOn(t *testing.T, server *process, e agent.Endpoint) *listener {
	t.Helper()
	return server.listenWith(t, lib.listen, e, agent.AcceptAll)
}

// open makes n connections, which must be on rdma unless they are the control's. It
// closes their listener, which they must be able to do without.
func (s *service) open(t *testing.T, lib library, n int) (links []link) {
	t.Helper()
	l := lib.listenOn(t, s.server, anywhere)
	for range n {
		k := s.client.dialWith(t, lib.dial, l, l.at(s.host))
		k.requireTransport(t, lib.gets(sdp.RDMA))
		links = append(links, k)
	}
	l.requireNoStrays(t)
	l.close(t)
	return links
}

func closeAll(t *testing.T, links []link) {
	t.Helper()
	var closing []agent.Pending[agent.None]
	for _, k := range links {
		closing = append(closing, agent.Close.Start(k.client.p, k.client.ID), agent.Close.Start(k.server.p, k.server.ID))
	}
	for _, c := range closing {
		c.Wait(t)
	}
}

var transportsOf = agent.Define("TransportsOf", func(ids []agent.ID) (map[sdp.Transport]int, error) {
	counts := map[sdp.Transport]int{}
	for _, id := range ids {
		counts[sdp.TransportOf(agent.FlowOf(id).Conn)]++
	}
	return counts, nil
})

// transports counts the ends of links by the transport that they use now.
func transports(t *testing.T, links ...link) map[sdp.Transport]int {
	t.Helper()
	ids := map[*process][]agent.ID{}
	for _, k := range links {
		for _, c := range []conn{k.client, k.server} {
			ids[c.p] = append(ids[c.p], c.ID)
		}
	}
	counts := map[sdp.Transport]int{}
	for p := range ids {
		for transport, n := range transportsOf.Call(t, p, ids[p]) {
			counts[transport] += n
		}
	}
	return counts
}

// awaitTransport waits until both ends of all the links use a transport.
func awaitTransport(t *testing.T, want sdp.Transport, links ...link) {
	t.Helper()
	testkit.EventuallyNoError(t, func() error {
		if now := transports(t, links...); now[want] != 2*len(links) {
			return fmt.Errorf("the ends should all be on %v, and are on %v", want, now)
		}
		return nil
	})
}

var readStats = agent.Define("ReadStats", func(agent.None) (sdp.Stats, error) { return sdp.ReadStats(), nil })

func (p *process) stats(t *testing.T) sdp.Stats {
	t.Helper()
	return readStats.Call(t, p, agent.None{})
}

func sum(counts map[string]uint64) (n int) {
	for _, count := range counts {
		n += int(count)
	}
	return n
}

// moves returns how often the process's connections have moved to TCP, and back.
func (p *process) moves(t *testing.T) (away, back int) {
	t.Helper()
	moves := p.stats(t).Moves
	back = int(moves["restored"])
	return sum(moves) - back, back
}

// requireReturned requires that each end has counted at least n moves to TCP, and a
// move back for every one.
func (s *service) requireReturned(t *testing.T, n int) {
	t.Helper()
	for _, end := range s.ends() {
		t.Logf("moves: %v", end.stats(t).Moves)
		away, back := end.moves(t)
		require.GreaterOrEqual(t, away, n, "moves to TCP")
		require.Equal(t, away, back, "moves back")
	}
}

func (s *service) requireNoMoves(t *testing.T) {
	t.Helper()
	for _, end := range s.ends() {
		require.Empty(t, end.stats(t).Moves)
	}
}

// requireLogged ends the process, and requires that it logged each message with a reason.
func (p *process) requireLogged(t *testing.T, messages ...string) {
	t.Helper()
	p.kill(t)
	for _, message := range messages {
		require.Regexp(t, `msg="`+regexp.QuoteMeta(message)+`".* reason=\S`, p.output)
	}
}

package twohosts

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
	"github.com/sdpnet/sdpnet/sdp"
)

// These tests are of new connections, which must be on the fast transport whenever it can be had.

// convergeBound is the promised 2 s, and a margin for the commands that time it.
const convergeBound = 2*time.Second + time.Second

func (p *pair) testServerKilled(t *testing.T) {
	address := netip.AddrPortFrom(a4, 7300).String()
	server := p.a.spawn(t)
	clients := map[sdp.Transport]*process{sdp.RDMA: p.b.spawn(t), sdp.SharedMemory: p.a.spawn(t)}
	clients[sdp.RDMA].meet(t, server, a4)
	for _, client := range clients {
		keepDialling.Call(t, client, address)
	}
	for range 1 + form(20, 4) {
		server.kill(t)
		server = p.a.spawn(t)
		greet.Call(t, server, Greeter{Address: ":7300"})
		for _, client := range clients {
			awaitGreetings.Call(t, client, 20)
		}
	}
	for want, client := range clients {
		tally := stopDialling.Call(t, client, agent.None{})
		t.Logf("%v: %+v, with the fallbacks %v", want, tally, client.stats(t).Fallbacks)
		require.Equal(t, map[sdp.Transport]int{want: tally.AfterListen[want]}, tally.AfterListen)
		require.GreaterOrEqual(t, 100*tally.All[want], 95*(tally.All[want]+tally.All[sdp.TCP]))
	}
}

// awaitGreeted dials until it gets the transport, and returns how long that took.
func (p *process) awaitGreeted(t *testing.T, address string, want sdp.Transport) time.Duration {
	t.Helper()
	start := time.Now()
	testkit.Eventually(t, "a dial to get "+want.String(), func() bool {
		c := agent.Dial.Call(t, p, agent.Endpoint{Network: "tcp", Address: address})
		agent.Close.Call(t, p, c.ID)
		return c.Transport == want.String()
	})
	return time.Since(start)
}

func (p *pair) testDeviceComesLater(t *testing.T) {
	restore := p.a.removeDevice(t)
	servers, client := map[string]*process{":7301": p.a.spawn(t), a4.String() + ":7302": p.a.spawn(t)}, p.b.spawn(t)
	for address, server := range servers {
		greet.Call(t, server, Greeter{Address: address})
		require.Contains(t, lacks.Start(server, sdp.RDMA).Reply(t).Err, "no RDMA device")
	}
	client.awaitGreeted(t, a4.String()+":7301", sdp.TCP)

	restore()
	var waits []agent.Pending[agent.None]
	for _, server := range servers {
		waits = append(waits, awaitServing.Start(server, sdp.RDMA))
	}
	for _, wait := range waits {
		requireBetween(t, "a listener had rdma", wait.Wait(t).Took(), 0, convergeBound)
	}
	requireBetween(t, "a client that had found the host silent had rdma", client.awaitGreeted(t, a4.String()+":7301", sdp.RDMA), 0, 15*time.Second)
	client.awaitGreeted(t, a4.String()+":7302", sdp.RDMA)
}

func (p *pair) testTakeover(t *testing.T) {
	s := p.newService(t, a4)
	g := Greeter{Address: netip.AddrPortFrom(s.host, 7303).String(), ReusePort: true}
	successor := p.a.spawn(t)
	greet.Call(t, s.server, g)
	greet.Call(t, successor, g)
	clients := map[sdp.Transport]*process{sdp.RDMA: s.client, sdp.SharedMemory: p.a.spawn(t)}
	for want := range clients {
		require.Equal(t, syscall.EADDRINUSE, lacks.Start(successor, want).Reply(t).Errno)
	}
	s.server.kill(t)
	for want, client := range clients {
		requireBetween(t, "the successor had "+want.String(), awaitServing.Start(successor, want).Wait(t).Took(), 0, convergeBound)
		require.Equal(t, want.String(), agent.Dial.Call(t, client, agent.Endpoint{Network: "tcp", Address: g.Address}).Transport)
	}
}

func (p *pair) testSilentHost(t *testing.T) {
	const timeout = 4 * time.Second
	s := p.newService(t, a4)
	l := s.server.listen(t, anywhere)
	mend := s.drop(t, guests.RoCE, p.a)
	slow := 0
	for range 10 {
		k := s.client.dial(t, l, within(timeout, l.at(s.host)))
		k.requireFallback(t, "no-answer")
		if k.dial.Took() >= timeout/2 {
			slow++
		}
	}
	require.Contains(t, []int{1, 2}, slow)
	stats := s.client.stats(t)
	require.EqualValues(t, slow, stats.DialWaits)
	require.GreaterOrEqual(t, stats.DialWaitTime, time.Duration(slow)*timeout/3)

	mend()
	start := time.Now()
	s.client.awaitRDMA(t, l, s.host)
	requireBetween(t, "the host was used again", time.Since(start), 0, 8*time.Second)
}

func (p *pair) testDialWait(t *testing.T) {
	s := p.newService(t, a4)
	l, outage := s.server.listen(t, anywhere), form(15*time.Second, 7*time.Second)
	patient, hasty := p.b.spawnLogging(t, "SDP_DIAL_WAIT=60s"), p.b.spawnLogging(t)
	mend := s.drop(t, guests.RoCE, p.a)
	waiting := agent.Dial.Start(patient, l.at(s.host))
	hasty.dial(t, l, l.at(s.host)).requireFallback(t, "no-answer")
	require.EqualValues(t, 1, hasty.stats(t).DialWaits)
	time.Sleep(outage)
	require.False(t, waiting.Done())
	mend()
	require.Equal(t, sdp.RDMA.String(), waiting.Wait(t).Value.Transport)
}

// Each queue pair that a dial makes sends a request, which the device counts.
func (p *pair) testPlainServerIsCheap(t *testing.T) {
	server, client := p.a.spawn(t), p.b.spawn(t)
	client.meet(t, server, a4)
	l := server.listenPlain(t, anywhere)
	sent := func() (n int) {
		devices := guests.Query[map[string]json.RawMessage](t, p.b.Guest, "rdma -j statistic show link rxe0/1")
		_, err := fmt.Sscan(string(devices[0]["sent_pkts"]), &n)
		require.NoError(t, err)
		return n
	}
	const dials = 40
	before, start := sent(), time.Now()
	for range dials {
		k := agent.Dial.Call(t, client, l.at(a4))
		require.Equal(t, []string{"no-listener"}, k.Fallbacks)
	}
	requests, seconds := sent()-before, int(time.Since(start).Seconds())+1
	t.Logf("%d dials in %d s sent %d requests", dials, seconds, requests)
	require.Positive(t, requests)
	require.LessOrEqual(t, requests, min(2+2*seconds, dials/2))
}

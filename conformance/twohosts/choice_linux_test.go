package twohosts

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A dial waits at least this long for an answer over RDMA from a new host, and from one that
// has answered.
const (
	unknownHostTimeout = 250 * time.Millisecond
	knownHostTimeout   = 5 * time.Second
)

func (p *pair) testBothUseSDP(t *testing.T) {
	l, client := p.a.spawn(t).listen(t, anywhere), p.b.spawn(t)
	for _, host := range []netip.Addr{a4, a6} {
		client.connectAfresh(t, l, host).exchange(t, mib)
		t.Logf("the next got rdma in %v", client.connect(t, l, host, sdp.RDMA).dial.Took())
	}
	l.requireNoStrays(t)
}

func (p *pair) testPlainServer(t *testing.T) {
	server, client := p.a.spawn(t), p.b.spawn(t)
	client.meet(t, server, a4, a6)
	for _, host := range []netip.Addr{a4, a6} {
		for _, serverFirst := range []bool{false, true} {
			l := server.listenPlain(t, anywhere)
			k := client.dial(t, l, l.at(host))
			k.requireFallback(t, "no-listener")
			t.Logf("%v: tcp in %v", host, k.dial.Took())

			first, second := k.client, k.server
			if serverFirst {
				first, second = second, first
			}
			for _, turn := range [][2]conn{{first, second}, {second, first}} {
				turn[0].send(1000, agent.CloseWrite).Wait(t)
				requireWhole(t, turn[1].receive(agent.Forever), 1000)
			}
			l.requireNoStrays(t)
		}
	}
}

func (p *pair) testListenAddress(t *testing.T) {
	second4, second6 := netip.MustParseAddr("192.0.2.11"), netip.MustParseAddr("2001:db8::11")
	loop4, loop6 := netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()
	// An address that is deprecated is never chosen as a source.
	for _, prefix := range []string{second4.String() + "/24", second6.String() + "/64"} {
		p.a.Run(t, "ip address add "+prefix+" dev eth0 preferred_lft 0")
		t.Cleanup(func() { p.a.Run(t, "ip address del "+prefix+" dev eth0") })
	}
	server, local, remote := p.a.spawn(t), p.a.spawn(t), p.b.spawn(t)
	all := []netip.Addr{a4, second4, loop4, a6, second6, loop6}

	for _, c := range []struct {
		network, address string
		serves           []netip.Addr
	}{
		{"tcp", ":0", all}, // This shows that every address can be reached.
		{"tcp", "127.0.0.1:0", []netip.Addr{loop4}},
		{"tcp", "[::1]:0", []netip.Addr{loop6}},
		{"tcp", netip.AddrPortFrom(a4, 0).String(), []netip.Addr{a4}},
		{"tcp", netip.AddrPortFrom(a6, 0).String(), []netip.Addr{a6}},
		{"tcp4", ":0", []netip.Addr{a4, second4, loop4}},
		{"tcp6", ":0", []netip.Addr{a6, second6, loop6}},
	} {
		t.Run(c.network+" "+c.address, func(t *testing.T) {
			l := server.listen(t, agent.Endpoint{Network: c.network, Address: c.address})
			try := func(from *process, host netip.Addr, only sdp.Transport, served bool) {
				e := l.at(host, only)
				if served {
					from.dial(t, l, e).requireTransport(t, only)
				} else {
					from.requireRefused(t, e)
				}
			}
			for _, host := range all {
				served := slices.Contains(c.serves, host)
				try(local, host, sdp.SharedMemory, served)
				if host.IsLoopback() {
					try(local, host, sdp.TCP, served)
					continue
				}
				try(remote, host, sdp.SharedMemory, false)
				for _, only := range []sdp.Transport{sdp.RDMA, sdp.Rsocket, sdp.TCP} {
					try(remote, host, only, served)
				}
				if !served {
					remote.requireRefused(t, l.at(host))
				}
			}
			l.requireNoStrays(t)
		})
	}
}

// testSamePortHere dials the other host while this one listens on the same port.
func (p *pair) testSamePortHere(t *testing.T) {
	server, client := p.a.spawn(t), p.b.spawn(t)
	client.meet(t, server, a4, a6)
	e := agent.Endpoint{Network: "tcp", Address: ":7000"}
	here := client.listen(t, e)

	for _, want := range []sdp.Transport{sdp.RDMA, sdp.TCP} {
		listen := server.listen
		if want == sdp.TCP {
			listen = server.listenPlain
		}
		there := listen(t, e)
		client.connect(t, there, a4, want).exchange(t, 1000)
		client.connect(t, there, a6, want).exchange(t, 1000)
		there.close(t)
	}
	client.requireRefused(t, here.at(a4))
	client.requireRefused(t, here.at(a6))

	client.connect(t, here, b4, sdp.SharedMemory)
	client.connect(t, here, b6, sdp.SharedMemory)
	here.requireNoStrays(t)
}

func within(timeout time.Duration, e agent.Endpoint) agent.Endpoint {
	e.DialTimeout = timeout
	return e
}

func (p *pair) testDeviceGone(t *testing.T) {
	server, known, fresh := p.a.spawn(t), p.b.spawn(t), p.b.spawn(t)
	l := server.listen(t, anywhere)
	bound := server.listen(t, agent.Endpoint{Network: "tcp", Address: netip.AddrPortFrom(a4, 0).String()})
	known.meet(t, server, a4, a6)
	restore := p.a.removeDevice(t)

	fallBack := func(client *process, e agent.Endpoint) time.Duration {
		t.Helper()
		k := client.dial(t, l, e)
		k.requireFallback(t, "no-answer")
		k.exchange(t, 1000)
		return k.dial.Took()
	}
	const deadline = 4 * time.Second // less than knownHostTimeout
	requireBetween(t, "a dial with a deadline of 4 s, to a host that has lately answered",
		fallBack(known, within(deadline, l.at(a6))), 0, deadline)
	requireBetween(t, "the first dial to a host that has lately answered",
		fallBack(known, l.at(a4)), knownHostTimeout, 4*knownHostTimeout)
	// Open the device first, so that the time this takes is not counted below.
	fresh.meet(t, fresh, b4)
	for _, host := range []netip.Addr{a4, a6} {
		requireBetween(t, "the first dial to a new host", fallBack(fresh, l.at(host)), unknownHostTimeout, knownHostTimeout)
	}
	for _, client := range []*process{known, fresh} {
		var later []time.Duration
		for range 5 {
			later = append(later, fallBack(client, l.at(a4)))
		}
		t.Logf("later dials: %v", later)
		slices.Sort(later)
		require.Less(t, later[len(later)/2], unknownHostTimeout, "later dials must not wait for RDMA")
	}

	const limit = 2 * time.Second
	o := agent.Dial.Start(fresh, within(limit, l.at(a4, sdp.RDMA))).Reply(t)
	require.True(t, o.Timeout, o.Err)
	require.Contains(t, o.Err, "no answer over RDMA")
	requireBetween(t, o.Err, o.Took(), limit, 10*limit)

	// Dials now skip RDMA for this host, so only a background probe can restore it.
	restore()
	start := time.Now()
	for _, client := range []*process{known, fresh} {
		for _, host := range []netip.Addr{a4, a6} {
			client.awaitRDMA(t, l, host).exchange(t, 1000)
		}
	}
	t.Logf("all dials were back on rdma %v after the device", time.Since(start))
	known.connect(t, bound, a4, sdp.RDMA).exchange(t, 1000)
	l.requireNoStrays(t)
	bound.requireNoStrays(t)
}

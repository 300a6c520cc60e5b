package twohosts

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// How long a dial waits for a new host, and for one that has lately answered.
const (
	firstPatience = 500 * time.Millisecond
	knownPatience = 5 * time.Second
)

func (p *pair) testBothOurs(t *testing.T) {
	l, client := p.a.spawn(t).listenAnywhere(t), p.b.spawn(t)
	for _, host := range []netip.Addr{a4, a6} {
		client.connectAfresh(t, l, host).exchange(t, mib)
		t.Logf("the next got rdma in %v", client.connect(t, l, host, sdp.RDMA).dial.took())
	}
	l.requireNoStrays(t)
}

func (p *pair) testPlainServer(t *testing.T) {
	server, client := p.a.spawn(t), p.b.spawn(t)
	client.meet(t, server, a4, a6)
	for _, host := range []netip.Addr{a4, a6} {
		for _, serverFirst := range []bool{false, true} {
			l := server.listen(t, ListenOrder{Network: "tcp", Address: ":0", Plain: true})
			k := client.dial(t, l, DialOrder{Address: l.at(host)})
			k.requireFallback(t, "no-listener")
			t.Logf("%v: tcp in %v", host, k.dial.took())

			first, second := k.client, k.server
			if serverFirst {
				first, second = second, first
			}
			for _, turn := range [][2]conn{{first, second}, {second, first}} {
				require.Empty(t, turn[0].send(1000, closeWrite).wait(t).Err)
				requireWhole(t, turn[1].receive(forever), 1000)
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
		p.a.run(t, "ip address add "+prefix+" dev eth0 preferred_lft 0")
		t.Cleanup(func() { p.a.run(t, "ip address del "+prefix+" dev eth0") })
	}
	server, local, remote := p.a.spawn(t), p.a.spawn(t), p.b.spawn(t)
	all := []netip.Addr{a4, second4, loop4, a6, second6, loop6}

	for _, c := range []struct {
		network, address string
		serves           []netip.Addr
	}{
		{"tcp", ":0", all}, // which shows that each refusal below is the listener's doing
		{"tcp", "127.0.0.1:0", []netip.Addr{loop4}},
		{"tcp", "[::1]:0", []netip.Addr{loop6}},
		{"tcp", netip.AddrPortFrom(a4, 0).String(), []netip.Addr{a4}},
		{"tcp", netip.AddrPortFrom(a6, 0).String(), []netip.Addr{a6}},
		{"tcp4", ":0", []netip.Addr{a4, second4, loop4}},
		{"tcp6", ":0", []netip.Addr{a6, second6, loop6}},
	} {
		t.Run(c.network+" "+c.address, func(t *testing.T) {
			l := server.listen(t, ListenOrder{Network: c.network, Address: c.address})
			try := func(from *process, host netip.Addr, only sdp.Transport, served bool) {
				order := DialOrder{Address: l.at(host), Transports: []sdp.Transport{only}}
				if served {
					from.dial(t, l, order).requireTransport(t, only)
				} else {
					from.requireRefused(t, order)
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
					remote.requireRefused(t, DialOrder{Address: l.at(host)})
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
	order := ListenOrder{Network: "tcp", Address: ":7000"}
	here := client.listen(t, order)

	for _, want := range []sdp.Transport{sdp.RDMA, sdp.TCP} {
		order.Plain = want == sdp.TCP
		there := server.listen(t, order)
		client.connect(t, there, a4, want).exchange(t, 1000)
		client.connect(t, there, a6, want).exchange(t, 1000)
		there.close(t)
	}
	client.requireRefused(t, DialOrder{Address: here.at(a4)})
	client.requireRefused(t, DialOrder{Address: here.at(a6)})

	client.connect(t, here, b4, sdp.SharedMemory)
	client.connect(t, here, b6, sdp.SharedMemory)
	here.requireNoStrays(t)
}

func (p *pair) testDeviceGone(t *testing.T) {
	server, known, stranger := p.a.spawn(t), p.b.spawn(t), p.b.spawn(t)
	l := server.listenAnywhere(t)
	bound := server.listen(t, ListenOrder{Network: "tcp", Address: netip.AddrPortFrom(a4, 0).String()})
	known.meet(t, server, a4, a6)
	restore := p.a.removeDevice(t)

	fallBack := func(client *process, order DialOrder) time.Duration {
		t.Helper()
		k := client.dial(t, l, order)
		k.requireFallback(t, "no-answer")
		k.exchange(t, 1000)
		return k.dial.took()
	}
	const deadline = 4 * time.Second // less than the dial would like to wait
	requireBetween(t, "a dial with a deadline of 4 s, to a host that has lately answered",
		fallBack(known, DialOrder{Address: l.at(a6), Timeout: deadline}), 0, deadline)
	requireBetween(t, "the first dial to a host that has lately answered",
		fallBack(known, DialOrder{Address: l.at(a4)}), knownPatience, 4*knownPatience)
	// Starting RDMA in a new process takes time that isn't the peer's.
	stranger.meet(t, stranger, b4)
	for _, host := range []netip.Addr{a4, a6} {
		requireBetween(t, "the first dial to a new host", fallBack(stranger, DialOrder{Address: l.at(host)}), firstPatience, knownPatience)
	}
	for _, client := range []*process{known, stranger} {
		var later []time.Duration
		for range 5 {
			later = append(later, fallBack(client, DialOrder{Address: l.at(a4)}))
		}
		t.Logf("later dials: %v", later)
		slices.Sort(later)
		require.Less(t, later[len(later)/2], firstPatience, "later dials must not wait for RDMA")
	}

	const limit = 2 * time.Second
	o := call[Dialed](t, stranger, "Dial", DialOrder{Address: l.at(a4), Transports: []sdp.Transport{sdp.RDMA}, Timeout: limit}).Outcome
	require.True(t, o.Timeout, o.Err)
	require.Contains(t, o.Err, "no answer over RDMA")
	requireBetween(t, o.Err, o.took(), limit, 10*limit)

	// Dials pass a silent host over, so only a probe can bring these back.
	restore()
	start := time.Now()
	for _, client := range []*process{known, stranger} {
		for _, host := range []netip.Addr{a4, a6} {
			client.awaitRDMA(t, l, host).exchange(t, 1000)
		}
	}
	t.Logf("all dials were back on rdma %v after the device", time.Since(start))
	known.connect(t, bound, a4, sdp.RDMA).exchange(t, 1000)
	l.requireNoStrays(t)
	bound.requireNoStrays(t)
}

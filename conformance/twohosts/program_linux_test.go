package twohosts

import (
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

func onPort(port uint16) agent.Endpoint {
	return agent.Endpoint{Network: "tcp", Address: fmt.Sprint(":", port)}
}

// testSameProgram has cases in which RDMA or shared memory leads somewhere else than
// TCP does. Each has a service of its own, since a failed proof is remembered.
func (p *pair) testSameProgram(t *testing.T) {
	t.Run("RDMAPortTaken", p.testRDMAPortTaken)
	t.Run("ServiceAddress", p.testServiceAddress)
	t.Run("Firewall", p.testFirewall)
	t.Run("NAT", p.testNAT)
}

// reach dials e, and requires that l gets that connection, on TCP, and nothing but
// the bytes that are written to it. Addresses may be translated on the way.
func (p *process) reach(t *testing.T, lib library, e agent.Endpoint, l *listener) link {
	t.Helper()
	d := lib.dial.Start(p, e).Wait(t)
	k := link{client: conn{d.Value, p}, dial: d.Span}
	k.requireTransport(t, sdp.TCP)
	if lib == ours {
		k.requireFallback(t, "unproven")
	}
	k.server = conn{agent.Accept.Call(t, l.p, l.id), l.p}
	l.expected++
	require.Equal(t, sdp.TCP.String(), k.server.Transport)
	k.exchange(t, fewBytes)
	l.requireNoStrays(t)
	return k
}

// requireFailedProofs requires that the process counts n more while do runs.
func (p *process) requireFailedProofs(t *testing.T, n int, do func()) {
	t.Helper()
	before := sum(p.stats(t).FailedProofs)
	do()
	after := p.stats(t).FailedProofs
	require.Equal(t, before+n, sum(after), "failed proofs: %v", after)
}

// testRDMAPortTaken has another user listen with rsockets on a plain server's port.
func (p *pair) testRDMAPortTaken(t *testing.T) {
	const port = 7100
	s := p.newService(t, a4)
	l := s.server.listenPlain(t, onPort(port))
	p.a.Spawn(t, "unprivileged", "rstream", "-T", "b", "-S", "64", "-b", s.host.String(), "-p", fmt.Sprint(port))
	testkit.Eventually(t, "rstream to listen", func() bool {
		return strings.Contains(p.a.Run(t, "rdma res show cm_id state LISTEN").Value, l.at(s.host).Address)
	})
	eachLibrary(t, func(t *testing.T, lib library) { s.client.reach(t, lib, l.at(s.host), l) })
	require.Equal(t, 1, sum(s.client.stats(t).FailedProofs))

	// rstream takes one connection in its life, so this shows that it has had none.
	require.Equal(t, sdp.Rsocket.String(), agent.Dial.Call(t, s.client, l.at(s.host, sdp.Rsocket)).Transport)
	l.requireNoStrays(t)
	s.client.requireLogged(t, "sdp: proof failed")
}

// testServiceAddress balances a local address to another host, as kube-proxy does.
func (p *pair) testServiceAddress(t *testing.T) {
	neighbour := p.b.spawn(t)
	s, virtual := p.newService(t, a4), p.newAddress(a4)
	p.b.Change(t, "ip link add services type dummy", "ip link del services")
	p.b.Run(t, fmt.Sprintf("ip address add %v/32 dev services", virtual))
	eachLibrary(t, func(t *testing.T, lib library) {
		backend := lib.listenOn(t, s.server, anywhere)
		unrelated := lib.listenOn(t, neighbour, onPort(8080))
		defer unrelated.close(t)
		e := unrelated.at(virtual)
		p.b.Change(t, "ipvsadm -A -s rr -t "+e.Address, "ipvsadm -D -t "+e.Address)
		p.b.Run(t, fmt.Sprintf("ipvsadm -a -t %s -r %s -m", e.Address, backend.at(s.host).Address))
		s.client.reach(t, lib, e, backend)
		unrelated.requireNoStrays(t)
		// The unrelated program can be had, at an address that leads to it.
		s.client.dialWith(t, lib.dial, unrelated, unrelated.at(b4)).requireTransport(t, lib.gets(sdp.SharedMemory))
	})
	require.Equal(t, 1, sum(s.client.stats(t).FailedProofs))
}

func (p *pair) testFirewall(t *testing.T) {
	s := p.newService(t, a4)
	for _, c := range []struct {
		name          string
		at            *guest
		hook, verdict string
		errno         syscall.Errno // or 0 for a timeout
	}{
		{"drop", p.a, "input", "drop", 0},
		{"reset", p.a, "input", "reject with tcp reset", syscall.ECONNREFUSED},
		{"prohibit", p.a, "input", "reject with icmpx admin-prohibited", syscall.EHOSTUNREACH},
		{"at the client", p.b, "output", "reject with tcp reset", syscall.ECONNREFUSED},
	} {
		t.Run(c.name, func(t *testing.T) {
			l := s.server.listen(t, anywhere)
			open := c.at.Nft(t, "filter hook "+c.hook, fmt.Sprintf("ip daddr %v tcp dport %d %s", s.host, l.port, c.verdict))
			limit := testkit.Timeout
			if c.errno == 0 {
				limit = 2 * time.Second
			}
			e := within(limit, l.at(s.host))
			dials := map[string]agent.Pending[agent.Conn]{
				"net":     agent.DialPlain.Start(s.client, e),
				"rdma":    agent.Dial.Start(s.client, e),
				"rsocket": agent.Dial.Start(s.client, e.With(sdp.Rsocket, sdp.TCP)),
			}
			if c.at == p.a {
				dials["net, locally"], dials["shm"] = agent.DialPlain.Start(s.server, e), agent.Dial.Start(s.server, e)
			}
			for name, dial := range dials {
				d := dial.Reply(t)
				require.Equal(t, c.errno, d.Errno, "%s gave %q %s", name, d.Err, d.Value.Transport)
				require.Equal(t, c.errno == 0, d.Timeout, "%s gave %q %s", name, d.Err, d.Value.Transport)
			}
			l.requireNoStrays(t)

			// Without the firewall, each of those dials gets the transport that it tried.
			open()
			awaitDial(t, s.client, l, l.at(s.host), sdp.RDMA)
			awaitDial(t, s.client, l, l.at(s.host, sdp.Rsocket, sdp.TCP), sdp.Rsocket)
			awaitDial(t, s.server, l, l.at(s.host), sdp.SharedMemory)
			l.requireNoStrays(t)
		})
	}
}

// awaitDial dials until the back-off after a failed proof is over.
func awaitDial(t *testing.T, client *process, l *listener, e agent.Endpoint, want sdp.Transport) {
	t.Helper()
	testkit.Eventually(t, "a dial to get "+want.String(), func() bool {
		k := client.dial(t, l, e)
		defer k.close(t)
		if k.client.Transport == want.String() {
			return true
		}
		k.requireFallback(t, "unproven")
		return false
	})
}

func (p *pair) testNAT(t *testing.T) {
	s, masked := p.newService(t, a4), p.newAddress(a4)
	p.b.addAddress(t, masked)
	for _, c := range []struct {
		name   string
		at     *guest
		hook   string
		source bool
	}{
		{"source, at the client", p.b, "postrouting", true},
		{"source, at the server", p.a, "input", true},
		{"destination, at the client", p.b, "output", false},
		{"destination, at the server", p.a, "prerouting", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			dialled := s.server.listen(t, anywhere)
			right, action := dialled, fmt.Sprint("snat ip to ", masked)
			if !c.source {
				right = s.server.listen(t, anywhere)
				action = "dnat ip to " + right.at(s.host).Address
			}
			c.at.Nft(t, "nat hook "+c.hook, fmt.Sprintf("ip daddr %v tcp dport %d %s", s.host, dialled.port, action))
			s.client.requireFailedProofs(t, 1, func() {
				eachLibrary(t, func(t *testing.T, lib library) {
					k := s.client.reach(t, lib, dialled.at(s.host), right)
					require.Equal(t, c.source, k.server.Remote.Addr() == masked, "the server's peer is %v", k.server.Remote)
				})
			})
			dialled.requireNoStrays(t)
		})
	}
}

// testFloatingAddress moves an address away from a host on which both ends run.
func (p *pair) testFloatingAddress(t *testing.T) {
	floating := p.newAddress(a4)
	remove := p.a.addAddress(t, floating)
	client, old, successor := p.a.spawnLogging(t), p.a.spawnLogging(t), p.b.spawnLogging(t)
	type conns struct {
		listener         *listener
		writing, waiting link // what the client is doing
		heard, reply     transfer
	}
	all := map[library]*conns{}
	for _, lib := range libraries {
		c := &conns{listener: lib.listenOn(t, old, onPort(uint16(7200+len(all))))}
		for _, k := range []*link{&c.writing, &c.waiting} {
			*k = client.dialWith(t, lib.dial, c.listener, c.listener.at(floating))
			k.requireTransport(t, lib.gets(sdp.SharedMemory))
			pass(t, k.client, k.server, fewBytes)
		}
		// TCP would take minutes to give up by itself.
		c.waiting.client.setKeepAlive(t, net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 3})
		c.heard, c.reply = c.writing.server.receive(1), c.waiting.client.receive(1)
		all[lib] = c
	}

	remove()
	p.b.addAddress(t, floating)
	for _, c := range all {
		c.writing.client.send(1, agent.StayOpen)
		c.waiting.server.send(1, agent.StayOpen)
	}
	eachLibrary(t, func(t *testing.T, lib library) {
		c := all[lib]
		failure := requireFailure(t, c.reply, syscall.ETIMEDOUT, syscall.ECONNRESET, syscall.ENETUNREACH)
		t.Logf("after %v: %s", failure.Took(), failure.Err)
		if c.heard.Done() {
			require.Zero(t, c.heard.Reply(t).Value, "bytes that the old server got")
		}

		client.meet(t, successor, floating)
		l := lib.listenOn(t, successor, onPort(c.listener.port))
		k := client.dialWith(t, lib.dial, l, l.at(floating))
		k.requireTransport(t, lib.gets(sdp.RDMA))
		k.exchange(t, fewBytes)
		c.listener.requireNoStrays(t)
	})
}

// testVerify shuts the TCP port, under each setting of SDP_VERIFY that changes the result.
func (p *pair) testVerify(t *testing.T) {
	host := p.newAddress(a4)
	p.a.addAddress(t, host)
	servers, clients := map[string]*process{}, map[string]*process{}
	for _, verify := range []string{"auto", "require", "off"} {
		servers[verify], clients[verify] = p.a.spawnLogging(t, "SDP_VERIFY="+verify), p.b.spawnLogging(t, "SDP_VERIFY="+verify)
	}
	onlyRDMA := []sdp.Transport{sdp.RDMA}
	for _, c := range []struct {
		client, server string
		transports     []sdp.Transport
		verdict        string
		connects       bool
	}{
		{"off", "off", nil, "drop", true},
		{"off", "auto", nil, "reject with tcp reset", true},
		{"off", "require", nil, "reject with tcp reset", false},
		{"require", "require", nil, "reject with tcp reset", false},
		{"auto", "auto", onlyRDMA, "drop", true},
		{"require", "auto", onlyRDMA, "reject with tcp reset", false},
		{"auto", "require", onlyRDMA, "reject with tcp reset", false},
	} {
		name := c.client + " to " + c.server
		if c.transports != nil {
			name += ", without tcp"
		}
		t.Run(name, func(t *testing.T) {
			client, server := clients[c.client], servers[c.server]
			client.meet(t, server, host)
			l := server.listen(t, anywhere)
			e := l.at(host, c.transports...)
			connect := func() {
				k := client.dial(t, l, e)
				k.requireTransport(t, sdp.RDMA)
				k.exchange(t, 100<<10)
				k.close(t)
			}
			connect()
			p.a.Nft(t, "filter hook input", fmt.Sprintf("ip daddr %v tcp dport %d %s", host, l.port, c.verdict))
			if c.connects {
				connect()
			} else {
				client.requireRefused(t, e)
			}
			l.requireNoStrays(t)
		})
	}
}

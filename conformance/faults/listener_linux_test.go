package faults

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

var (
	rdmaErr = agent.DefineAction("RDMAErr", func(id agent.ID) error {
		return agent.ListenerOf(id).Listener.(*sdp.Listener).TransportErr(sdp.RDMA)
	})
	setuid = agent.DefineAction("Setuid", syscall.Setuid)
)

// rdmaErr returns what TransportErr says of the agent's latest listener, or "" for nil.
func (p *process) rdmaErr() string { return rdmaErr.Start(p, agent.Latest).Reply(p.t).Err }

func (p *process) awaitRDMAErr(text string) {
	p.t.Helper()
	testkit.EventuallyNoError(p.t, func() error {
		got := p.rdmaErr()
		return unless(strings.Contains(got, text), "TransportErr gives %q", got)
	})
}

// awaitRDMA waits until the agent's latest listener has rdma, and serves e on it.
func (p *process) awaitRDMA(e agent.Endpoint) {
	p.t.Helper()
	start := time.Now()
	testkit.EventuallyNoError(p.t, func() error {
		got := p.rdmaErr()
		return unless(got == "", "TransportErr gives %q", got)
	})
	p.t.Log("back after", time.Since(start))
	testkit.EventuallyNoError(p.t, func() error { return echoOnce(p.t, e.With(sdp.RDMA)) })
}

// anyTransport is e for a listener that may lack its first transport.
func anyTransport(e agent.Endpoint) agent.Endpoint {
	e.Any = true
	return e
}

func TestAnIdleDefaultListenerNeverWakes(t *testing.T) {
	t.Parallel()
	notInShortGuestRun(t)
	namespace, err := os.Readlink("/proc/self/ns/user")
	testkit.Need(t, "the kernel's uevents", errors.Join(err, unless(namespace == "user:[4026531837]", "%s is not the initial namespace", namespace)))
	p := spawn(t)
	p.echo(agent.Endpoint{Network: "tcp", Address: ":0"})
	p.end().awaitSleep(t, 3*time.Second)
}

func TestAServerThatStartsBeforeItsDevice(t *testing.T) {
	needGuest(t)
	t.Cleanup(func() { addDevice(t, "rxe0", "eth0") })
	if !isolate(t) {
		return
	}
	earlier := spawn(t)
	wildcard := local(sdp.RDMA, sdp.TCP).At("")
	servers := map[*process]agent.Endpoint{earlier: earlier.echo(wildcard)}
	configure(t, "rdma link del rxe0")
	for _, e := range []agent.Endpoint{wildcard, wildcard.At(rdmaAddr)} {
		p := spawn(t)
		// With RDMA first, the fixture would try it before it listens.
		servers[p] = p.echo(anyTransport(e.With(sdp.TCP, sdp.RDMA)))
	}
	for p := range servers {
		require.Contains(t, p.rdmaErr(), "no RDMA device")
	}
	for p := range servers {
		p.end().awaitSleep(t, 1500*time.Millisecond)
	}
	addDevice(t, "rxe0", "eth0")
	for p, e := range servers {
		e.Any = false
		p.awaitRDMA(e.At(rdmaAddr))
	}
}

func TestAListenerFollowsItsAddress(t *testing.T) {
	needGuest(t)
	if !isolate(t) {
		return
	}
	configure(t, "ip link add dummy0 type dummy")
	t.Cleanup(func() { configure(t, "ip link del dummy0") })
	configure(t, "ip link set dummy0 up")
	addDevice(t, "rxe1", "dummy0")
	t.Cleanup(func() { configure(t, "rdma link del rxe1") })
	for host, prefix := range map[string]string{"198.51.100.7": "/24", "2001:db8:7::7": "/64"} {
		change := func(verb, netdev string) {
			command := "ip address " + verb + " " + host + prefix + " dev " + netdev
			if verb == "add" && strings.Contains(host, ":") {
				command += " nodad"
			}
			configure(t, command)
		}
		change("add", "eth0")
		p := spawn(t)
		e := p.echo(anyTransport(local(sdp.RDMA, sdp.TCP).At(host)))
		e.Any = false
		p.awaitRDMA(e)
		change("del", "eth0")
		p.awaitRDMAErr(syscall.EADDRNOTAVAIL.Error())
		change("add", "dummy0")
		p.awaitRDMA(e)

		// This time the host never lacks the address.
		change("add", "eth0")
		change("del", "dummy0")
		p.awaitRDMA(e)
		change("del", "eth0")
	}
}

func TestAServerThatChangesItsUser(t *testing.T) {
	needGuest(t)
	for name, host := range map[string]string{"specific": rdmaAddr, "wildcard": ""} {
		t.Run(name, func(t *testing.T) {
			if !isolate(t) {
				return
			}
			log, err := os.Create(t.TempDir() + "/log")
			require.NoError(t, err)
			defer log.Close()
			p := spawn(t, agent.WithEnv("SDP_LOG=warn"), func(_ *testing.T, cmd *exec.Cmd) { cmd.Stderr = log })
			p.troubled = true
			e := p.echo(local(sdp.RDMA, sdp.Rsocket, sdp.TCP).At(host)).At(rdmaAddr)
			earlier := agent.NewFlow(dial(t, e))
			require.NoError(t, earlier.Exchange(64))

			setuid.Call(t, p, 65534)
			require.Contains(t, p.rdmaErr(), "changed its user")
			for range 5 {
				c := dial(t, anyTransport(e))
				require.Equal(t, sdp.TCP, sdp.TransportOf(c))
				require.NoError(t, agent.NewFlow(c).Exchange(64))
			}
			require.Equal(t, map[string]uint64{"no-listener": 5}, sdp.ReadStats().Fallbacks)
			// With no TCP to fall back on, a dial that got no answer would time out.
			requireOpError(t, echoOnce(t, e.With(sdp.RDMA)), "dial", syscall.ECONNREFUSED)
			require.NoError(t, errors.Join(earlier.Exchange(buffered), earlier.Close()))
			p.awaitRDMAErr("changed its user")
			p.end().awaitIdle(t)
			logged, err := os.ReadFile(log.Name())
			require.NoError(t, err)
			t.Logf("%q", logged)
			require.Equal(t, 1, strings.Count(string(logged), "RDMA fault"))
			require.Less(t, strings.Count(string(logged), "\n"), 5)
		})
	}
}

func TestALowPortNeedsTheCapability(t *testing.T) {
	needGuest(t)
	const setting = "/proc/sys/net/ipv4/ip_unprivileged_port_start"
	was, err := os.ReadFile(setting)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(setting, []byte("0"), 0))
	t.Cleanup(func() { require.NoError(t, os.WriteFile(setting, was, 0)) })
	p := spawn(t, unprivileged)
	e := anyTransport(local(sdp.RDMA, sdp.TCP))
	e.Address = ":80"
	p.echo(e)
	require.Contains(t, p.rdmaErr(), "CAP_NET_BIND_SERVICE")
	require.NotContains(t, p.rdmaErr(), "user")
}

func TestLinkLocalAddressesKeepTheirZone(t *testing.T) {
	needGuest(t)
	const host = "fe80::5d%eth0"
	t.Cleanup(func() { addDevice(t, "rxe0", "eth0") })
	if !isolate(t, agent.WithEnv("SDP_DIAL_WAIT=5s")) { // The address is new, and a guest may be slow to answer.
		return
	}
	configure(t, "ip address add fe80::5d/64 dev eth0 nodad")
	t.Cleanup(func() { configure(t, "ip address del fe80::5d/64 dev eth0") })
	var movable []*agent.Flow
	for _, e := range []agent.Endpoint{local(sdp.RDMA), local(sdp.Rsocket), local(sdp.RDMA, sdp.TCP), local(sdp.Rsocket, sdp.TCP)} {
		for _, bound := range []string{host, ""} {
			ln, e := listen(t, e.At(bound))
			near := dial(t, e.At(host))
			far := accept(t, ln, e)
			for _, a := range []net.Addr{near.LocalAddr(), near.RemoteAddr(), far.LocalAddr(), far.RemoteAddr()} {
				require.Equal(t, "eth0", a.(*net.TCPAddr).Zone, "%v, on %v at %q", a, e.Transports, bound)
			}
			go agent.EchoConn(far)
			f := agent.NewFlow(near)
			require.NoError(t, f.Exchange(64))
			if e.Transports[0] == sdp.RDMA && len(e.Transports) > 1 {
				movable = append(movable, f)
			}
		}
	}

	configure(t, "rdma link del rxe0")
	exchange := func() (err error) {
		for _, f := range movable {
			err = errors.Join(err, f.Exchange(64))
		}
		return err
	}
	require.NoError(t, exchange())
	addDevice(t, "rxe0", "eth0")
	testkit.EventuallyNoError(t, func() error {
		if err, moves := exchange(), sdp.ReadStats().Moves; err != nil || moves["restored"] < uint64(2*len(movable)) {
			return fmt.Errorf("the moves are %v: %w", moves, err)
		}
		return nil
	})
	require.NoError(t, exchange())
}

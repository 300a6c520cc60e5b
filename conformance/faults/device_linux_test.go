package faults

import (
	"errors"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

func configure(t *testing.T, commands ...string) {
	t.Helper()
	for _, command := range commands {
		require.NoError(t, background(t, func() error {
			_, err := agent.Output(command)
			return err
		})(), command)
	}
}

// addDevice makes a Soft-RoCE device unless it exists, and opens its device
// files to all users, as udev would.
func addDevice(t *testing.T, name, netdev string) {
	t.Helper()
	if _, err := os.Stat("/sys/class/infiniband/" + name); err != nil {
		configure(t, "rdma link add "+name+" type rxe netdev "+netdev)
	}
	nodes, err := filepath.Glob("/dev/infiniband/uverbs*")
	require.NoError(t, err)
	for _, node := range nodes {
		require.NoError(t, os.Chmod(node, 0o666))
	}
}

func TestDeviceRemovedAndAdded(t *testing.T) {
	needGuest(t)
	t.Cleanup(func() { addDevice(t, "rxe0", "eth0") })
	if !isolate(t) {
		return
	}
	p := spawn(t)
	p.troubled = true
	single := p.echo(local(sdp.RDMA, sdp.TCP))
	wildcard := p.echo(local(sdp.RDMA, sdp.TCP).At("")).At(rdmaAddr)
	other := agent.NewFlow(dial(t, p.echo(local(sdp.SharedMemory))))

	// The second round shows that the library can recover more than once.
	for range 2 {
		busy, idle := agent.NewFlow(dial(t, single.With(sdp.RDMA))), agent.NewFlow(dial(t, wildcard.With(sdp.RDMA)))
		require.NoError(t, idle.Exchange(64))
		makeKnown(t, single)
		moving := agent.NewFlow(dial(t, single))
		require.NoError(t, moving.Send(buffered))
		write := background(t, func() error { return writeOn(busy) })
		require.NoError(t, busy.Receive(1<<20))
		read := background(t, func() error { return readOn(busy) })
		idleRead := background(t, func() error { return readOn(idle) })

		configure(t, "rdma link del rxe0")
		require.NoDirExists(t, "/sys/class/infiniband/rxe0")
		err := idleRead()
		t.Log(err)
		requireOpError(t, err, "read", syscall.ECONNABORTED, syscall.ECONNRESET)
		requireOpError(t, read(), "read", syscall.ECONNABORTED, syscall.ECONNRESET)
		requireOpError(t, write(), "write", syscall.ECONNABORTED, syscall.ECONNRESET, syscall.EPIPE)
		for _, end := range bothEnds(t, p) {
			end.awaitIdle(t)
		}
		require.NoError(t, other.Exchange(buffered))
		require.NoError(t, errors.Join(moving.Receive(buffered), moving.Exchange(burst)), "with a companion")
		require.Equal(t, sdp.TCP, sdp.TransportOf(moving.Conn))

		err = echoOnce(t, single.With(sdp.RDMA))
		t.Log(err)
		require.ErrorContains(t, err, "device")
		c, err := single.Dialer().Dial(single.Network, single.Address)
		require.NoError(t, err)
		require.Equal(t, sdp.TCP, sdp.TransportOf(c))
		require.NoError(t, errors.Join(agent.NewFlow(c).Exchange(64), c.Close()))

		// The failed connections are still open, and must not stand in the way.
		addDevice(t, "rxe0", "eth0")
		for _, e := range []agent.Endpoint{single, wildcard} {
			testkit.EventuallyNoError(t, func() error { return echoOnce(t, e) })
		}
		testkit.Eventually(t, "a move back", func() bool { return sdp.TransportOf(moving.Conn) == sdp.RDMA })
		require.NoError(t, errors.Join(moving.Exchange(burst), moving.Close(), busy.Close(), idle.Close()))
	}
}

func TestSecondDevice(t *testing.T) {
	needGuest(t)
	const secondAddr = "198.51.100.1"
	if !isolate(t) {
		return
	}
	configure(t, "ip link add dummy0 type dummy")
	t.Cleanup(func() { configure(t, "ip link del dummy0") })
	configure(t, "ip address add "+secondAddr+"/24 dev dummy0", "ip link set dummy0 up")
	addDevice(t, "rxe1", "dummy0")
	t.Cleanup(func() { configure(t, "rdma link del rxe1") })
	devices := func(u agent.Usage) []string { return slices.Sorted(maps.Keys(u.Stats.Workers)) }

	p := spawn(t)
	both := p.echo(local(sdp.RDMA, sdp.TCP).At("")).With(sdp.RDMA)
	for _, host := range []string{rdmaAddr, secondAddr} {
		require.NoError(t, agent.NewFlow(dial(t, both.At(host))).Exchange(256<<10))
	}
	for _, end := range bothEnds(t, p) {
		require.Equal(t, []string{"rxe0", "rxe1"}, devices(end.usage()), end.name)
	}

	kept := spawn(t, agent.WithEnv("SDP_DEVICE=rxe1"))
	one := kept.echo(alone(sdp.RDMA).At(""))
	require.NoError(t, agent.NewFlow(dial(t, one.At(secondAddr))).Exchange(64))
	requireOpError(t, echoOnce(t, one.At(rdmaAddr)), "dial", syscall.ECONNREFUSED)
	require.Equal(t, []string{"rxe1"}, devices(kept.usage()))

	t.Setenv("SDP_DEVICE", "rxe1")
	require.NoError(t, echoOnce(t, both.At(secondAddr)))
	err := echoOnce(t, both.At(rdmaAddr))
	t.Log(err)
	require.ErrorContains(t, err, "rxe0")
	_, err = alone(sdp.RDMA).Listen()
	require.ErrorContains(t, err, "rxe0")
	listen(t, alone(sdp.RDMA).At(secondAddr))

	e := both.At(rdmaAddr).With(sdp.RDMA, sdp.TCP)
	c, err := e.Dialer().Dial(e.Network, e.Address)
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, sdp.TCP, sdp.TransportOf(c))
	require.Equal(t, map[string]uint64{"wrong-device": 1}, sdp.ReadStats().Fallbacks)
}

// nameHosts adds lines to the guest's hosts file for the rest of the test.
func nameHosts(t *testing.T, lines string) {
	const file = "/etc/hosts"
	old, err := os.ReadFile(file)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(file, append([]byte(lines), old...), 0o644))
	t.Cleanup(func() { require.NoError(t, os.WriteFile(file, old, 0o644)) })
}

func TestRDMAAddresses(t *testing.T) {
	needGuest(t)
	v4, v6 := rdmaAddr, os.Getenv("SDP_TEST_ADDR6")
	require.NotEmpty(t, v6, "SDP_TEST_ADDR6")
	nameHosts(t, v4+" four.test\n"+v6+" six.test\n")
	addresses := map[string]string{v4: v4, v6: v6, "four.test": v4, "six.test": v6}
	p := spawn(t)
	makeHostKnown(t, v6)

	for _, test := range []struct {
		network, host    string
		reached, refused []string
	}{
		{"tcp", "", []string{v4, v6, "four.test", "six.test"}, nil},
		{"tcp4", "", []string{v4}, []string{v6}},
		{"tcp6", "", []string{v6}, []string{v4}},
		{"tcp", v4, []string{v4}, []string{v6}},
		{"tcp", v6, []string{v6}, []string{v4}},
		{"tcp4", "four.test", []string{"four.test"}, []string{"six.test"}},
		{"tcp6", "six.test", []string{"six.test"}, []string{"four.test"}},
	} {
		t.Run("on_"+test.network+"_"+test.host, func(t *testing.T) {
			e := local(sdp.RDMA).At(test.host)
			e.Network = test.network
			ln, e := listen(t, e)
			port := ln.Addr().(*net.TCPAddr).Port
			require.NotZero(t, port)

			_, err := e.Listen()
			requireOpError(t, err, "listen", syscall.EADDRINUSE)
			require.Contains(t, agent.Listen.Start(p, e).Reply(t).Err, syscall.EADDRINUSE.Error())

			e.Network = "tcp"
			for _, host := range test.reached {
				near := dial(t, e.At(host))
				far := accept(t, ln, e)
				require.Equal(t, (&net.TCPAddr{IP: net.ParseIP(addresses[host]), Port: port}).String(), near.RemoteAddr().String())
				require.Equal(t, near.RemoteAddr(), far.LocalAddr())
				require.Equal(t, near.LocalAddr(), far.RemoteAddr())
				go agent.EchoConn(far)
				require.NoError(t, agent.NewFlow(near).Exchange(buffered))
			}
			for _, host := range test.refused {
				requireOpError(t, echoOnce(t, e.At(host)), "dial", syscall.ECONNREFUSED)
			}
		})
	}
}

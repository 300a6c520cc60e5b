package faults

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// inNewNetwork is isolate, in a network namespace that has only a loopback interface.
func inNewNetwork(t *testing.T) bool {
	t.Helper()
	if isolated {
		shell(t, "ip link set lo up")
		return true
	}
	if inGuest {
		t.Skip("needs no RDMA device, and is far quicker outside a guest")
	}
	_, err := agent.Output("unshare --net nft add table ip test")
	testkit.Need(t, "a network namespace with nftables", err)
	return isolate(t, func(_ *testing.T, cmd *exec.Cmd) { cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET })
}

func shell(t *testing.T, script string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func shmAt(address string) agent.Endpoint {
	e := local(sdp.SharedMemory, sdp.TCP)
	e.Address = address
	return e
}

// requireNext checks that c is the next connection that ln accepts, and that it works.
func requireNext(t *testing.T, ln net.Listener, c net.Conn, want sdp.Transport) {
	t.Helper()
	var s net.Conn
	require.NoError(t, background(t, func() (err error) { s, err = ln.Accept(); return err })())
	defer s.Close()
	require.Equal(t, [2]sdp.Transport{want, want}, [2]sdp.Transport{sdp.TransportOf(c), sdp.TransportOf(s)})
	require.NoError(t, agent.NewFlow(c).Send(100))
	require.NoError(t, agent.NewFlow(s).Receive(100))
}

func TestShmFollowsAddressTranslation(t *testing.T) {
	t.Parallel()
	if !inNewNetwork(t) {
		return
	}
	shell(t, `ip addr add 10.96.0.1/32 dev lo
		nft add table ip test
		nft add chain ip test out '{ type nat hook output priority -100; }'
		nft add rule ip test out ip daddr 10.96.0.1 tcp dport 8080 dnat to 10.96.0.1:9090`)
	unrelated, _ := listen(t, shmAt(":8080"))
	backend, err := net.Listen("tcp", ":9090")
	require.NoError(t, err)
	defer backend.Close()
	for _, dial := range []func(string, string) (net.Conn, error){net.Dial, sdp.Dial, sdp.Dial} {
		c, err := dial("tcp", "10.96.0.1:8080")
		require.NoError(t, err)
		requireNext(t, backend, c, sdp.TCP)
		require.NoError(t, c.Close())
	}
	requireNext(t, unrelated, dial(t, shmAt("127.0.0.1:8080")), sdp.SharedMemory)
}

func TestShmObeysTheFirewall(t *testing.T) {
	t.Parallel()
	if !inNewNetwork(t) {
		return
	}
	open, e := listen(t, shmAt("127.0.0.1:8080"))
	requireNext(t, open, dial(t, e), sdp.SharedMemory)
	proved := time.Now()
	lc := sdp.ListenConfig{Verify: sdp.VerifyRequire}
	strict, err := lc.Listen(t.Context(), "tcp", "127.0.0.1:8081")
	require.NoError(t, err)
	defer strict.Close()
	requireNext(t, strict, dial(t, shmAt("127.0.0.1:8081")), sdp.SharedMemory)

	shell(t, `nft add table ip test
		nft add chain ip test in '{ type filter hook input priority 0; }'
		nft add rule ip test in tcp dport 8080-8081 reject with tcp reset`)
	off, alone := &sdp.Dialer{Verify: sdp.VerifyOff}, &sdp.Dialer{Transports: []sdp.Transport{sdp.SharedMemory}}
	for _, dial := range []func(string, string) (net.Conn, error){net.Dial, sdp.Dial, alone.Dial, off.Dial} {
		_, err = dial("tcp", "127.0.0.1:8081")
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
	time.Sleep(time.Until(proved.Add(time.Second))) // for which a proof may be kept
	for _, dial := range []func(string, string) (net.Conn, error){net.Dial, sdp.Dial} {
		_, err = dial("tcp", e.Address)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
	for _, trusting := range []*sdp.Dialer{off, alone} {
		c, err := trusting.Dial("tcp", e.Address)
		require.NoError(t, err)
		requireNext(t, open, c, sdp.SharedMemory)
		require.NoError(t, c.Close())
	}
}

func TestShmPausesForAReleasedPeer(t *testing.T) {
	t.Parallel()
	for _, r := range releases {
		r.build(t)
	}
	if !inNewNetwork(t) {
		return
	}
	for _, r := range releases {
		for _, role := range []string{"listener", "dialler"} {
			shell(t, "ip addr replace 10.1.0.1/32 dev lo")
			p := spawn(t, r.peer)
			f := p.connectAs(role, local(sdp.SharedMemory).At("10.1.0.1"))
			p.sendEachWay(f, 100)
			before := f.Sent()
			shell(t, "ip addr del 10.1.0.1/32 dev lo")
			// A Write waits once the monitor has run. The peer takes any that came before.
			testkit.Eventually(t, "the pause", func() bool { return os.IsTimeout(f.SendWithin(1, 20*time.Millisecond)) })
			p.send(100)
			require.NoError(t, f.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
			_, err := f.Read(make([]byte, 1))
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)

			shell(t, "ip addr add 10.1.0.1/32 dev lo")
			require.NoError(t, errors.Join(f.Receive(100), f.Send(100)))
			p.receive(f.Sent() - before)
		}
	}
}

func TestStoppedShmListenerGetsItsClientOnTCP(t *testing.T) {
	t.Parallel()
	if !isolate(t) { // It counts a failed proof, which the tests beside it would take for theirs.
		return
	}
	p := spawn(t)
	e := local(sdp.SharedMemory, sdp.TCP)
	e.Any = true
	e = p.listen(e)
	p.Stop()
	f := agent.NewFlow(dial(t, e))
	require.Equal(t, sdp.TCP, sdp.TransportOf(f.Conn))
	require.NoError(t, f.Send(100))
	p.Resume()
	require.Equal(t, f.LocalAddr().String(), agent.Accept.Call(t, p, agent.Latest).Remote.String())
	p.receive(100)
	testkit.Eventually(t, "a dial to get shared memory", func() bool { return sdp.TransportOf(dial(t, e)) == sdp.SharedMemory })
}

func TestReleasedDiallerAtAShmListenerThatRequiresTheProof(t *testing.T) {
	t.Parallel()
	lc := sdp.ListenConfig{Verify: sdp.VerifyRequire}
	ln, err := lc.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	e := shmAt(ln.Addr().String())
	for _, r := range releases {
		p := spawn(t, r.peer)
		e.Any = true
		require.Equal(t, "tcp", agent.Dial.Call(t, p, e).Transport)
		p.sendEachWay(agent.NewFlow(accept(t, ln.(*sdp.Listener), e)), 100)
	}
	requireNext(t, ln, dial(t, e), sdp.SharedMemory)
}

package shm

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const namespaceVariable = "SHM_TEST_NAMESPACE"

// The namespace has no way out. 10.1.0.9 and fd00::9 stand for other hosts.
const topology = `link set lo up
link add v0 type veth peer name v1
link set v0 up
link set v1 up
addr add 10.1.0.1/24 dev v0
addr add 10.1.0.2/24 dev v0
addr add fd00::1/64 dev v0 nodad
addr add fe80::1/64 dev v0 nodad
route add local 10.2.0.0/24 dev lo
`

// inNamespace reports whether this is the test's run in a network namespace of
// its own. If not, it has made that run.
func inNamespace(t *testing.T) bool {
	t.Helper()
	if os.Getenv(namespaceVariable) != "" {
		return true
	}
	isolate := func(cmd *exec.Cmd) *exec.Cmd {
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
		if os.Geteuid() != 0 {
			cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		}
		return cmd
	}
	if out, err := isolate(configure(t)).CombinedOutput(); err != nil {
		testkit.Need(t, "the ip command and a network namespace", fmt.Errorf("%w: %s", err, out))
	}
	cmd := isolate(exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$"))
	cmd.Env = append(os.Environ(), namespaceVariable+"=1", "GORACE=atexit_sleep_ms=0")
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

func configure(t *testing.T) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(topology)
	return cmd
}

// tcpPair returns the addresses of a TCP connection, if the kernel makes one.
func tcpPair(t *testing.T, local netip.Addr, remote netip.AddrPort) (src, dst netip.AddrPort, ok bool) {
	t.Helper()
	var d net.Dialer
	if local.IsValid() {
		d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	network := "tcp6"
	if remote.Addr().Unmap().Is4() {
		network = "tcp4"
	}
	c, err := d.DialContext(t.Context(), network, remote.String())
	if err != nil {
		return src, dst, false
	}
	src, dst = netip.MustParseAddrPort(c.LocalAddr().String()), netip.MustParseAddrPort(c.RemoteAddr().String())
	require.NoError(t, c.Close())
	return src, dst, true
}

func TestAddressesMeanWhatTheyDoInTCP(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	connected := 0
	for _, bound := range []string{
		"tcp [::]", "tcp6 [::]", "tcp4 0.0.0.0", "tcp 127.0.0.1", "tcp 127.0.0.2", "tcp [::1]",
		"tcp 10.1.0.2", "tcp [fd00::1]", "tcp [fe80::1%v0]",
	} {
		network, host, _ := strings.Cut(bound, " ")
		tcp, addr, err := listenTCP(network, host+":0")
		require.NoError(t, err)
		if needsZone(addr.Addr()) { // which a Multipath TCP listener doesn't report
			addr = netip.AddrPortFrom(addr.Addr().WithZone("v0"), addr.Port())
		}
		l := listenOn(t, addr, network == "tcp6", 0)
		for _, route := range []string{
			"127.0.0.1", "127.0.0.2", "127.255.255.255", "0.0.0.0", "::", "::1", "::ffff:127.0.0.1", "::1%v0",
			"10.1.0.1", "10.1.0.2", "10.1.0.255", "10.2.0.7", "fd00::1", "fe80::1%v0", "fe80::1",
			"127.0.0.1 127.0.0.5", "0.0.0.0 127.0.0.2", "127.0.0.1 10.1.0.1", "10.1.0.2 127.0.0.1", "127.0.0.1 0.0.0.0",
			"127.0.0.1 10.1.0.9", "127.0.0.1 ::1", "::1 fd00::1", "fe80::1%v0 fd00::1",
		} {
			to, from, _ := strings.Cut(route, " ")
			local, _ := netip.ParseAddr(from)
			remote := netip.AddrPortFrom(netip.MustParseAddr(to), addr.Port())
			src, dst, ok := tcpPair(t, local, remote)
			s, err := dialFrom(t.Context(), netip.AddrPortFrom(local, 0), remote)
			require.Equal(t, ok, err == nil, "%s, dialling %s: %v", bound, route, err)
			if ok {
				connected++
				a, b := own(t, s, err), accept(t, l)
				require.Equal(t, src.Addr(), a.local.Addr(), "%s, dialling %s", bound, route)
				require.Equal(t, dst, a.remote, "%s, dialling %s", bound, route)
				require.Equal(t, [2]netip.AddrPort{a.local, a.remote}, [2]netip.AddrPort{b.remote, b.local})
			}
		}
		require.NoError(t, l.Close())
		require.NoError(t, tcp.Close())
	}
	require.Greater(t, connected, 40)
}

func TestWildcardCapturesNoOtherHost(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	require.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_nonlocal_bind", []byte("1"), 0o600))
	l := listenOn(t, netip.MustParseAddrPort("[::]:80"), false, 0)
	for _, other := range []string{"10.1.0.9:80", "10.9.9.9:80", "224.0.0.1:80", "[fd00::9]:80", "[fe80::1%v1]:80", "[fe80::9%v0]:80"} {
		for range 2 { // the second is remembered
			_, err := dialFrom(t.Context(), netip.AddrPort{}, netip.MustParseAddrPort(other))
			require.ErrorIs(t, err, errNoListener, other)
		}
	}
	lie := hello{version: version2, src: netip.MustParseAddrPort("10.1.0.1:2000"), dst: netip.MustParseAddrPort("10.1.0.9:80")}
	fd := sendClaim(t, netip.MustParseAddrPort("0.0.0.0:80"), lie, true)
	expectNext(t, l, netip.MustParseAddrPort("10.1.0.1:80"))
	require.True(t, hungUp(fd))
}

func TestChosenSourcePort(t *testing.T) {
	l, addr := listen(t)
	_, err := dialFrom(t.Context(), reserve(t), addr)
	require.ErrorIs(t, err, unix.EADDRINUSE, "TCP has it")

	// The reservation on 127.0.0.1 keeps others off the number.
	local := netip.AddrPortFrom(loopback4.Next(), reserve(t).Port())
	s, err := dialFrom(t.Context(), local, addr)
	own(t, s, err)
	require.Equal(t, local, accept(t, l).remote)
	_, err = dialFrom(t.Context(), local, addr)
	require.ErrorIs(t, err, unix.EADDRINUSE, "the first connection has it")
}

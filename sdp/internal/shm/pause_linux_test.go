package shm

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// ip runs ip commands, which semicolons separate, in the calling thread's namespace.
func ip(t *testing.T, commands string) {
	t.Helper()
	require.NoError(t, runIP(t, commands))
	// Even without duplicate detection, a kernel thread makes an IPv6 address local a moment later.
	for _, added := range addedIPv6.FindAllStringSubmatch(commands, -1) {
		testkit.Eventually(t, added[1]+" to be local", func() bool {
			routes, _ := exec.CommandContext(t.Context(), "ip", "-6", "route", "show", "table", "local", added[1]).Output()
			return len(routes) > 0
		})
	}
}

var addedIPv6 = regexp.MustCompile(`addr add (\S+)/\d+ dev \S+ nodad`)

func runIP(t *testing.T, commands string) error {
	cmd := exec.CommandContext(t.Context(), "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.ReplaceAll(commands, ";", "\n"))
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %s: %w: %s", commands, err, out)
	}
	return nil
}

// otherHost makes another network namespace. It returns the id of a thread there, and a function
// that runs code on that thread.
func otherHost(t *testing.T) (tid int, run func(func() error)) {
	t.Helper()
	jobs, results := make(chan func() error), make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine.
		for job := range jobs {
			results <- job()
		}
	}()
	t.Cleanup(func() { close(jobs) })
	run = func(job func() error) {
		t.Helper()
		jobs <- job
		require.NoError(t, <-results)
	}
	run(func() error { tid = unix.Gettid(); return unix.Unshare(unix.CLONE_NEWNET) })
	return tid, run
}

// twins are a connection over shared memory and one over TCP, between the same addresses.
type twins struct {
	client, server       *conn
	tcpClient, tcpServer net.Conn
}

func connectTwins(t *testing.T, from, to string) (w twins) {
	t.Helper()
	tcp, addr, err := listenTCP("tcp", ":0")
	require.NoError(t, err)
	defer tcp.Close() //nolint:errcheck // only a second Close fails
	l := listenOn(t, addr, false, 0)
	defer l.Close() //nolint:errcheck // likewise
	local, remote := netip.AddrPortFrom(netip.MustParseAddr(from), 0), netip.AddrPortFrom(netip.MustParseAddr(to), addr.Port())
	s, err := dialFrom(t.Context(), local, remote)
	w.client, w.server = own(t, s, err), accept(t, l)
	d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(local)}
	w.tcpClient, err = d.DialContext(t.Context(), "tcp", remote.String())
	require.NoError(t, err)
	w.tcpServer, err = tcp.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = w.tcpClient.Close(), w.tcpServer.Close() })
	return w
}

func awaitStatus(t *testing.T, status uint32, conns ...*conn) {
	t.Helper()
	for _, c := range conns {
		testkit.Eventually(t, fmt.Sprint("status ", status), func() bool { return c.peerStatus.Load() == status })
	}
}

func expectNothing(t *testing.T, c *conn) {
	t.Helper()
	n, err := c.Read(make([]byte, 1))
	require.NoError(t, err)
	require.Zero(t, n)
	require.False(t, c.Ready(transport.In))
}

func writeLater(c *conn, text string) <-chan error {
	return background(func() error { _, err := rw(c).Write([]byte(text)); return err })
}

func readTCP(c net.Conn, limit time.Duration) (string, error) {
	_ = c.SetReadDeadline(time.Now().Add(limit))
	b := make([]byte, 64)
	n, err := c.Read(b)
	return string(b[:n]), err
}

func TestPauseWhileAnAddressIsAway(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	for _, tc := range []struct{ name, from, to, add, remove string }{
		{"both ends'", "10.3.0.1", "10.3.0.1", "addr add 10.3.0.1/32 dev v0", "addr del 10.3.0.1/32 dev v0"},
		{"the server's", "10.1.0.1", "10.3.0.3", "addr add 10.3.0.3/32 dev v0", "addr del 10.3.0.3/32 dev v0"},
		{"the client's", "10.3.0.2", "127.0.0.1", "addr add 10.3.0.2/32 dev v0", "addr del 10.3.0.2/32 dev v0"},
		{"a local route", "10.1.0.1", "10.4.0.7", "route add local 10.4.0.0/24 dev lo", "route del local 10.4.0.0/24 dev lo"},
		{"IPv6", "fd01::1", "fd01::1", "addr add fd01::1/128 dev v0 nodad", "addr del fd01::1/128 dev v0"},
		{"an interface", "10.1.0.1", "10.5.0.1", "link add w0 type veth peer name w1;addr add 10.5.0.1/32 dev w0", "link del w0"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			ip(t, tc.add)
			w, bystander := connectTwins(t, tc.from, tc.to), connectTwins(t, "10.1.0.1", "10.1.0.2")
			send(t, w.client, []byte("before"))
			ip(t, tc.remove)
			awaitStatus(t, peerAway, w.client, w.server)

			_, err := io.WriteString(w.tcpClient, "after")
			require.NoError(t, err)
			_, err = readTCP(w.tcpServer, 20*time.Millisecond)
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			written := writeLater(w.client, "after")
			awaitState(t, w.client, transport.Out, inPoller)
			expect(t, w.server, []byte("before"))
			expectNothing(t, w.server)
			room, err := w.server.Reserve()
			require.NoError(t, err)
			require.Empty(t, room)
			send(t, bystander.client, []byte("x"))
			expect(t, bystander.server, []byte("x"))

			ip(t, tc.add)
			got, err := readTCP(w.tcpServer, testkit.Timeout)
			require.NoError(t, err)
			require.Equal(t, "after", got)
			require.NoError(t, result(written))
			expect(t, w.server, []byte("after"))
		})
	}
}

// A peer of the first release goes on writing, and may close.
func TestOneEndPausesBothDirections(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	w := connectTwins(t, "10.1.0.2", "10.1.0.2")
	w.server.leaveRoute()
	before, after := testkit.Pattern(1, 100), testkit.Pattern(2, 100<<10)
	send(t, w.server, before)
	ip(t, "addr del 10.1.0.2/24 dev v0")
	awaitStatus(t, peerAway, w.client)
	n, err := w.client.Write([]byte("x"))
	require.NoError(t, err)
	require.Zero(t, n)
	expectNothing(t, w.server)
	send(t, w.server, after)
	w.server.Close()
	expect(t, w.client, before)
	expectNothing(t, w.client)
	woken := park(t, w.client, transport.In, inPoller)

	ip(t, "addr add 10.1.0.2/24 dev v0")
	require.NoError(t, result(woken))
	expect(t, w.client, after)
	expectEnd(t, w.client, io.EOF)
}

func TestResetWhenAnAddressStaysAway(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	absenceLimit = 50 * time.Millisecond
	w := connectTwins(t, "10.1.0.2", "10.1.0.2")
	w.server.leaveRoute()
	send(t, w.server, []byte("before"))
	ip(t, "addr del 10.1.0.2/24 dev v0")
	awaitStatus(t, peerLost, w.client)
	ip(t, "addr add 10.1.0.2/24 dev v0")

	expect(t, w.client, []byte("before"))
	expectEnd(t, w.client, unix.ECONNRESET)
	require.ErrorContains(t, result(writeLater(w.client, "x")), "address 10.1.0.2 has been away from this host for 50ms")
	require.ErrorIs(t, w.client.CloseWrite(), unix.ECONNRESET)
	w.client.Close()
	expectEnd(t, w.server, unix.ECONNRESET)

	again := connectTwins(t, "10.1.0.2", "10.1.0.2")
	send(t, again.client, []byte("x"))
	expect(t, again.server, []byte("x"))
}

func TestResetWhenAnAddressMovesToAnotherHost(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	absenceLimit = time.Hour
	tid, there := otherHost(t)
	ip(t, fmt.Sprint("link set v1 netns ", tid))
	there(func() error { return runIP(t, "link set lo up;link set v1 up") })
	w := connectTwins(t, "10.1.0.1", "10.1.0.2")
	ip(t, "addr del 10.1.0.2/24 dev v0")
	there(func() error { return runIP(t, "addr add 10.1.0.2/24 dev v1") })
	awaitStatus(t, peerAway, w.client, w.server)

	_, err := io.WriteString(w.tcpClient, "after")
	require.NoError(t, err)
	_, err = readTCP(w.tcpClient, testkit.Timeout)
	require.ErrorIs(t, err, unix.ECONNRESET)
	err = result(writeLater(w.client, "after"))
	require.ErrorIs(t, err, unix.ECONNRESET)
	require.ErrorContains(t, err, "address 10.1.0.2 has moved to another host")
	expectEnd(t, w.client, unix.ECONNRESET)

	// The old server hears nothing until it has the address again.
	_, err = readTCP(w.tcpServer, 20*time.Millisecond)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	expectNothing(t, w.server)
	ip(t, "addr add 10.1.0.2/24 dev v0")
	expectEnd(t, w.server, unix.ECONNRESET)
}

func TestMonitorSurvivesAnOverrun(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	w := connectTwins(t, "10.1.0.2", "10.1.0.2")
	m := w.client.route.monitor
	require.NoError(t, unix.SetsockoptInt(m.events, unix.SOL_SOCKET, unix.SO_RCVBUF, 0))
	var flood strings.Builder
	for i := range 200 {
		fmt.Fprintf(&flood, "route add 10.9.%d.0/24 dev v0;", i)
	}
	func() {
		monitors.mu.Lock() // The monitor stops at its first check.
		defer monitors.mu.Unlock()
		ip(t, flood.String())
		ip(t, "addr del 10.1.0.2/24 dev v0")
	}()
	awaitStatus(t, peerAway, w.client, w.server)
	ip(t, "addr add 10.1.0.2/24 dev v0")
	awaitStatus(t, peerAlive, w.client, w.server)

	sockets, err := os.ReadFile("/proc/net/netlink")
	require.NoError(t, err)
	require.Regexp(t, fmt.Sprintf(`%08x +\d+ +\d+ +\d+ +\d+ +[1-9]`, monitorGroups), string(sockets), "the kernel dropped nothing")
}

func TestWriteAfterASilenceDoesNotWaitForTheMonitor(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	w := connectTwins(t, "10.1.0.2", "10.1.0.2")
	// This monitor has no goroutine, like that of a process that has only just been continued.
	idle, err := openMonitor()
	require.NoError(t, err)
	defer idle.close()
	w.client.leaveRoute()
	w.client.route = &route{routeKey: w.client.route.routeKey, monitor: idle, conns: map[*conn]struct{}{w.client: {}}}
	ip(t, "addr del 10.1.0.2/24 dev v0")
	w.client.out.checked -= longSilence
	n, err := w.client.Write([]byte("x"))
	require.NoError(t, err)
	require.Zero(t, n)
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	w.client.route.endAbsence()
	w.client.route = nil
}

func TestMonitorsAreForOneNamespaceAndEndWithTheirConnections(t *testing.T) {
	if !inNamespace(t) {
		return
	}
	ip(t, topology)
	require.NoError(t, checkKernel())
	_, there := otherHost(t)
	before, goroutines := descriptors(t), goleak.IgnoreCurrent()
	t.Run("connections", func(t *testing.T) {
		require.Nil(t, connectTwins(t, "127.0.0.1", "127.0.0.2").client.route)
		require.Nil(t, connectTwins(t, "::1", "::1").server.route)
		require.Empty(t, monitors.byNamespace)

		var theirs transport.Stream
		there(func() error {
			if err := runIP(t, "link set lo up;addr add 10.1.0.2/32 dev lo"); err != nil {
				return err
			}
			addr := netip.MustParseAddrPort("10.1.0.2:80")
			l, err := listenAt(addr, false, 0)
			if err == nil {
				t.Cleanup(func() { _ = l.Close() })
				theirs, err = dialFrom(t.Context(), netip.AddrPortFrom(addr.Addr(), 0), addr)
			}
			return err
		})
		c, ours := own(t, theirs, nil), connectTwins(t, "10.1.0.2", "10.1.0.2")
		there(func() error { return runIP(t, "addr del 10.1.0.2/32 dev lo") })
		awaitStatus(t, peerAway, c)
		send(t, ours.client, []byte("x"))
		expect(t, ours.server, []byte("x"))
	})
	testkit.Eventually(t, "the monitors to close", func() bool { return descriptors(t) == before })
	goleak.VerifyNone(t, goroutines)
}

package shm

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const childVariable = "SHM_TEST_CHILD"

func TestMain(m *testing.M) {
	if job := strings.Fields(os.Getenv(childVariable)); len(job) == 2 {
		children[job[0]](netip.MustParseAddrPort(job[1]))
		os.Exit(0)
	}
	goleak.VerifyTestMain(m)
}

// must is for children, which have no testing.T.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

type child struct {
	cmd   *exec.Cmd
	lines *bufio.Scanner
}

func startChild(t testing.TB, job string, addr netip.AddrPort) *child {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%s %v", childVariable, job, addr), "GORACE=atexit_sleep_ms=0")
	cmd.Stderr = os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	c := &child{cmd, bufio.NewScanner(out)}
	t.Cleanup(c.kill)
	return c
}

func (c *child) line(t testing.TB) string {
	t.Helper()
	require.True(t, c.lines.Scan(), "the child said nothing")
	return c.lines.Text()
}

func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}

// linger tells the parent something, and stays until the parent is gone.
func linger(say string) {
	fmt.Println(say)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func listenTCP(network, address string) (net.Listener, netip.AddrPort, error) {
	tcp, err := new(net.ListenConfig).Listen(context.Background(), network, address)
	if err != nil {
		return nil, netip.AddrPort{}, err
	}
	addr, err := netip.ParseAddrPort(tcp.Addr().String())
	return tcp, addr, err
}

// reserve returns a loopback address that is this test's own.
func reserve(t testing.TB) netip.AddrPort {
	t.Helper()
	tcp, addr, err := listenTCP("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = tcp.Close() })
	return addr
}

var driver = Driver{Peers: new(peers.Table)}

func dialFrom(ctx context.Context, local, remote netip.AddrPort) (transport.Stream, error) {
	return driver.Dial(ctx, transport.DialConfig{Local: local, Remote: remote})
}

func dialWithFallback(ctx context.Context, remote netip.AddrPort) (transport.Stream, error) {
	return driver.Dial(ctx, transport.DialConfig{Config: transport.Config{Allowed: settings.AllTransports}, Remote: remote})
}

func listenAt(addr netip.AddrPort, v6only bool, backlog int) (*listener, error) {
	ln, err := driver.Listen(transport.ListenConfig{Addr: addr, V6Only: v6only, Backlog: backlog})
	l, _ := ln.(*listener)
	return l, err
}

func listenOn(t testing.TB, addr netip.AddrPort, v6only bool, backlog int) *listener {
	t.Helper()
	l, err := listenAt(addr, v6only, backlog)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func listen(t testing.TB) (*listener, netip.AddrPort) {
	t.Helper()
	addr := reserve(t)
	return listenOn(t, addr, false, 0), addr
}

// own returns the conn behind a new stream, and closes it when the test ends.
func own(t testing.TB, s transport.Stream, err error) *conn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(s.Close)
	c, ok := s.(*conn)
	require.True(t, ok)
	return c
}

func dialTo(t testing.TB, addr netip.AddrPort) *conn {
	t.Helper()
	s, err := dialFrom(t.Context(), netip.AddrPort{}, addr)
	return own(t, s, err)
}

func accept(t testing.TB, l *listener) *conn {
	t.Helper()
	defer time.AfterFunc(testkit.Timeout, func() { _ = l.Close() }).Stop()
	s, err := l.Accept()
	return own(t, s, err)
}

func pair(t testing.TB) (client, server *conn) {
	t.Helper()
	return pairOf(t, version2)
}

// pairOf connects to a listener whose newest version is v.
func pairOf(t testing.TB, v version) (client, server *conn) {
	t.Helper()
	l, addr := listenUpTo(t, v)
	client = dialTo(t, addr)
	server = accept(t, l)
	require.Equal(t, [2]version{v, v}, [2]version{client.version, server.version})
	return client, server
}

func listenUpTo(t testing.TB, v version) (*listener, netip.AddrPort) {
	t.Helper()
	l, addr := listen(t)
	for _, d := range l.sockets[v:] {
		closeListenSocket(d.fd)
	}
	l.sockets = l.sockets[:v]
	return l, addr
}

func eachVersion(t *testing.T, test func(*testing.T, version)) {
	for _, v := range []version{version1, version2} {
		t.Run(fmt.Sprint("version ", v), func(t *testing.T) { test(t, v) })
	}
}

// blocking is a stream as an io.ReadWriter. It polls spin times before it waits.
type blocking struct {
	s    transport.Stream
	spin int
}

func rw(s transport.Stream) blocking { return blocking{s: s} }

func (b blocking) await(side transport.Side) {
	for range b.spin {
		if b.s.Ready(side) {
			return
		}
	}
	b.s.Wait(side)
}

func (b blocking) Read(p []byte) (int, error) {
	for {
		if n, err := b.s.Read(p); n > 0 || err != nil {
			return n, err
		}
		b.await(transport.In)
	}
}

func (b blocking) Write(p []byte) (int, error) {
	for done := 0; ; b.await(transport.Out) {
		n, err := b.s.Write(p[done:])
		if done += n; done == len(p) || err != nil {
			return done, err
		}
	}
}

func send(t testing.TB, s transport.Stream, p []byte) {
	t.Helper()
	_, err := rw(s).Write(p)
	require.NoError(t, err)
}

func expect(t testing.TB, s transport.Stream, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(rw(s), got)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

// expectEnd checks that the next Reads fail with want.
func expectEnd(t testing.TB, s transport.Stream, want error) {
	t.Helper()
	for range 2 {
		n, err := rw(s).Read(make([]byte, 1))
		require.ErrorIs(t, err, want)
		require.Zero(t, n)
	}
}

// writeUntilFull writes zeros until Write would have to sleep, and returns how many.
func writeUntilFull(t testing.TB, c *conn) int {
	t.Helper()
	sweeper.running.Lock() // A sweep makes a writer that was refused memory ready to ask again.
	defer sweeper.running.Unlock()
	return writeZeros(t, c)
}

// writeZeros is writeUntilFull for a caller that already holds off the sweep.
func writeZeros(t testing.TB, c *conn) (total int) {
	t.Helper()
	for zeros := make([]byte, 2*largeSize); ; {
		c.allowOverflow()
		n, err := c.Write(zeros)
		require.NoError(t, err)
		if total += n; n == 0 {
			require.False(t, c.Ready(transport.Out))
			return total
		}
	}
}

func fillUp(t testing.TB, c *conn) {
	t.Helper()
	require.GreaterOrEqual(t, writeUntilFull(t, c), int(c.version.capacity()))
}

// wakingRoom is how much must be read from a full ring to wake its writer.
func (v version) wakingRoom() int { return int(v.capacity() / 4) }

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

var errStuck = errors.New("still blocked")

func result(done <-chan error) error {
	select {
	case err := <-done:
		return err
	case <-time.After(testkit.Timeout):
		return errStuck
	}
}

// park runs Wait in the background, and returns once it sleeps in the given way.
func park(t *testing.T, c *conn, s transport.Side, how uint8) <-chan error {
	t.Helper()
	done := background(func() error { c.Wait(s); return nil })
	awaitState(t, c, s, how)
	return done
}

func awaitState(t *testing.T, c *conn, s transport.Side, how uint8) {
	t.Helper()
	testkit.Eventually(t, "the side to park", func() bool {
		c.sleep.mu.Lock()
		defer c.sleep.mu.Unlock()
		return c.sleep.parked[s] == how && c.own.asleep[s].Load() == 1
	})
}

func seed(t *testing.T) uint64 {
	t.Helper()
	n, err := strconv.ParseUint(os.Getenv("SDP_TEST_SEED"), 10, 64)
	if err != nil {
		n = rand.Uint64()
	}
	t.Logf("SDP_TEST_SEED=%d", n)
	return n
}

// closing returns how many descriptors the closer has yet to close.
func closing() int {
	closer.mu.Lock()
	defer closer.mu.Unlock()
	return len(closer.jobs)
}

func descriptors(t testing.TB) int {
	t.Helper()
	testkit.Eventually(t, "the background closes to finish", func() bool { return closing() == 0 })
	sweeper.running.Lock() // A sweep may have the files of the host's limits open.
	defer sweeper.running.Unlock()
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func mappings(t testing.TB) int {
	t.Helper()
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return strings.Count(string(maps), "memfd:sdpnet")
}

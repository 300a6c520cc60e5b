package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const otherUser = 54321

// payload is too long for the small ring, and fits the large one of either version.
var payload = testkit.Pattern(4, 100000)

// children are the jobs of second processes, by name.
var children = map[string]func(netip.AddrPort){
	"echo":  echoChild,
	"serve": serveChild,
	"exit":  func(addr netip.AddrPort) { childWrite(childDial(addr)) },
	"stall": func(addr netip.AddrPort) {
		s := childDial(addr)
		childWrite(s)
		linger("written")
		s.Close()
	},
	"scribble": func(addr netip.AddrPort) {
		c, _ := childDial(addr).(*conn)
		_, err := rw(c).Read(make([]byte, 1))
		must(err)
		for rng := rand.NewChaCha8([32]byte{}); !hungUp(c.fd); sendDoorbell(c.fd) {
			_, _ = rng.Read(c.mem)
		}
	},
	"shrink": func(addr netip.AddrPort) {
		fd, h, err := rawDial(addr)
		must(err)
		memfd, err := newMemfd(h.version)
		must(err)
		must(sendHello(fd, h, memfd))
		must(unix.SetNonblock(fd, false))
		_, err = unix.Read(fd, make([]byte, 1)) // the parent has mapped it
		must(err)
		linger(fmt.Sprint(unix.Ftruncate(memfd, 0)))
	},
	"squat":      func(addr netip.AddrPort) { squat(addr, false) },
	"squat-full": func(addr netip.AddrPort) { squat(addr, true) },
	"own": func(addr netip.AddrPort) {
		must(syscall.Setuid(otherUser))
		tcp, addr, err := listenTCP("tcp", addr.String())
		must(err)
		l, err := listenAt(addr, false, 1)
		must(err)
		linger(netip.AddrPortFrom(loopback4, addr.Port()).String())
		must(errors.Join(tcp.Close(), l.Close()))
	},
}

func childDial(addr netip.AddrPort) transport.Stream {
	s, err := dialFrom(context.Background(), netip.AddrPort{}, addr)
	must(err)
	return s
}

func childWrite(s transport.Stream) {
	_, err := rw(s).Write(payload)
	must(err)
}

func squat(addr netip.AddrPort, full bool) {
	must(syscall.Setuid(otherUser))
	l, err := listenAt(addr, false, 1)
	must(err)
	for full {
		fd, err := newSocket()
		must(err)
		full = connect(fd, version2.appendListenName(nil, addr, 0)) == 0
	}
	linger("squatting")
	must(l.Close())
}

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		testkit.Need(t, "root, to run a child as another user", os.ErrPermission)
	}
}

func TestSquatterGetsNothing(t *testing.T) {
	needRoot(t)
	for _, job := range []string{"squat", "squat-full"} {
		t.Run(job, func(t *testing.T) {
			addr := reserve(t)
			squatter := startChild(t, job, addr)
			require.Equal(t, "squatting", squatter.line(t))
			ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
			defer cancel()
			_, err := dialFrom(ctx, netip.AddrPort{}, addr)
			require.ErrorIs(t, err, errSquatter)
			_, err = listenAt(addr, false, 0)
			require.ErrorIs(t, err, unix.EADDRINUSE)

			squatter.kill() // and leaves nothing behind
			l := listenOn(t, addr, false, 0)
			dialTo(t, addr)
			accept(t, l)
		})
	}
}

func TestAnotherUserWhoOwnsThePortIsTrusted(t *testing.T) {
	needRoot(t)
	for _, bound := range []string{"127.0.0.1:0", "[::]:0"} {
		owner := startChild(t, "own", netip.MustParseAddrPort(bound))
		addr := netip.MustParseAddrPort(owner.line(t))
		require.NoError(t, owner.cmd.Process.Signal(unix.SIGSTOP))
		send(t, dialTo(t, addr), payload)
		c := dialTo(t, addr)
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		_, err := dialFrom(ctx, netip.AddrPort{}, addr)
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded, "the backlog is full")
		owner.kill()
		expectEnd(t, c, unix.ECONNRESET)
	}
}

func TestExitBeforeAccept(t *testing.T) {
	l, addr := listen(t)
	require.NoError(t, startChild(t, "exit", addr).cmd.Wait())
	c := accept(t, l)
	_, err := c.Write([]byte("banner"))
	require.ErrorIs(t, err, transport.ErrPeerClosed)
	expect(t, c, payload)
	expectEnd(t, c, io.EOF)
}

func TestPeerIsKilled(t *testing.T) {
	start := func(t *testing.T) (*conn, *child) {
		t.Helper()
		l, addr := listen(t)
		peer := startChild(t, "stall", addr)
		require.Equal(t, "written", peer.line(t))
		return accept(t, l), peer
	}
	t.Run("during Read", func(t *testing.T) {
		c, peer := start(t)
		expect(t, c, payload)
		done := park(t, c, transport.In, inPoller)
		peer.kill()
		require.NoError(t, result(done))
		expectEnd(t, c, io.EOF)
	})
	t.Run("during Write", func(t *testing.T) {
		c, peer := start(t)
		fillUp(t, c)
		done := park(t, c, transport.Out, inPoller)
		peer.kill()
		require.NoError(t, result(done))
		_, err := c.Write([]byte("x"))
		require.ErrorIs(t, err, unix.ECONNRESET)
		expect(t, c, payload)
		expectEnd(t, c, unix.ECONNRESET)
	})
	t.Run("between writes that never block", func(t *testing.T) {
		c, peer := start(t)
		for range 100 {
			send(t, c, []byte("x"))
		}
		peer.kill()
		var err error
		for range 5 {
			time.Sleep(shortSilence)
			_, err = c.Write([]byte("x"))
		}
		require.ErrorIs(t, err, unix.ECONNRESET)
	})
}

func TestRubbishEndsOnlyItsOwnConnection(t *testing.T) {
	l, addr := listen(t)
	a, b := dialTo(t, addr), accept(t, l)
	peer := startChild(t, "scribble", addr)
	c := accept(t, l)
	_, err := rw(c).Write(make([]byte, 4*version2.capacity()))
	require.Error(t, err)
	require.NoError(t, result(background(func() error { _, _ = io.Copy(io.Discard, rw(c)); return nil })))
	c.Close()
	require.NoError(t, peer.cmd.Wait())
	send(t, a, payload)
	expect(t, b, payload)
}

func TestPeerCannotShrinkTheMemory(t *testing.T) {
	l, addr := listen(t)
	peer := startChild(t, "shrink", addr)
	c := accept(t, l)
	require.Zero(t, sendDoorbell(c.fd))
	require.Equal(t, unix.EPERM.Error(), peer.line(t))
	fillUp(t, c)
}

func TestChildrenInheritNothing(t *testing.T) {
	list := func() string {
		out, err := exec.CommandContext(t.Context(), "ls", "/proc/self/fd").Output()
		require.NoError(t, err)
		return string(out)
	}
	before := list()
	pair(t)
	require.Equal(t, before, list())
}

func TestOneDescriptorForEachEndAndNoneLeft(t *testing.T) {
	l, addr := listen(t)
	fds, maps := descriptors(t), mappings(t)
	var all []*conn
	sources := map[netip.AddrPort]bool{}
	for range 200 {
		all = append(all, dialTo(t, addr))
	}
	for i := range 200 {
		c := accept(t, l)
		require.Equal(t, all[i].local, c.remote, "in order, and mirrored")
		require.Equal(t, all[i].remote, c.local)
		sources[c.remote] = true
		all = append(all, c)
	}
	require.Len(t, sources, 200)
	require.Equal(t, fds+400, descriptors(t))
	for _, c := range all {
		c.Close()
	}
	require.Equal(t, fds, descriptors(t))
	require.Equal(t, maps, mappings(t))
}

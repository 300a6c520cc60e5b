package shm

import (
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// pretendMapped raises the count of mappings to n, until undo or the test's end.
func pretendMapped(t *testing.T, n int64) (undo func()) {
	extra := n - mapped.Load()
	mapped.Add(extra)
	undo = func() { mapped.Add(-extra); extra = 0 }
	t.Cleanup(undo)
	return undo
}

func awaitSign(t *testing.T, addr netip.AddrPort, want error) {
	t.Helper()
	require.Eventually(t, func() bool {
		return errors.Is((&dial{remote: addr}).lookForSign(), want)
	}, patience, time.Millisecond)
}

func acceptAndClose(l *Listener) <-chan error {
	return background(func() error {
		s, err := l.Accept()
		if err == nil {
			s.Close()
		}
		return err
	})
}

func TestMappingsAreCounted(t *testing.T) {
	before := mapped.Load()
	a, b := pair(t)
	_, err := mapMemory(-1)
	require.ErrorIs(t, err, unix.EBADF)
	require.Equal(t, before+2, mapped.Load())
	a.Close()
	b.Close()
	require.Equal(t, before, mapped.Load())
}

func TestCrowdedListenerServesOnlyItsBacklog(t *testing.T) {
	l, addr := listen(t)
	queued := dialTo(t, addr)
	undo := pretendMapped(t, maxMapped()-maxMapped()/4)
	_, err := dialFrom(t.Context(), netip.AddrPort{}, addr)
	require.ErrorContains(t, err, "vm.max_map_count")
	require.Equal(t, queued.local, accept(t, l).remote)
	_, err = dialFrom(t.Context(), netip.AddrPort{}, addr)
	require.ErrorIs(t, err, errSignDown)

	done := acceptAndClose(l)
	undo()
	awaitSign(t, addr, nil)
	dialTo(t, addr)
	require.NoError(t, result(done))
}

func TestAcceptWaitsOutAShortage(t *testing.T) {
	l, addr := listen(t)
	send(t, dialTo(t, addr), parting)
	undo := pretendMapped(t, maxMapped())
	c, err := l.next()
	require.NoError(t, err)
	require.Nil(t, c)
	awaitSign(t, addr, errSignDown)
	require.False(t, l.deadline.IsZero(), "no event will say that it has passed")
	undo()
	expect(t, accept(t, l), parting)
}

func TestClientThatCannotBeWatchedIsKept(t *testing.T) {
	l, addr := listen(t)
	fd, h := stalledClient(t, addr)
	epoll := l.epoll
	l.epoll = -1
	_, err := l.admit(l.doors[1].fd)
	l.epoll = epoll
	require.ErrorContains(t, err, "epoll_ctl")
	require.NoError(t, sendHello(fd, h, memfdWith(t, version2.fileSize(), seals)))
	require.Equal(t, h.src, accept(t, l).remote)
}

func TestWithheldMemfdTakesTheSignsDown(t *testing.T) {
	for _, served := range []bool{false, true} {
		l, addr := listen(t)
		if served {
			expectNext(t, l, addr)
		}
		fd, h := stalledClient(t, addr)
		_, err := l.next()
		require.NoError(t, err)
		// Credentials crowd the memfd out of the control buffer, which looks the same.
		require.NoError(t, unix.SetsockoptInt(l.pending[0].fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1))
		require.NoError(t, sendHello(fd, h, memfdWith(t, version2.fileSize(), seals)))
		done := acceptAndClose(l)
		awaitSign(t, addr, errSignDown)
		require.NoError(t, l.Close())
		require.ErrorIs(t, result(done), net.ErrClosed)
		require.Equal(t, served, time.Until(l.downUntil) <= withheldRetry)
	}
}

func TestDismissedClientGetsNotice(t *testing.T) {
	for _, drop := range []func(*Listener){
		func(l *Listener) { l.shed() },
		func(l *Listener) { l.pending[0].expires = time.Now(); _, _ = l.next() },
	} {
		l, addr := listen(t)
		fd, _ := stalledClient(t, addr)
		expectNext(t, l, addr)
		drop(l)
		require.True(t, hungUp(fd))
		require.False(t, silent(fd))
	}
}

func TestHelloThatCrossesTheNotice(t *testing.T) {
	for _, want := range []error{nil, ErrNoListener} {
		l, addr := listen(t)
		fd, h, err := rawDial(addr)
		require.NoError(t, err)
		expectNext(t, l, addr)
		theirs := l.pending[0].fd
		require.Zero(t, sendBell(theirs))
		a, err := (&dial{fd: fd, hello: h}).offer()
		own(t, a, err)
		done := background(func() error { return a.awaitVerdict(t.Context()) })
		if want != nil { // the last look came too early
			l.forget(0)
			hangUp(theirs, nil)
			require.ErrorIs(t, result(done), want)
			continue
		}
		require.False(t, l.dismiss(0))
		b := accept(t, l)
		require.NoError(t, result(done))
		woken := park(t, b, transport.In, leading)
		send(t, a, parting)
		require.NoError(t, result(woken))
		expect(t, b, parting)
	}
}

func TestFailedBellIsSentAgain(t *testing.T) {
	a, b := pair(t)
	queued := 0
	for sendBell(a.fd) == 0 {
		queued++
	}
	b.arm(transport.In)
	send(t, a, []byte("request"))
	skip(b.fd, make([]byte, queued))
	require.Eventually(t, func() bool { return !silent(b.fd) }, patience, time.Millisecond)
}

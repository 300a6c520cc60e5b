package shm

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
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

func awaitAdvert(t *testing.T, addr netip.AddrPort, want error) {
	t.Helper()
	// The limit must be shorter than withheldRetry, or it could not tell that from shortageRetry.
	require.NoError(t, testkit.Poll(withheldRetry/3, func() error {
		if got := (&dial{remote: addr}).findAdvert(); !errors.Is(got, want) {
			return fmt.Errorf("looking for the advert gives %q, not %q", fmt.Sprint(got), fmt.Sprint(want))
		}
		return nil
	}))
}

func acceptAndClose(l *listener) <-chan error {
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

func TestListenerShortOfMappingsServesOnlyItsBacklog(t *testing.T) {
	l, addr := listen(t)
	queued := dialTo(t, addr)
	undo := pretendMapped(t, maxMapped()-maxMapped()/4)
	_, err := dialFrom(t.Context(), netip.AddrPort{}, addr)
	require.ErrorContains(t, err, "vm.max_map_count")
	require.Equal(t, queued.local, accept(t, l).remote)
	_, err = dialFrom(t.Context(), netip.AddrPort{}, addr)
	require.ErrorIs(t, err, errAdvertWithdrawn)
	require.ErrorContains(t, l.TransportErr(settings.SharedMemory), "vm.max_map_count")

	done := acceptAndClose(l)
	undo()
	awaitAdvert(t, addr, nil)
	require.NoError(t, l.TransportErr(settings.SharedMemory))
	dialTo(t, addr)
	require.NoError(t, result(done))
}

func TestAcceptWaitsOutAShortage(t *testing.T) {
	l, addr := listen(t)
	send(t, dialTo(t, addr), payload)
	undo := pretendMapped(t, maxMapped())
	c, err := l.tryAccept()
	require.NoError(t, err)
	require.Nil(t, c)
	awaitAdvert(t, addr, errAdvertWithdrawn)
	require.False(t, l.deadline.IsZero(), "no event will say that it has passed")
	undo()
	expect(t, accept(t, l), payload)
}

func TestClientThatCannotBeWatchedIsKept(t *testing.T) {
	l, addr := listen(t)
	fd, h := stalledClient(t, addr)
	epoll := l.epoll
	l.epoll = -1
	_, err := l.acceptFrom(&l.sockets[1])
	l.epoll = epoll
	require.ErrorContains(t, err, "epoll_ctl")
	require.NoError(t, sendHello(fd, h, memfdWith(t, version2.fileSize(), seals)))
	require.Equal(t, h.src, accept(t, l).remote)
}

func TestWithheldMemfdWithdrawsTheAdverts(t *testing.T) {
	for _, served := range []bool{false, true} {
		l, addr := listen(t)
		if served {
			expectNext(t, l, addr)
		}
		fd, h := stalledClient(t, addr)
		_, err := l.tryAccept()
		require.NoError(t, err)
		// Credentials crowd the memfd out of the control buffer, which looks the same.
		require.NoError(t, unix.SetsockoptInt(l.pending[0].fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1))
		require.NoError(t, sendHello(fd, h, memfdWith(t, version2.fileSize(), seals)))
		done := acceptAndClose(l)
		awaitAdvert(t, addr, errAdvertWithdrawn)
		require.NoError(t, l.Close())
		require.ErrorIs(t, result(done), net.ErrClosed)
		require.Equal(t, served, time.Until(l.withdrawnUntil) <= withheldRetry)
	}
}

func TestDroppedClientIsWarned(t *testing.T) {
	for _, drop := range []func(*listener){
		func(l *listener) { l.dropOneSilent() },
		func(l *listener) { l.pending[0].expires = time.Now(); _, _ = l.tryAccept() },
	} {
		l, addr := listen(t)
		fd, _ := stalledClient(t, addr)
		expectNext(t, l, addr)
		drop(l)
		require.True(t, hungUp(fd))
		require.False(t, nothingUnread(fd))
	}
}

func TestHelloThatCrossesTheWarning(t *testing.T) {
	for _, want := range []error{nil, errNoListener} {
		l, addr := listen(t)
		fd, h, err := rawDial(addr)
		require.NoError(t, err)
		expectNext(t, l, addr)
		theirs := l.pending[0].fd
		require.Zero(t, sendDoorbell(theirs))
		a, err := (&dial{fd: fd, hello: h}).sendMemory()
		own(t, a, err)
		done := background(func() error { return a.awaitAcceptIfWarned(t.Context()) })
		if want != nil { // The listener's last look came before the hello.
			l.removePending(0)
			closeSafely(theirs, nil)
			require.ErrorIs(t, result(done), want)
			continue
		}
		require.False(t, l.dropIfSilent(0))
		b := accept(t, l)
		require.NoError(t, result(done))
		woken := park(t, b, transport.In, inPoller)
		send(t, a, payload)
		require.NoError(t, result(woken))
		expect(t, b, payload)
	}
}

func TestFailedDoorbellIsSentAgain(t *testing.T) {
	a, b := pair(t)
	queued := 0
	for sendDoorbell(a.fd) == 0 {
		queued++
	}
	b.arm(transport.In)
	send(t, a, []byte("request"))
	discardPeeked(b.fd, make([]byte, queued))
	testkit.Eventually(t, "the doorbell to arrive", func() bool { return !nothingUnread(b.fd) })
}

package shm

import (
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// passLingering sends a loopback socket whose last close blocks until the test ends.
func passLingering(t *testing.T, over int, message []byte, flags int) {
	t.Helper()
	addr := reserve(t)
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer closeSocket(fd)
	require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<20))
	require.NoError(t, unix.Connect(fd, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}))
	for err == nil {
		err = unix.Sendto(fd, payload, unix.MSG_DONTWAIT, nil)
	}
	err = unix.Sendmsg(over, message, unix.UnixRights(fd), nil, flags)
	if err == unix.EOPNOTSUPP {
		t.Skip("this kernel's Unix sockets have no out-of-band data")
	}
	require.NoError(t, err)
	require.NoError(t, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 60}))
}

func returns(t *testing.T, f func()) {
	t.Helper()
	require.NoError(t, result(background(func() error { f(); return nil })))
}

func TestPassedDescriptorBlocksNobody(t *testing.T) {
	doorbell := []byte{0}
	for name, run := range map[string]func(t *testing.T, flags int){
		"Close": func(t *testing.T, flags int) {
			a, b := pair(t)
			passLingering(t, a.fd, doorbell, flags)
			returns(t, b.Close)
			expectEnd(t, a, io.EOF)
		},
		"Close, behind many doorbells": func(t *testing.T, flags int) {
			a, b := pair(t)
			require.NoError(t, unix.Sendto(a.fd, make([]byte, 1000), 0, nil))
			passLingering(t, a.fd, doorbell, flags)
			returns(t, b.Close)
		},
		"Wait": func(t *testing.T, flags int) {
			a, b := pair(t)
			passLingering(t, a.fd, doorbell, flags)
			b.sleep.doorbells.Store(doorbellBatch)
			returns(t, func() { b.Wait(transport.In) })
			expectEnd(t, b, errCorrupt)
			returns(t, b.Close)
		},
		"Listener.Close, in the backlog": func(t *testing.T, flags int) {
			l, addr := listen(t)
			fd, _ := stalledClient(t, addr)
			passLingering(t, fd, doorbell, flags)
			queued := dialTo(t, addr)
			returns(t, func() { _ = l.Close() })
			expectEnd(t, queued, unix.ECONNRESET)
			listenOn(t, addr, false, 0)
		},
		"Listener.Close, pending": func(t *testing.T, flags int) {
			l, addr := listen(t)
			fd, _ := stalledClient(t, addr)
			expectNext(t, l, addr)
			passLingering(t, fd, doorbell, flags)
			returns(t, func() { _ = l.Close() })
		},
		"Accept": func(t *testing.T, flags int) {
			l, addr := listen(t)
			fd, h := stalledClient(t, addr)
			passLingering(t, fd, doorbell, flags)
			require.NoError(t, sendHello(fd, h, memfdWith(t, version2.fileSize(), seals)))
			dialTo(t, addr).Close()
			var s transport.Stream
			var err error
			returns(t, func() { s, err = l.Accept() })
			require.NotEqual(t, h.src, own(t, s, err).remote)
			require.True(t, hungUp(fd))
		},
	} {
		for kind, flags := range map[string]int{"in band": 0, "out of band": unix.MSG_OOB} {
			t.Run(name+", "+kind, func(t *testing.T) {
				descriptors(t) // waits for the closer
				run(t, flags)
				require.NotZero(t, closing(), "the closer is the one that waits")
			})
		}
	}
}

func TestSocketWithOnlyDoorbellsIsClosedInPlace(t *testing.T) {
	a, b := pair(t)
	descriptors(t)
	require.Zero(t, sendDoorbell(a.fd))
	b.Close()
	require.ErrorIs(t, b.sleep.file.Close(), os.ErrClosed)
}

func TestLentBytesCountAsReadAtClose(t *testing.T) {
	for _, size := range []int{7, maxLoan / 2} { // in each ring
		for unlent, want := range []error{io.EOF, unix.ECONNRESET} {
			a, b := pair(t)
			send(t, a, payload[:size])
			lent, err := b.Peek()
			require.NoError(t, err)
			require.Len(t, lent, size)
			send(t, a, payload[:unlent])
			b.Close()
			b.Consume(size)
			expectEnd(t, a, want)
		}
	}
}

func TestLateDoorbell(t *testing.T) {
	request := []byte("request")
	for read, want := range map[int]error{len(request): io.EOF, 1: unix.ECONNRESET} {
		a, b := pair(t)
		before := a.out.tail.pack()
		send(t, a, request)
		expect(t, b, request[:read])
		send(t, b, payload)
		b.arm(transport.In)
		shutdown(b.fd) // as an exit without Close does
		a.ringDoorbell(transport.In, before)
		expect(t, a, payload)
		expectEnd(t, a, want)
	}
}

package companion

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// control runs f on a socket's descriptor, unless that is closed.
func control(c syscall.Conn, f func(fd int)) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}

// polled reports whether a descriptor has one of the events, or has failed.
func polled(fd int, events int16) bool {
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, 0); err != unix.EINTR {
			return n > 0
		}
	}
}

// readable reports whether a read or an accept would not wait. It leaves a pending error in place.
func readable(c syscall.Conn) (yes bool) {
	control(c, func(fd int) { yes = polled(fd, unix.POLLIN) })
	return yes
}

func listenerOptions(l *net.TCPListener) (shared, deferred bool) {
	control(l, func(fd int) {
		reuse, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT)
		seconds, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT)
		shared, deferred = reuse > 0, seconds > 0
	})
	return shared, deferred
}

// acceptAtOnce turns TCP_DEFER_ACCEPT off.
func acceptAtOnce(l *net.TCPListener) {
	control(l, func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 0) })
}

// boundPort returns the port to which a Control hook has bound the socket, or 0.
func boundPort(raw syscall.RawConn) (port uint16) {
	_ = raw.Control(func(fd uintptr) {
		switch sa, _ := unix.Getsockname(int(fd)); sa := sa.(type) {
		case *unix.SockaddrInet4:
			port = uint16(sa.Port)
		case *unix.SockaddrInet6:
			port = uint16(sa.Port)
		}
	})
	return port
}

// portRange returns the host's ephemeral ports, narrowed as the kernel would if a Control hook
// has set IP_LOCAL_PORT_RANGE.
func portRange(raw syscall.RawConn) (low, high uint16) {
	low, high = limits.RecentEphemeralPorts()
	var option int
	_ = raw.Control(func(fd uintptr) { option, _ = unix.GetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE) })
	if port := uint16(option); low <= port && port <= high {
		low = port
	}
	if port := uint16(option >> 16); low <= port && port <= high {
		high = port
	}
	return low, high
}

// requestPort has a socket connect from the port. Binding to it ignores ip_local_reserved_ports, and
// keeps it from every other connection of the host, so that is the last resort, for kernels
// before 6.3. bindTo is as for Announce.
func requestPort(raw syscall.RawConn, port uint16, bindTo *net.TCPAddr) (err error) {
	_ = raw.Control(func(fd uintptr) {
		if unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE, int(int32(uint32(port)<<16|uint32(port)))) == nil {
			return
		}
		if bindTo != nil {
			bindTo.Port = int(port)
			return
		}
		var sa unix.Sockaddr = &unix.SockaddrInet4{Port: int(port)}
		if family, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_DOMAIN); family == unix.AF_INET6 {
			sa = &unix.SockaddrInet6{Port: int(port)}
		}
		err = os.NewSyscallError("bind", unix.Bind(int(fd), sa))
	})
	return err
}

// peek copies the stream's first bytes to b, again and again as they come, until enough
// says so, the stream ends or the context does. It takes none of them.
func peek(ctx context.Context, tcp *net.TCPConn, b []byte, enough func(n int) bool) (n int, err error) {
	raw, err := tcp.SyscallConn()
	if err != nil {
		return 0, err
	}
	defer interruptReads(ctx, tcp)()
	waitErr := raw.Read(func(fd uintptr) bool {
		ended := polled(int(fd), unix.POLLRDHUP) // Check this first: after the end, no more bytes come.
		got, _, peekErr := unix.Recvfrom(int(fd), b, unix.MSG_PEEK|unix.MSG_DONTWAIT)
		switch n = max(got, 0); {
		case peekErr == unix.EAGAIN:
			return false
		case peekErr != nil:
			err = peekErr
		case n > 0 && enough(n):
		case n == 0 || ended:
			err = io.EOF
		default:
			return false
		}
		return true
	})
	return n, errors.Join(err, waitErr)
}

// A socket is a companion that carries frames. Its owner calls close once, and after
// that only the two methods that wait.
type socket struct {
	tcp *net.TCPConn
	raw syscall.RawConn
	fd  int
}

func newSocket(tcp *net.TCPConn) socket {
	s := socket{tcp: tcp}
	s.raw, _ = tcp.SyscallConn() // It fails only for a nil connection.
	control(tcp, func(fd int) { s.fd = fd })
	return s
}

// awaitRead waits for bytes, and reads up to n of them into a buffer from the pool. An
// idle connection therefore holds none.
func (s socket) awaitRead(n int) (b *readBuffer, got int, err error) {
	waitErr := s.raw.Read(func(fd uintptr) bool {
		b = readBuffers.Get().(*readBuffer)
		if got, err = unix.Read(int(fd), b[:n]); got > 0 {
			return true
		}
		readBuffers.Put(b)
		if b, got = nil, 0; err == nil {
			err = io.EOF
		}
		return err != unix.EAGAIN
	})
	if waitErr != nil {
		return nil, 0, net.ErrClosed
	}
	return b, got, err
}

// awaitRoom waits until a write would take bytes or fail.
func (s socket) awaitRoom() {
	_ = s.raw.Write(func(fd uintptr) bool { return polled(int(fd), unix.POLLOUT) })
}

// unacknowledged returns how many of the bytes written the peer's kernel may not have.
func (s socket) unacknowledged() int {
	n, _ := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)
	return n
}

// limitUnsent has write take nothing while the kernel has n bytes that it has not sent.
func (s socket) limitUnsent(n int) {
	_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, n)
}

// enlarge gives the socket the largest send buffer that a program may ask for, unless the
// kernel has chosen a larger one. The kernel doubles the size that it is given.
func (s socket) enlarge() {
	most := int(min(limits.Number("/proc/sys/net/core/wmem_max", 0), 1<<29))
	if size, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF); most == 0 || size < 2*most {
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<29)
	}
}

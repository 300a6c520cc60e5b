package sdp

import (
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// socketFacts are what a listening socket's options add to its address.
type socketFacts struct {
	v6only, reusePort bool
	device            string // the interface that it is bound to, if any
	namespace         uint64 // 0 before Linux 5.14
}

func describeSocket(raw syscall.RawConn) (s socketFacts) {
	_ = raw.Control(func(fd uintptr) {
		only, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
		reuse, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT)
		s.device, _ = unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		s.namespace, _ = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		s.v6only, s.reusePort = only == 1, reuse > 0
	})
	return s
}

// inOurNamespace reports whether the calling thread's sockets are in the socket's network
// namespace. Elsewhere its address would be another program's.
func (s socketFacts) inOurNamespace() bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true // The driver will meet the same shortage, and report it.
	}
	defer unix.Close(fd) //nolint:errcheck // nothing to flush
	ours, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return ours == s.namespace || s.namespace == 0
}

// setBacklog changes the backlog of a socket that is listening already.
func setBacklog(raw syscall.RawConn, backlog int) (err error) {
	if closed := raw.Control(func(fd uintptr) { err = unix.Listen(int(fd), backlog) }); closed != nil {
		return closed
	}
	return os.NewSyscallError("listen", err)
}

// A socketIO moves what a socket has, or has room for, without waiting.
type socketIO struct {
	raw     syscall.RawConn
	attempt func(fd uintptr) bool
	p       []byte
	n       int
	err     error
}

func newSocketIO(raw syscall.RawConn, name string, call func(int, []byte) (int, error)) *socketIO {
	s := &socketIO{raw: raw}
	s.attempt = func(fd uintptr) bool {
		n, err := call(int(fd), s.p)
		if err == unix.EAGAIN || err == unix.EINTR { //nolint:errorlint // a bare errno
			err = nil
		}
		s.n, s.err = max(n, 0), os.NewSyscallError(name, err)
		return true
	}
	return s
}

// Read and Write leave the socket's deadline or closing for a blocking call to report.
func (s *socketIO) Read(p []byte) (int, error) {
	s.p, s.n, s.err = p, 0, nil
	_ = s.raw.Read(s.attempt)
	return s.n, s.err
}

func (s *socketIO) Write(p []byte) (int, error) {
	s.p, s.n, s.err = p, 0, nil
	_ = s.raw.Write(s.attempt)
	return s.n, s.err
}

func socketReader(raw syscall.RawConn) io.Reader { return newSocketIO(raw, "read", unix.Read) }

func socketWriter(raw syscall.RawConn) io.Writer { return newSocketIO(raw, "write", unix.Write) }

// copyKeepingMode returns a copy of f whose Fd method does not make the socket blocking, or nil.
func copyKeepingMode(f *os.File) (dup *os.File) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if copied, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
				dup = os.NewFile(uintptr(copied), f.Name())
			}
		})
	}
	return dup
}

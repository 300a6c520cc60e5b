package shm

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/spare"
)

// These calls never block, so they skip the scheduler's bookkeeping. None allocates.

func newSocket() (int, error) { return unixSocket(unix.SOCK_STREAM) }

func unixSocket(kind int) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func closeSocket(fd int) {
	_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0)
}

func connect(fd int, name []byte) unix.Errno { return withName(unix.SYS_CONNECT, fd, name) }
func bind(fd int, name []byte) unix.Errno    { return withName(unix.SYS_BIND, fd, name) }

type sockaddr struct {
	family uint16
	name   [maxName]byte
}

const nameOffset = 2

func withName(call uintptr, fd int, name []byte) unix.Errno {
	sa := sockaddr{family: unix.AF_UNIX}
	size := nameOffset + copy(sa.name[:], name)
	_, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(size))
	return errno
}

// peerIsNamed reports whether the peer is, or was until it closed, bound to name.
func peerIsNamed(fd int, name []byte) bool {
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	_, _, errno := unix.RawSyscall(unix.SYS_GETPEERNAME, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)))
	return errno == 0 && int(size) == nameOffset+len(name) && string(sa.name[:len(name)]) == string(name)
}

func sendDoorbell(fd int) unix.Errno {
	var doorbell byte
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&doorbell)), 1,
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return errno
}

func shutdown(fd int) {
	_, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_RDWR, 0)
}

// disconnect undoes a datagram socket's connect.
func disconnect(fd int) {
	sa := sockaddr{family: unix.AF_UNSPEC}
	_, _, _ = unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&sa)), nameOffset)
}

// silent reports whether the socket has nothing unread.
func nothingUnread(fd int) bool {
	var unread int32
	_, _, _ = unix.RawSyscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCINQ, uintptr(unsafe.Pointer(&unread)))
	return unread == 0
}

// peekData peeks, and reports whether reading as much would drop no descriptor.
func peekData(fd int, b []byte) (n int, plain bool) {
	iov := unix.Iovec{Base: &b[0]}
	iov.SetLen(len(b))
	msg := unix.Msghdr{Iov: &iov, Iovlen: 1}
	got, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if errno != 0 {
		got = 0
	}
	return int(got), msg.Flags&unix.MSG_CTRUNC == 0 && !hasUrgent(fd)
}

// hasUrgent reports whether there is an out-of-band byte. One can carry
// descriptors, and a peek passes over it where a read drops it.
func hasUrgent(fd int) bool {
	var b byte
	_, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&b)), 1,
		unix.MSG_OOB|unix.MSG_PEEK|unix.MSG_DONTWAIT, 0, 0)
	return errno == 0
}

// skip reads bytes that have been peeked at. The kernel closes descriptors sent with them.
func discardPeeked(fd int, b []byte) {
	_, _, _ = unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
}

// discard drops some bells. It reports false, and drops none, if it finds anything else.
func discardDoorbells(fd int) bool {
	var b [4 * doorbellBatch]byte
	n, plain := peekData(fd, b[:])
	if plain && n > 0 {
		discardPeeked(fd, b[:n])
	}
	return plain
}

// hungUp reports whether the socket has ended, whatever is unread in it.
func hungUp(fd int) bool {
	for {
		p := unix.PollFd{Fd: int32(fd), Events: unix.POLLRDHUP}
		var now unix.Timespec
		_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
		if errno == unix.EINVAL {
			// poll refuses even one descriptor under a limit of none. A send
			// tells us too, at the price of waking the peer.
			return disconnected(sendDoorbell(fd))
		}
		if errno != unix.EINTR {
			return p.Revents != 0
		}
	}
}

// disconnected reports whether a send failed because the peer is gone.
func disconnected(errno unix.Errno) bool {
	return errno == unix.EPIPE || errno == unix.ECONNRESET || errno == unix.ENOTCONN
}

// exhausted reports whether err is a shortage of ours, which may pass.
func isShortage(err error) bool {
	return spare.OutOfDescriptors(err) || errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOBUFS)
}

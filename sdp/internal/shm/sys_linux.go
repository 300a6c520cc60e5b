package shm

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/spare"
)

// The calls in this file never block, so most are raw system calls, which skip the scheduler's
// bookkeeping. None allocates, as the wrappers in package unix do for a socket address.

func newSocket() (int, error) { return unixSocket(unix.SOCK_STREAM) }

func unixSocket(kind int) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func closeSocket(fd int) {
	_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0)
}

func connect(fd int, name []byte) unix.Errno {
	return withAddress(unix.SYS_CONNECT, fd, unix.AF_UNIX, name)
}
func bind(fd int, name []byte) unix.Errno { return withAddress(unix.SYS_BIND, fd, unix.AF_UNIX, name) }

// disconnect undoes a datagram socket's connect.
func disconnect(fd int) { _ = withAddress(unix.SYS_CONNECT, fd, unix.AF_UNSPEC, nil) }

// A sockaddr is a struct sockaddr_un.
type sockaddr struct {
	family uint16
	name   [maxName]byte
}

const nameOffset = 2

// withAddress makes a system call whose arguments are a socket, an address and its length.
func withAddress(call uintptr, fd int, family uint16, name []byte) unix.Errno {
	sa := sockaddr{family: family}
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

// withByte calls sendto or recvfrom for one byte, whose value is of no interest.
func withByte(call uintptr, fd int, flags uintptr) unix.Errno {
	var b byte
	_, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&b)), 1, flags|unix.MSG_DONTWAIT, 0, 0)
	return errno
}

func sendDoorbell(fd int) unix.Errno { return withByte(unix.SYS_SENDTO, fd, unix.MSG_NOSIGNAL) }

func shutdown(fd int) {
	_, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_RDWR, 0)
}

// nothingUnread reports whether the socket's receive queue is empty.
func nothingUnread(fd int) bool {
	unread, _ := unix.IoctlGetUint32(fd, unix.SIOCINQ)
	return unread == 0
}

// peekData peeks at up to len(b) bytes. They are plain if reading them would close no
// descriptor that the peer has passed.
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

// hasUrgent reports whether the socket has an out-of-band byte. Such a byte can carry
// descriptors, which a peek would not reveal but a read would close.
func hasUrgent(fd int) bool { return withByte(unix.SYS_RECVFROM, fd, unix.MSG_OOB|unix.MSG_PEEK) == 0 }

// discardPeeked reads bytes that have been peeked at. The kernel closes any descriptors that
// came with them.
func discardPeeked(fd int, b []byte) {
	_, _, _ = unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
}

// discardDoorbells reads the doorbells that have arrived, up to a few batches. If it finds a
// descriptor or out-of-band data, it reads nothing and reports false.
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
			// ppoll refuses even one descriptor if RLIMIT_NOFILE is 0. A send gives the answer
			// too, at the price of waking the peer.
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

// isShortage reports whether err is a lack of descriptors or memory, which may pass.
func isShortage(err error) bool {
	return spare.OutOfDescriptors(err) || errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOBUFS)
}

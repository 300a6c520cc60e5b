package companion

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// write takes what there is room for of two buffers, which may be nothing. They may be on the
// caller's stack, and unix.SendmsgBuffers can put pointers to them on the heap, where a move of
// the stack would leave them stale.
func (s socket) write(first, second []byte) (int, error) {
	iov := [2]unix.Iovec{{Base: unsafe.SliceData(first)}, {Base: unsafe.SliceData(second)}}
	iov[0].SetLen(len(first))
	iov[1].SetLen(len(second))
	msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
	n, _, errno := unix.Syscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN:
		return 0, nil
	default:
		return 0, errno
	}
}

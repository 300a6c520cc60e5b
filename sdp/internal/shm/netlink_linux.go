package shm

import (
	"encoding/binary"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A refusedError is the kernel's answer to a query, as against a failure to ask.
type refusedError struct{ errno unix.Errno }

func (e refusedError) Error() string { return "netlink: " + e.errno.Error() }
func (e refusedError) Unwrap() error { return e.errno }

// netlinkSocket returns a socket that is connected to the kernel, and so takes messages from
// nobody else. It receives the notifications of the given groups.
func netlinkSocket(protocol int, groups uint32) (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return -1, os.NewSyscallError("netlink socket", err)
	}
	if groups != 0 {
		err = os.NewSyscallError("netlink bind", unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}))
	}
	if err == nil {
		err = os.NewSyscallError("netlink connect", unix.Connect(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
	}
	if err != nil {
		closeSocket(fd)
		return -1, err
	}
	return fd, nil
}

func netlinkRequest(kind, flags uint16, body []byte) []byte {
	head := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + len(body)), Type: kind, Flags: unix.NLM_F_REQUEST | flags}
	request, _ := binary.Append(nil, binary.NativeEndian, head) // It fails only for types of no fixed size.
	return append(request, body...)
}

// query is queryOn with a socket of its own.
func query(protocol int, kind, flags uint16, body []byte, each func([]byte)) error {
	fd, err := netlinkSocket(protocol, 0)
	if err != nil {
		return err
	}
	defer closeSocket(fd)
	return queryOn(fd, kind, flags, body, each)
}

// queryOn sends the kernel one request, and passes the body of each answer to each.
func queryOn(fd int, kind, flags uint16, body []byte, each func([]byte)) error {
	if _, err := unix.Write(fd, netlinkRequest(kind, flags, body)); err != nil {
		return os.NewSyscallError("netlink write", err)
	}
	buf := make([]byte, 8<<10) // netlink(7) advises this size to avoid truncation.
	for {
		// The kernel answers within our own calls, so there is nothing to wait for.
		n, _, err := unix.Recvfrom(fd, buf, unix.MSG_DONTWAIT)
		if err != nil {
			return os.NewSyscallError("netlink read", err)
		}
		messages, err := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil {
			return os.NewSyscallError("netlink parse", err)
		}
		for _, m := range messages {
			if m.Header.Type != unix.NLMSG_ERROR && m.Header.Type != unix.NLMSG_DONE {
				each(m.Data)
				continue
			}
			if len(m.Data) >= 4 && binary.NativeEndian.Uint32(m.Data) != 0 {
				return refusedError{unix.Errno(-binary.NativeEndian.Uint32(m.Data))}
			}
			return nil
		}
		if flags&unix.NLM_F_DUMP == 0 {
			return nil
		}
	}
}

// appendAttr appends an attribute. It adds no padding, so the value's length must be a
// multiple of four.
func appendAttr(b []byte, kind uint16, value []byte) []byte {
	b = binary.NativeEndian.AppendUint16(b, uint16(unix.SizeofNlAttr+len(value)))
	return append(binary.NativeEndian.AppendUint16(b, kind), value...)
}

// findAttr returns the value of an attribute, or nil.
func findAttr(b []byte, kind uint16) []byte {
	for len(b) >= unix.SizeofNlAttr {
		size := int(binary.NativeEndian.Uint16(b))
		if size < unix.SizeofNlAttr || size > len(b) {
			break
		}
		if binary.NativeEndian.Uint16(b[2:]) == kind {
			return b[unix.SizeofNlAttr:size]
		}
		b = b[min((size+3)&^3, len(b)):]
	}
	return nil
}

package shm

import (
	"bytes"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

var (
	errNoHelloYet = errors.New("the hello has not arrived")
	errBadMemory  = errors.New("the hello did not bring exactly one sealed memfd of the right size")
	errUrgent     = errors.New("the hello came with out-of-band data")
	errWithheld   = errors.New("a security module withheld the memfd")
	errBadAddress = errors.New("the hello claims an address that it has no right to")
)

// handshake checks a client's hello and maps its memory. After errNoHelloYet or a shortage the
// hello is still unread, and handshake can be called again.
func (l *listener) handshake(from client) (hello, memory, error) {
	var buf [helloSize]byte
	fd := from.fd
	n, memfd, err := peekHello(fd, buf[:])
	if err != nil {
		return hello{}, nil, err
	}
	h, err := parseHello(buf[:n])
	if err == nil && !safeToMap(memfd, h.version) {
		err = errBadMemory
	}
	if err != nil {
		closeInBackground(memfd)
		return hello{}, nil, err
	}
	l.withheldPause = withheldRetry
	var mem memory
	if err = errUrgent; !hasUrgent(fd) {
		mem, err = mapMemory(memfd)
	}
	_ = unix.Close(memfd) // Close it now, because checkAddresses may need a descriptor.
	if err != nil {
		return hello{}, nil, err
	}
	if err = l.checkClient(from, h); err == nil && h.needsMonitor() {
		err = prepareMonitor(fd)
	}
	if err != nil {
		mem.unmap()
		return hello{}, nil, err
	}
	discardPeeked(fd, buf[:])
	return h, mem, nil
}

// peekHello copies the hello to buf and returns the memfd that came with it. It only peeks,
// because a read would destroy the memfd if there were no descriptor free for it.
func peekHello(fd int, buf []byte) (n, memfd int, err error) {
	const attempts = 4 // Losing the race for the last descriptor this often is unlikely.
	control := make([]byte, unix.CmsgSpace(4))
	for range attempts {
		n, size, flags, _, err := unix.Recvmsg(fd, buf, control, unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
		if errors.Is(err, unix.EAGAIN) {
			return 0, -1, errNoHelloYet
		} else if err != nil {
			return 0, -1, os.NewSyscallError("recvmsg", err)
		}
		// The buffer has room for only one control message.
		var fds []int
		if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) > 0 {
			fds, _ = unix.ParseUnixRights(&messages[0]) // It fails only for other kinds of message.
		}
		truncated := flags&unix.MSG_CTRUNC != 0
		if len(fds) == 1 && !truncated {
			return n, fds[0], nil
		}
		for _, stray := range fds {
			closeInBackground(stray)
		}
		if len(fds) > 0 || !truncated {
			return 0, -1, errBadMemory
		}
		// The kernel doesn't say why it withheld the descriptor. If one is free
		// now, either it has just come free or a security module is at work.
		probe, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return 0, -1, os.NewSyscallError("recvmsg", unix.EMFILE)
		}
		closeSocket(probe)
	}
	return 0, -1, errWithheld
}

// checkClient accepts only addresses that the client has reserved, and that any proof was for.
func (l *listener) checkClient(from client, h hello) error {
	var name [maxName]byte
	if !peerIsNamed(from.fd, h.appendDialName(name[:0])) || from.proved != nil && !h.sameRoute(*from.proved) {
		return errBadAddress
	}
	return l.checkAddresses(h)
}

// checkAddresses accepts only a pair that a local TCP client could have made.
func (l *listener) checkAddresses(h hello) error {
	if !l.serves(h.dst, h.zone) {
		return errBadAddress
	}
	src, dst := h.src.Addr(), h.dst.Addr()
	if dst != netip.IPv6Loopback() {
		if _, err := localSource(dst, h.zone); err != nil {
			return err
		}
	}
	if src == dst {
		return nil
	}
	_, err := localSource(src, h.zone)
	return err
}

// serves reports whether the listener has the name of dst, or of the wildcard address.
func (l *listener) serves(dst netip.AddrPort, zone uint32) bool {
	exact := version1.appendListenName(make([]byte, 0, maxName), dst, zone)
	wildcard := version1.appendListenName(make([]byte, 0, maxName), netip.AddrPortFrom(wildcardOf(dst.Addr()), dst.Port()), 0)
	for i := range l.sockets { // A proof holds no lock, so it may read only the names.
		if name := l.sockets[i].name; bytes.Equal(name, exact) || bytes.Equal(name, wildcard) {
			return true
		}
	}
	return false
}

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
	errBadTicket  = errors.New("the hello names memory that the listener does not have")
	errUrgent     = errors.New("the hello came with out-of-band data")
	errWithheld   = errors.New("a security module withheld the memfd")
	errBadAddress = errors.New("the hello claims an address that it has no right to")
)

const noMemfd = -1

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
	var mem memory
	switch {
	case memfd == noMemfd && (err != nil || h.ticket == 0):
		err = errBadMemory
	case memfd == noMemfd:
		mem, err = l.redeemTicket(from, h)
	case err != nil:
		closeInBackground(memfd)
	default:
		mem, err = l.mapMemfd(from, h, memfd)
	}
	if err != nil {
		return hello{}, nil, err
	}
	discardPeeked(fd, buf[:])
	return h, mem, nil
}

// mapMemfd checks a client and maps its memfd, which it closes.
func (l *listener) mapMemfd(from client, h hello, memfd int) (memory, error) {
	if !safeToMap(memfd, h.version) {
		closeInBackground(memfd)
		return nil, errBadMemory
	}
	l.withheldPause = withheldRetry
	mem, err := mapMemory(memfd)
	_ = unix.Close(memfd) // Close it now, because checkAddresses may need a descriptor.
	if err != nil {
		return nil, err
	}
	if err := l.checkClient(from, h); err != nil {
		mem.unmap()
		return nil, err
	}
	return mem, nil
}

// redeemTicket checks a client, and returns the kept memory that its hello names.
func (l *listener) redeemTicket(from client, h hello) (memory, error) {
	if err := l.checkClient(from, h); err != nil {
		return nil, err
	}
	mem := l.kept.take(func(k keptMemory) bool { return k.ticket == h.ticket })
	if mem == nil {
		return nil, errBadTicket
	}
	return mem, nil
}

// peekHello copies the hello to buf and returns the memfd that came with it, or noMemfd. It only peeks,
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
		if len(fds) == 0 && size == 0 && !truncated {
			return n, noMemfd, nil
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
// It also takes the descriptors that the connection will need to watch them.
func (l *listener) checkClient(from client, h hello) error {
	if hasUrgent(from.fd) {
		return errUrgent
	}
	var name [maxName]byte
	if !peerIsNamed(from.fd, h.appendDialName(name[:0])) || from.proved != nil && !h.sameRoute(*from.proved) {
		return errBadAddress
	}
	if err := l.checkAddresses(h); err != nil || !h.needsMonitor() {
		return err
	}
	return prepareMonitor(from.fd)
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

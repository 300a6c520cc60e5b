package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/stream"
)

// A Unix socket can't be polled for room in a backlog, so Dial tries again.
const (
	firstRetry   = 500 * time.Microsecond
	longestRetry = 64 * time.Millisecond
	ownerRecheck = time.Second
)

// Dial connects to the listener that serves remote. local may be zero, or have
// a zero port. Dial needs nothing from the listener's program, and the listener
// never accepts a connection for which Dial failed.
func Dial(ctx context.Context, local, remote netip.AddrPort) (stream.Stream, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if !remote.IsValid() || latelyForeign(remote.Addr()) {
		return nil, ErrNoListener
	}
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	d := dial{fd: fd, local: local, remote: remote}
	if err := d.meet(ctx); err != nil {
		closeSocket(fd)
		return nil, err
	}
	c, err := d.offer()
	if err != nil {
		return nil, err
	}
	return c, nil
}

type dial struct {
	fd            int
	local, remote netip.AddrPort // as given
	hello         hello
}

// meet connects to a listener that has the right to the address, and fills in the hello.
func (d *dial) meet(ctx context.Context) error {
	h := &d.hello
	h.dst = netip.AddrPortFrom(destination(bare(d.local.Addr()), bare(d.remote.Addr())), d.remote.Port())
	var err error
	if h.zone, err = zoneIndex(d.fd, d.remote.Addr()); err != nil {
		return ErrNoListener
	}
	// The common case, in which nobody is there, must do nothing but this.
	var buf [maxName]byte
	name, errno := d.knock(buf[:0])
	if errno == unix.ECONNREFUSED {
		return ErrNoListener
	}
	if err := d.chooseSource(); err != nil {
		return err
	}
	if errno == unix.EAGAIN {
		if errno, err = d.awaitBacklog(ctx, string(name)); err != nil {
			return err
		}
	}
	if errno == unix.ECONNREFUSED {
		return ErrNoListener
	} else if errno != 0 {
		return os.NewSyscallError("connect", errno)
	}
	cred, err := unix.GetsockoptUcred(d.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	if err := checkOwner(cred.Uid, h.dst, h.zone); err != nil {
		return err
	}
	return reservePair(d.fd, h)
}

// destination resolves a dial to a wildcard as the kernel does.
func destination(src, dst netip.Addr) netip.Addr {
	switch {
	case !dst.IsUnspecified():
		return dst
	case dst.Is6():
		return netip.IPv6Loopback()
	case src.Is4() && !src.IsUnspecified():
		return src
	}
	return loopback4
}

// knock tries the address's own name and then its wildcard's. It returns the last tried.
func (d *dial) knock(buf []byte) ([]byte, unix.Errno) {
	dst := d.hello.dst
	name := appendListenName(buf, dst, d.hello.zone)
	if errno := connect(d.fd, name); errno != unix.ECONNREFUSED {
		return name, errno
	}
	name = appendListenName(buf, netip.AddrPortFrom(wildcardOf(dst.Addr()), dst.Port()), 0)
	return name, connect(d.fd, name)
}

// chooseSource also makes sure that the destination is this host.
func (d *dial) chooseSource() error {
	h := &d.hello
	src, err := localSource(h.dst.Addr(), h.zone)
	if errors.Is(err, errNotLocal) {
		if !d.remote.Addr().IsUnspecified() {
			noteForeign(d.remote.Addr())
		}
		return ErrNoListener
	} else if err != nil {
		return err
	}
	if want := bare(d.local.Addr()); want.IsValid() && !want.IsUnspecified() {
		src = want
		if zone, err := zoneIndex(d.fd, d.local.Addr()); err != nil || zone != 0 && zone != h.zone {
			return fmt.Errorf("source address %v is not on the link of %v", d.local.Addr(), d.remote.Addr())
		}
		if _, err := localSource(src, h.zone); err != nil {
			return fmt.Errorf("source address %v: %w", src, err)
		}
	}
	if !canPair(src, h.dst.Addr()) {
		return fmt.Errorf("source address %v does not suit %v", src, h.dst.Addr())
	}
	h.src = netip.AddrPortFrom(src, d.local.Port())
	return nil
}

// awaitBacklog knocks until the answer is not EAGAIN. It checks who holds the
// name, or else a squatter with a full backlog could keep us here for ever.
func (d *dial) awaitBacklog(ctx context.Context, fullName string) (unix.Errno, error) {
	name := append(make([]byte, 0, maxName), fullName...)
	var checked time.Time
	for delay := firstRetry; ; delay = min(2*delay, longestRetry) {
		if time.Since(checked) >= ownerRecheck {
			uid, err := nameOwner(name)
			if err == nil {
				err = checkOwner(uid, d.hello.dst, d.hello.zone)
			}
			if err != nil {
				return 0, err
			}
			checked = time.Now()
		}
		select {
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-time.After(delay):
		}
		var errno unix.Errno
		if name, errno = d.knock(name[:0]); errno != unix.EAGAIN {
			return errno, nil
		}
	}
}

// offer makes the memory and sends it. It takes over the socket, even if it fails.
func (d *dial) offer() (*conn, error) {
	h := d.hello
	memfd, err := newMemfd()
	if err != nil {
		closeSocket(d.fd)
		return nil, err
	}
	defer unix.Close(memfd) //nolint:errcheck // nothing to flush
	mem, err := mapMemory(memfd)
	if err != nil {
		closeSocket(d.fd)
		return nil, err
	}
	c, err := newConn(d.fd, mem, dialler, withZone(d.fd, h.src, h.zone), withZone(d.fd, h.dst, h.zone))
	if err != nil {
		return nil, err
	}
	message := h.encode()
	if err := unix.Sendmsg(d.fd, message[:], unix.UnixRights(memfd), nil, unix.MSG_NOSIGNAL); err != nil {
		c.Abort()
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
			return nil, ErrNoListener // it closed just now
		}
		return nil, fmt.Errorf("passing the shared memory: %w", os.NewSyscallError("sendmsg", err))
	}
	return c, nil
}

package shm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/backlog"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The poller can't report room in a backlog, room for a doorbell or a listener's Accept,
// so those are checked again after pauses that double.
const (
	// firstRetry is about as short a pause as Go's timers can keep in an idle process.
	firstRetry = 500 * time.Microsecond
	// longestRetry keeps the added delay well under TCP's shortest retransmission timeout.
	longestRetry = 64 * time.Millisecond
	// longestBacklogRetry is longer, because a backlog may stay full for long. It equals
	// TCP's first pause before it repeats a SYN.
	longestBacklogRetry = time.Second
	// ownerRecheck is long because looking up a name's owner lists all the host's Unix sockets.
	ownerRecheck = 10 * time.Second
)

// errMemoryShort is Dial's error when the connection is better off on TCP.
var errMemoryShort = transport.NewError(transport.NoMemory, "unread bytes have taken the memory that this process allows for buffers")

// errNoListener is Dial's error when the address is another host's, or when no
// listener of this wire version is there.
var errNoListener = transport.NewError(transport.NoListener, "no shared-memory listener at that address")

// errAdvertWithdrawn is Dial's error when the listener wants no new connections for now.
var errAdvertWithdrawn = fmt.Errorf("%w: it is short of memory or mappings, or is not allowed to receive a memfd", errNoListener)

// A dial is the state of one call to Dial.
type dial struct {
	fd            int
	local, remote netip.AddrPort // as the caller gave them
	hello         hello
	wildcard      bool // the listener is on the wildcard address
	canFallBack   bool
	foreign       bool // the destination has proved to be another host's
	toSelf        bool // this is the self-test, which must pass even for a user whom checkOwner distrusts
}

// Dial implements transport.Dialer. It needs nothing from the listener's program.
func (driver Driver) Dial(ctx context.Context, config transport.DialConfig) (transport.Stream, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	d := dial{local: config.Local, remote: config.Remote, canFallBack: config.CanFallBack()}
	host := peers.Key{Transport: settings.SharedMemory, Host: d.remote.Addr()}
	if !d.remote.IsValid() || driver.Peers.Failure(host, d.remote.Port()) != nil {
		return nil, errNoListener
	}
	if err := d.findAdvert(); err != nil {
		return nil, err
	}
	if err := checkKernel(); err != nil && !isShortage(err) {
		return nil, err
	}
	if mappingsShort() {
		return nil, errTooManyMappings
	}
	s, err := d.connect(ctx)
	if d.foreign && !host.Host.IsUnspecified() {
		// A proxy that listens on the port that its backends use would otherwise wake its
		// own listener, and look up a route, on every dial.
		driver.Peers.Failed(host, err)
	}
	return s, err
}

// connect is the rest of a dial, once findAdvert has found a listener.
func (d *dial) connect(ctx context.Context) (transport.Stream, error) {
	var err error
	if d.fd, err = newSocket(); err != nil {
		return nil, err
	}
	if err := d.connectSocket(ctx); err != nil {
		closeSafely(d.fd, nil)
		return nil, err
	}
	c, err := d.sendMemory()
	if err != nil {
		return nil, err
	}
	if err := c.awaitAcceptIfWarned(ctx); err != nil {
		c.Abort()
		return nil, err
	}
	return c, nil
}

// appendName appends the abstract name, for version v, of the listener that the dial is
// trying.
func (d *dial) appendName(b []byte, v version) []byte {
	dst := d.hello.dst
	if d.wildcard {
		return v.appendListenName(b, netip.AddrPortFrom(wildcardOf(dst.Addr()), dst.Port()), 0)
	}
	return v.appendListenName(b, dst, d.hello.zone)
}

func connectError(errno unix.Errno) error {
	switch errno {
	case 0:
		return nil
	case unix.ECONNREFUSED:
		return errNoListener
	}
	return os.NewSyscallError("connect", errno)
}

// connectSocket connects to the listener, checks that its user has the right to the address,
// and fills in the hello.
func (d *dial) connectSocket(ctx context.Context) error {
	if err := d.chooseSource(); err != nil {
		return err
	}
	if err := d.enterBacklog(ctx); err != nil {
		return err
	}
	h := &d.hello
	cred, err := unix.GetsockoptUcred(d.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	if err := checkOwner(cred.Uid, h.dst, h.zone); err != nil && !d.toSelf {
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

// chooseSource makes sure that the destination is this host, and sets the hello's source
// address to the one that TCP would use.
func (d *dial) chooseSource() error {
	h := &d.hello
	src, err := localSource(h.dst.Addr(), h.zone)
	if d.foreign = errors.Is(err, errNotLocal); d.foreign {
		return errNoListener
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

// enterBacklog connects with the newest version that the listener has a name for, and waits
// for room if the backlog is full.
func (d *dial) enterBacklog(ctx context.Context) (err error) {
	var name []byte
	var errno unix.Errno
	for _, d.hello.version = range []version{version2, version1} {
		name = d.appendName(make([]byte, 0, maxName), d.hello.version)
		if errno = connect(d.fd, name); errno != unix.ECONNREFUSED {
			break
		}
	}
	if errno != unix.EAGAIN {
		return connectError(errno)
	}
	// While we wait we check who holds the name, or else another user who took it and keeps
	// its backlog full could hold us here for ever.
	var checked time.Time
	fd, h := d.fd, d.hello
	gaveUp := backlog.Wait(ctx, backlog.Key{Transport: settings.SharedMemory, Addr: h.dst}, firstRetry, longestBacklogRetry, func() bool {
		if errno := connect(fd, name); errno != unix.EAGAIN {
			err = connectError(errno)
			return true
		}
		if time.Since(checked) >= ownerRecheck {
			var uid uint32
			if uid, err = nameOwner(name); err == nil {
				err = checkOwner(uid, h.dst, h.zone)
			}
			checked = time.Now()
		}
		return err != nil
	})
	return cmp.Or(gaveUp, err)
}

// sendMemory makes the memfd and sends it with the hello. It takes over the socket, even if it
// fails.
func (d *dial) sendMemory() (*conn, error) {
	var mem memory
	memfd, err := newMemfd(d.hello.version)
	if err == nil {
		defer unix.Close(memfd) //nolint:errcheck // nothing to flush
		mem, err = mapMemory(memfd)
	}
	if err == nil && mem.locked() {
		mem.unmap()
		err = errLocked
	}
	if err != nil {
		closeSafely(d.fd, nil)
		return nil, err
	}
	c, err := newConn(d.fd, mem, dialler, d.hello)
	if err != nil {
		return nil, err
	}
	message := d.hello.encode()
	if err := unix.Sendmsg(d.fd, message[:], unix.UnixRights(memfd), nil, unix.MSG_NOSIGNAL); err != nil {
		c.Abort()
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
			return nil, errNoListener // The listener has just closed, or dropped us.
		}
		return nil, fmt.Errorf("passing the shared memory: %w", os.NewSyscallError("sendmsg", err))
	}
	return c, nil
}

// awaitAcceptIfWarned returns at once, unless the listener has warned that it is about to drop
// us (see dropIfSilent). In that case it may or may not have seen the hello, so we wait until
// it accepts the connection or closes the socket.
func (c *conn) awaitAcceptIfWarned(ctx context.Context) error {
	if nothingUnread(c.fd) {
		return nil
	}
	for delay := firstRetry; ; delay = min(2*delay, longestRetry) {
		gone := hungUp(c.fd) // Check this first: once the peer is gone, its state is final.
		switch {
		case c.peer.state.Load()&stateAccepted != 0:
			return nil
		case gone:
			return errNoListener
		case ctx.Err() != nil:
			return ctx.Err()
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		}
	}
}

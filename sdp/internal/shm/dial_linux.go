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
var errNoListener error = &transport.Error{
	Reason: transport.NoListener, Routine: true, Err: errors.New("no shared-memory listener at that address"),
}

// errAdvertWithdrawn is Dial's error when the listener wants no new connections for now.
var errAdvertWithdrawn = fmt.Errorf("%w: it is short of memory or mappings, or is not allowed to receive a memfd", errNoListener)

// A dial is the state of one call to Dial.
type dial struct {
	fd            int
	local, remote netip.AddrPort // as the caller gave them
	localZone     uint32         // the index of local's interface, if it needs one
	hello         hello
	wildcard      bool // the listener is on the wildcard address
	canFallBack   bool
	proved        *identity // the only listener that will do, or nil if any will
	foreign       bool      // the destination has proved to be another host's
	toSelf        bool      // this is the self-test, which must pass even for a user whom checkOwner distrusts
}

// Dial implements transport.Dialer. It needs nothing from the listener's program.
func (driver Driver) Dial(ctx context.Context, config transport.DialConfig) (transport.Stream, error) {
	d, err := driver.find(ctx, config)
	if err == nil {
		err = d.openSocket(ctx)
	}
	if err != nil {
		return nil, err
	}
	return d.finish(ctx)
}

// find begins a dial. It fails unless a listener on this host advertises the address, and this
// process can take another connection.
func (driver Driver) find(ctx context.Context, config transport.DialConfig) (dial, error) {
	d := dial{local: config.Local, remote: config.Remote, canFallBack: config.CanFallBack()}
	if err := ctx.Err(); err != nil {
		return d, err
	}
	host := peers.Key{Transport: settings.SharedMemory, Host: d.remote.Addr()}
	if !d.remote.IsValid() || driver.Peers.Failure(host, d.remote.Port()) != nil {
		return d, errNoListener
	}
	if err := d.findAdvert(); err != nil {
		return d, err
	}
	if err := checkKernel(); err != nil && !isShortage(err) {
		return d, err
	}
	if mappingsShort() {
		return d, errTooManyMappings
	}
	err := d.chooseSource()
	if d.foreign && !host.Host.IsUnspecified() {
		// A proxy that listens on the port that its backends use would otherwise wake its
		// own listener, and look up a route, on every dial.
		driver.Peers.Failed(host, err)
	}
	return d, err
}

// openSocket makes the dial's socket and connects it. The listener's program sees nothing yet.
func (d *dial) openSocket(ctx context.Context) (err error) {
	if d.fd, err = newSocket(); err != nil {
		return err
	}
	if err = d.connectSocket(ctx); err != nil {
		closeSafely(d.fd, nil)
	}
	return err
}

// finish is the rest of a dial, once its socket is connected.
func (d *dial) finish(ctx context.Context) (transport.Stream, error) {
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
	if err := d.enterBacklog(ctx); err != nil {
		return err
	}
	cred, err := d.checkListener(d.fd)
	if err != nil {
		return err
	}
	// Anyone can take an instance's name once its listener has closed.
	if d.proved != nil && cred != d.proved.cred {
		return errOtherListener
	}
	return reservePair(d.fd, &d.hello)
}

// checkListener returns who is at the other end of fd, and fails unless that user has the right
// to the address.
func (d *dial) checkListener(fd int) (unix.Ucred, error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return unix.Ucred{}, os.NewSyscallError("getsockopt", err)
	}
	if d.toSelf {
		return *cred, nil
	}
	return *cred, checkOwner(cred.Uid, d.hello.dst, d.hello.zone)
}

// destination resolves a dial to a wildcard as the kernel does.
func destination(src, dst netip.Addr) netip.Addr {
	switch {
	case !dst.IsUnspecified():
		return dst
	case dst.Is6() || src.Is6(): // Package net uses an IPv6 socket if either is IPv6.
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
		if d.localZone != 0 && d.localZone != h.zone {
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

// tryNames connects to the instance that has proved itself, or else with the newest version that
// the listener has a name for. It returns the last name that it tried.
func (d *dial) tryNames() (name []byte, errno unix.Errno) {
	if d.proved != nil {
		d.hello.version, name = version2, d.proved.instance.listenName()
		return name, connect(d.fd, name)
	}
	for _, d.hello.version = range []version{version2, version1} {
		name = d.appendName(make([]byte, 0, maxName), d.hello.version)
		if errno = connect(d.fd, name); errno != unix.ECONNREFUSED {
			break
		}
	}
	return name, errno
}

// enterBacklog connects, and waits for room if the backlog is full.
func (d *dial) enterBacklog(ctx context.Context) (err error) {
	name, errno := d.tryNames()
	if errno == unix.ECONNREFUSED && d.proved == nil {
		// A listener that requires the proof listens on no other name.
		if errno := connect(d.fd, proofName(d.appendName(nil, version2))); errno == 0 || errno == unix.EAGAIN {
			return transport.ErrProofRequired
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

// sendMemory sends the hello, with a new memfd unless there is memory to use again. It takes over
// the socket, even if it fails.
func (d *dial) sendMemory() (*conn, error) {
	if mem := d.reuseMemory(); mem != nil {
		return d.sendHello(mem, nil)
	}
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
	return d.sendHello(mem, unix.UnixRights(memfd))
}

// sendHello takes over the socket and the mapping, even if it fails.
func (d *dial) sendHello(mem memory, rights []byte) (*conn, error) {
	c, err := newConn(d.fd, mem, dialler, d.hello)
	if err != nil {
		return nil, err
	}
	message := d.hello.encode()
	if err := unix.Sendmsg(d.fd, message[:], rights, nil, unix.MSG_NOSIGNAL); err != nil {
		c.Abort()
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
			return nil, errNoListener // The listener has just closed, or dropped us.
		}
		return nil, fmt.Errorf("passing the shared memory: %w", os.NewSyscallError("sendmsg", err))
	}
	if d.hello.features&featureReuse != 0 {
		c.cache, c.listener = dialled, d.proved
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
		sleep(ctx, delay)
	}
}

// sleep waits for d, or until the context ends.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

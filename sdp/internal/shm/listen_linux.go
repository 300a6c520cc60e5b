package shm

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A dialler sends its hello microseconds after it connects. One that is dropped
// before then finds out from its send, and falls back.
const (
	helloTimeout = 5 * time.Second
	maxPending   = 1024
)

const (
	// shortageRetry is how often a listener looks whether a shortage has passed.
	shortageRetry = 50 * time.Millisecond
	// A memfd is withheld from a listener that has had others only by the policy
	// for some clients, or by a race for the last descriptor. It tries again.
	withheldRetry = time.Minute
	forever       = 100 * 365 * 24 * time.Hour
)

// A Listener accepts shared-memory connections. It has no goroutine: until
// Accept takes them, connections wait in the kernel's backlog.
type listener struct {
	sockets []listenSocket
	adverts []advert
	epoll   int // the doors and the pending clients
	file    *os.File
	raw     syscall.RawConn
	timeout time.Duration
	closed  atomic.Bool
	// hasFallback is set if the clients that we turn away can use TCP instead.
	hasFallback bool
	limit       *transport.ConnLimit
	pairs       openPairs

	mu             sync.Mutex
	pending        []client // oldest first
	deadline       time.Time
	withdrawnUntil time.Time // zero while the signs are up
	received       bool      // a memfd has reached us
	lastFailure    error     // of a handshake
	turn           int
	events         [64]unix.EpollEvent
}

// A door is a listening socket, for one version. Dual stack has them for each
// family, which saves every failing dial a third attempt.
type listenSocket struct {
	fd      int
	version version
	addr    netip.AddrPort
	zone    uint32
}

// A sign tells diallers that the doors are there, or if it has version 2's name,
// that the listener serves TCP too.
type advert struct {
	fd   int
	name []byte
}

// A client has connected, but its handshake is not done.
type client struct {
	fd      int
	expires time.Time
}

// Listen implements transport.Driver.
func (Driver) Listen(config transport.ListenConfig) (transport.Listener, error) {
	addr := config.Addr
	if !addr.IsValid() || addr.Port() == 0 {
		return nil, fmt.Errorf("shared memory needs a bound address, not %v: %w", addr, unix.EINVAL)
	}
	if err := checkKernel(); err != nil {
		return nil, err
	}
	l, err := newListener(addr, config.V6Only, config.Backlog)
	if err != nil {
		return nil, err
	}
	if l.limit = config.Limit; config.CanFallBack() {
		l.allowFallback()
	}
	return l, nil
}

// allowFallback says that the listener's clients can use TCP too, so that either
// end may send them there while its buffer memory is short. Diallers learn of it from
// a sign with version 2's name. It must be called before Accept.
func (l *listener) allowFallback() {
	l.hasFallback = true
	for _, d := range l.sockets {
		if d.version == version2 {
			_ = l.openAdvert(d.version.appendListenName(nil, d.addr, d.zone)) // without it they stay with us
		}
	}
}

func newListener(addr netip.AddrPort, v6only bool, backlog int) (*listener, error) {
	if backlog <= 0 || backlog > math.MaxInt32 {
		backlog = math.MaxInt32 // the kernel lowers it to somaxconn
	}
	// Without routes we would have to reset clients that could have used TCP.
	if !addr.Addr().IsLoopback() {
		fd, err := netlinkSocket(unix.NETLINK_ROUTE)
		if err != nil {
			return nil, fmt.Errorf("shared memory can't check its clients' addresses: %w", err)
		}
		closeSocket(fd)
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(epoll, true) // register fails if this did
	l := &listener{epoll: epoll, timeout: helloTimeout}
	if l.file, l.raw, err = register(epoll); err != nil {
		return nil, err
	}
	err = l.open(addr, backlog)
	if err == nil && addr.Addr().WithZone("") == netip.IPv6Unspecified() && !v6only {
		err = l.open(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), backlog)
	}
	if err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}

// open takes the names of one family. Version 1's comes first, because that is the
// one for which listeners of every release compete.
func (l *listener) open(addr netip.AddrPort, backlog int) error {
	name, err := l.openListenSocket(version1, addr, backlog)
	if err == nil {
		_, err = l.openListenSocket(version2, addr, backlog)
	}
	if err != nil {
		return err
	}
	return l.openAdvert(name)
}

func (l *listener) openAdvert(listenName []byte) (err error) {
	s := advert{name: advertName(listenName)}
	if s.fd, err = unixSocket(unix.SOCK_DGRAM); err != nil {
		return err
	}
	l.adverts = append(l.adverts, s)
	_ = unix.Shutdown(s.fd, unix.SHUT_RD) // so that nobody can queue anything on it
	return takeName(s.fd, s.name)
}

func (l *listener) openListenSocket(v version, addr netip.AddrPort, backlog int) (name []byte, err error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	d := listenSocket{fd: fd, version: v, addr: netip.AddrPortFrom(bare(addr.Addr()), addr.Port())}
	d.zone, err = zoneIndex(fd, addr.Addr())
	l.sockets = append(l.sockets, d)
	if err != nil {
		return nil, err
	}
	name = v.appendListenName(nil, d.addr, d.zone)
	if err := takeName(fd, name); err != nil {
		return nil, err
	}
	if err := unix.Listen(fd, backlog); err != nil {
		return nil, os.NewSyscallError("listen", err)
	}
	return name, l.addToEpoll(fd)
}

func takeName(fd int, name []byte) error {
	if errno := bind(fd, name); errno != 0 {
		return fmt.Errorf("taking the shared-memory name @%s: %w", name[1:], os.NewSyscallError("bind", errno))
	}
	return nil
}

// withdrawAdverts sends diallers to other transports for at least d. A datagram socket
// that is connected to itself refuses all others, and keeps its name.
func (l *listener) withdrawAdverts(d time.Duration) {
	if l.withdrawnUntil.IsZero() {
		for _, s := range l.adverts {
			_ = connect(s.fd, s.name)
		}
	}
	if until := time.Now().Add(d); until.After(l.withdrawnUntil) {
		l.withdrawnUntil = until
	}
}

func (l *listener) restoreAdvertsIfDue() {
	if l.withdrawnUntil.IsZero() || time.Now().Before(l.withdrawnUntil) {
		return
	}
	for _, s := range l.adverts {
		disconnect(s.fd)
	}
	l.withdrawnUntil = time.Time{}
}

func (l *listener) addToEpoll(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event))
}

// Accept waits for a connection. Its errors are net.ErrClosed, and EMFILE or
// ENFILE, after which a later call may succeed. It waits out other shortages.
func (l *listener) Accept() (transport.Stream, error) {
	var c *conn
	var err error
	try := func(uintptr) bool {
		c, err = l.tryAccept()
		return c != nil || err != nil
	}
	for {
		pollErr := l.raw.Read(try)
		switch {
		case c != nil && l.limit.Acquire():
			return c, nil
		case c != nil:
			c.Abort()
			c = nil
			continue
		case l.closed.Load():
			return nil, net.ErrClosed
		case err != nil:
			return nil, err
		case !errors.Is(pollErr, os.ErrDeadlineExceeded):
			return nil, pollErr
		}
		l.mu.Lock()
		l.setDeadline(time.Time{}) // next deals with whoever expired
		l.mu.Unlock()
	}
}

func (l *listener) setDeadline(t time.Time) {
	if !t.Equal(l.deadline) {
		l.deadline = t
		_ = l.file.SetReadDeadline(t) // fails only after Close
	}
}

// next returns nil, nil once there is nothing to do but wait.
func (l *listener) tryAccept() (*conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.closed.Load() {
		if mappingsShort() || l.hasFallback && memoryShort() {
			l.withdrawAdverts(shortageRetry)
		}
		n, err := unix.EpollWait(l.epoll, l.events[:], 0)
		if err == nil && n == 0 && (len(l.pending) == 0 || time.Now().Before(l.pending[0].expires)) {
			l.prepareToWait()
			return nil, nil
		}
		var c *conn
		if err == nil {
			err = spare.Retry(func() (err error) {
				c, err = l.serveOne(l.events[:n])
				return err
			})
		}
		switch {
		case c != nil:
			return c, nil
		case err == nil || errors.Is(err, unix.EINTR):
		case !spare.OutOfDescriptors(err):
			l.lastFailure = err
			l.withdrawAdverts(shortageRetry)
			l.setDeadline(time.Now().Add(shortageRetry))
			return nil, nil
		case !l.dropOneSilent():
			return nil, err
		}
	}
	return nil, net.ErrClosed
}

// rest prepares to wait, when every client that could be served has been.
func (l *listener) prepareToWait() {
	l.restoreAdvertsIfDue()
	wake := l.withdrawnUntil
	if len(l.pending) > 0 && (wake.IsZero() || l.pending[0].expires.Before(wake)) {
		wake = l.pending[0].expires
	}
	l.setDeadline(wake)
}

// step deals with one client. Those that connected first come first.
func (l *listener) serveOne(events []unix.EpollEvent) (*conn, error) {
	ready := func(fd int) bool {
		return slices.ContainsFunc(events, func(e unix.EpollEvent) bool { return int(e.Fd) == fd })
	}
	for i, p := range l.pending {
		overdue := i == 0 && (len(l.pending) > maxPending || !time.Now().Before(p.expires))
		if overdue && l.dropIfSilent(i) {
			return nil, nil
		}
		if overdue || ready(p.fd) {
			h, mem, err := l.handshake(p.fd)
			if isShortage(err) {
				return nil, err
			}
			l.removePending(i)
			return l.finishHandshake(p.fd, h, mem, err)
		}
	}
	for range l.sockets {
		l.turn = (l.turn + 1) % len(l.sockets)
		if fd := l.sockets[l.turn].fd; ready(fd) {
			return l.acceptFrom(fd)
		}
	}
	return nil, nil
}

func (l *listener) removePending(i int) {
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, l.pending[i].fd, nil)
	l.pending = slices.Delete(l.pending, i, i+1)
}

// dismiss drops a client unless it has sent something. We give notice before the
// last look, and a dialler looks for notice after its hello, so at least one sees
// the other. Shutting the socket instead would ruin it for a hello that got in.
func (l *listener) dropIfSilent(i int) bool {
	fd := l.pending[i].fd
	if !nothingUnread(fd) {
		return false
	}
	_ = sendDoorbell(fd)
	if !nothingUnread(fd) {
		return false
	}
	l.removePending(i)
	closeSafely(fd, nil)
	return true
}

// shed frees the descriptor of a client that has sent nothing, if there is one.
func (l *listener) dropOneSilent() bool {
	for i := range l.pending {
		if l.dropIfSilent(i) {
			return true
		}
	}
	return false
}

// admit takes a client from a door's backlog.
func (l *listener) acceptFrom(listening int) (*conn, error) {
	fd, _, err := unix.Accept4(listening, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
		return nil, nil
	} else if err != nil {
		return nil, os.NewSyscallError("accept4", err)
	}
	h, mem, err := l.handshake(fd)
	if !errors.Is(err, errNoHelloYet) && !isShortage(err) {
		return l.finishHandshake(fd, h, mem, err)
	}
	if err := l.addToEpoll(fd); err != nil {
		l.pending = slices.Insert(l.pending, 0, client{fd: fd}) // overdue, so it needs no event
		return nil, err
	}
	l.pending = append(l.pending, client{fd, time.Now().Add(l.timeout)})
	return nil, nil
}

// conclude makes a connection, or drops a client whose handshake failed.
func (l *listener) finishHandshake(fd int, h hello, mem memory, failure error) (*conn, error) {
	switch withheld := errors.Is(failure, errWithheld); {
	case withheld && l.received:
		l.withdrawAdverts(withheldRetry)
	case withheld:
		l.withdrawAdverts(forever)
	}
	if failure != nil {
		l.lastFailure = failure
		closeSafely(fd, nil)
		return nil, nil
	}
	c, err := newConn(fd, mem, acceptor, h)
	if err == nil {
		l.pairs.add(c, h)
	}
	return c, err
}

// Close frees the names and resets the connections that were not accepted.
func (l *listener) Close() error {
	if l.closed.Swap(true) {
		return net.ErrClosed
	}
	err := l.file.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.adverts {
		closeSocket(s.fd)
	}
	for _, p := range l.pending {
		closeSafely(p.fd, nil)
	}
	for _, d := range l.sockets {
		closeListenSocket(d.fd)
	}
	l.pending = nil
	return err
}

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

	"github.com/sdpnet/sdpnet/sdp/internal/stream"
)

// A dialler sends its hello microseconds after it connects. One that is dropped
// before then finds out from its send, and falls back.
const (
	helloTimeout = 5 * time.Second
	maxPending   = 1024
)

// A Listener accepts shared-memory connections. It has no goroutine: until
// Accept takes them, connections wait in the kernel's backlog.
type Listener struct {
	doors   []door
	signs   []int
	epoll   int // the doors and the pending clients
	file    *os.File
	raw     syscall.RawConn
	timeout time.Duration
	closed  atomic.Bool

	mu       sync.Mutex
	pending  []client // oldest first
	deadline time.Time
	turn     int
	events   [64]unix.EpollEvent
}

// A door is a listening socket. Dual stack has one for each family, which
// saves every failing dial a third attempt.
type door struct {
	fd   int
	addr netip.AddrPort
	zone uint32
}

// A client has connected, but its handshake is not done.
type client struct {
	fd      int
	expires time.Time
}

// Listen takes the names for addr, to which the caller has bound a TCP listener.
// A backlog of 0 is the system's default.
func Listen(addr netip.AddrPort, v6only bool, backlog int) (*Listener, error) {
	if !addr.IsValid() || addr.Port() == 0 {
		return nil, fmt.Errorf("shared memory needs a bound address, not %v: %w", addr, unix.EINVAL)
	}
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
	l := &Listener{epoll: epoll, timeout: helloTimeout}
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

func (l *Listener) open(addr netip.AddrPort, backlog int) error {
	fd, err := newSocket()
	if err != nil {
		return err
	}
	d := door{fd: fd, addr: netip.AddrPortFrom(bare(addr.Addr()), addr.Port())}
	d.zone, err = zoneIndex(fd, addr.Addr())
	l.doors = append(l.doors, d)
	if err != nil {
		return err
	}
	name := appendListenName(nil, d.addr, d.zone)
	if err := takeName(fd, name); err != nil {
		return err
	}
	if err := unix.Listen(fd, backlog); err != nil {
		return os.NewSyscallError("listen", err)
	}
	sign, err := unixSocket(unix.SOCK_DGRAM)
	if err != nil {
		return err
	}
	l.signs = append(l.signs, sign)
	_ = unix.Shutdown(sign, unix.SHUT_RD) // so that nobody can queue anything on it
	if err := takeName(sign, signName(name)); err != nil {
		return err
	}
	return l.watch(fd)
}

func takeName(fd int, name []byte) error {
	if errno := bind(fd, name); errno != 0 {
		return fmt.Errorf("taking the shared-memory name @%s: %w", name[1:], os.NewSyscallError("bind", errno))
	}
	return nil
}

func (l *Listener) watch(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event))
}

// Accept waits for a connection. Any error but net.ErrClosed is a shortage,
// such as EMFILE, and a later call may succeed.
func (l *Listener) Accept() (stream.Stream, error) {
	var c *conn
	var err error
	try := func(uintptr) bool {
		c, err = l.next()
		return c != nil || err != nil
	}
	for {
		pollErr := l.raw.Read(try)
		switch {
		case c != nil:
			return c, nil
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

func (l *Listener) setDeadline(t time.Time) {
	if !t.Equal(l.deadline) {
		l.deadline = t
		_ = l.file.SetReadDeadline(t) // fails only after Close
	}
}

// next returns nil, nil once there is nothing to do but wait.
func (l *Listener) next() (*conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.closed.Load() {
		n, err := unix.EpollWait(l.epoll, l.events[:], 0)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return nil, os.NewSyscallError("epoll_wait", err)
		}
		if n == 0 && len(l.pending) == 0 {
			return nil, nil
		}
		if n == 0 && time.Now().Before(l.pending[0].expires) {
			l.setDeadline(l.pending[0].expires)
			return nil, nil
		}
		if c, err := l.step(l.events[:n]); c != nil || err != nil && !l.shed() {
			return c, err
		}
	}
	return nil, net.ErrClosed
}

// step deals with one client. Those that connected first come first.
func (l *Listener) step(events []unix.EpollEvent) (*conn, error) {
	ready := func(fd int) bool {
		return slices.ContainsFunc(events, func(e unix.EpollEvent) bool { return int(e.Fd) == fd })
	}
	for i, p := range l.pending {
		if ready(p.fd) || i == 0 && (len(l.pending) > maxPending || !time.Now().Before(p.expires)) {
			h, mem, err := l.handshake(p.fd)
			if exhausted(err) {
				return nil, err
			}
			l.forget(i)
			return conclude(p.fd, h, mem)
		}
	}
	for range l.doors {
		l.turn = (l.turn + 1) % len(l.doors)
		if fd := l.doors[l.turn].fd; ready(fd) {
			return l.admit(fd)
		}
	}
	return nil, nil
}

func (l *Listener) forget(i int) {
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, l.pending[i].fd, nil)
	l.pending = slices.Delete(l.pending, i, i+1)
}

// shed frees the descriptor of a client that has sent nothing, if there is one.
func (l *Listener) shed() bool {
	for i, p := range l.pending {
		if unread, err := unix.IoctlGetInt(p.fd, unix.SIOCINQ); err == nil && unread == 0 {
			l.forget(i)
			closeSocket(p.fd)
			return true
		}
	}
	return false
}

// admit takes a client from a door's backlog.
func (l *Listener) admit(door int) (*conn, error) {
	fd, _, err := unix.Accept4(door, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
		return nil, nil
	} else if err != nil {
		return nil, os.NewSyscallError("accept4", err)
	}
	h, mem, err := l.handshake(fd)
	if !errors.Is(err, errNoHelloYet) && !exhausted(err) {
		return conclude(fd, h, mem)
	}
	if err := l.watch(fd); err != nil {
		closeSocket(fd)
		return nil, err
	}
	l.pending = append(l.pending, client{fd, time.Now().Add(l.timeout)})
	return nil, nil
}

// conclude makes a connection, or drops a client whose handshake gave no memory.
func conclude(fd int, h hello, mem memory) (*conn, error) {
	if mem == nil {
		closeSocket(fd)
		return nil, nil
	}
	return newConn(fd, mem, acceptor, withZone(fd, h.dst, h.zone), withZone(fd, h.src, h.zone))
}

// Close frees the names and resets the connections that were not accepted.
func (l *Listener) Close() error {
	if l.closed.Swap(true) {
		return net.ErrClosed
	}
	err := l.file.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, sign := range l.signs {
		closeSocket(sign)
	}
	for _, d := range l.doors {
		// A child between fork and exec shares the socket. It must take no clients.
		_ = unix.Shutdown(d.fd, unix.SHUT_RDWR)
		_ = unix.Close(d.fd)
	}
	for _, p := range l.pending {
		closeSocket(p.fd)
	}
	l.pending = nil
	return err
}

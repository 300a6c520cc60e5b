package shm

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A listener accepts shared-memory connections. It has no goroutine: until Accept takes them,
// connections wait in the kernel's backlog.
type listener struct {
	// There is a listening socket for each version and address family. A dual-stack
	// listener takes the names of both families, so that a dialler need only try its own.
	sockets []namedSocket
	adverts []namedSocket

	epoll int             // has the listening sockets and those of the pending clients
	file  *os.File        // owns epoll, so that Accept can wait for it in Go's poller
	raw   syscall.RawConn // of file

	timeout     time.Duration // for a client's hello
	hasFallback bool          // the clients that we turn away can use TCP instead
	limit       *transport.ConnLimit
	pairs       openPairs
	closed      atomic.Bool

	mu             sync.Mutex
	pending        []client      // oldest first
	deadline       time.Time     // file's read deadline
	withdrawnUntil time.Time     // zero unless the adverts are withdrawn
	withheldPause  time.Duration // forever, until some memfd has reached us; then withheldRetry
	lastFailure    error         // of a handshake, for the self-test to report
	turn           int           // the index of the listening socket that was served last
	events         [64]unix.EpollEvent
}

// A namedSocket is a Unix socket that is bound to an abstract name.
type namedSocket struct {
	fd   int
	name []byte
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

func newListener(addr netip.AddrPort, v6only bool, backlog int) (*listener, error) {
	if backlog <= 0 || backlog > math.MaxInt32 {
		backlog = math.MaxInt32 // the kernel lowers it to somaxconn
	}
	// The handshake checks a client's addresses in the routing table. If we may not read and
	// watch that, it is better to fail now than to reset clients that could have used TCP.
	if !addr.Addr().IsLoopback() {
		fd, err := netlinkSocket(unix.NETLINK_ROUTE, monitorGroups)
		if err != nil {
			return nil, fmt.Errorf("shared memory can't check its clients' addresses: %w", err)
		}
		closeSocket(fd)
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(epoll, true) // If this fails, so does register.
	l := &listener{epoll: epoll, timeout: helloTimeout, withheldPause: forever}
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

// open takes the names of one address family. Version 1's comes first, because that is
// the one for which listeners of every release compete.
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

// openListenSocket listens on addr's name for version v, and returns that name.
func (l *listener) openListenSocket(v version, addr netip.AddrPort, backlog int) (name []byte, err error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	zone, err := zoneIndex(fd, addr.Addr())
	s := namedSocket{fd, v.appendListenName(nil, netip.AddrPortFrom(bare(addr.Addr()), addr.Port()), zone)}
	l.sockets = append(l.sockets, s) // From here on, Close closes it.
	if err != nil {
		return nil, err
	}
	if err := s.bind(); err != nil {
		return nil, err
	}
	if err := unix.Listen(fd, backlog); err != nil {
		return nil, os.NewSyscallError("listen", err)
	}
	return s.name, l.addToEpoll(fd)
}

func (s namedSocket) bind() error {
	if errno := bind(s.fd, s.name); errno != 0 {
		return fmt.Errorf("taking the shared-memory name @%s: %w", s.name[1:], os.NewSyscallError("bind", errno))
	}
	return nil
}

func (l *listener) addToEpoll(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event))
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
	for _, s := range l.sockets {
		closeListenSocket(s.fd)
	}
	l.pending = nil
	return err
}

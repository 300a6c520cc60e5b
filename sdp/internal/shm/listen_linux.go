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

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// maxBacklog asks for as much as the kernel allows, which is somaxconn.
const maxBacklog = math.MaxInt32

// A listener accepts shared-memory connections. Only its prover has goroutines: until Accept
// takes them, connections wait in the kernel's backlog, or as pending clients if each needs a proof.
type listener struct {
	// There is a listening socket for each version and address family. A dual-stack
	// listener takes the names of both families, so that a dialler need only try its own.
	// One more has the name of the listener's instance.
	sockets []namedSocket
	adverts []namedSocket
	prover  *prover // nil if the listener can't do the proof

	epoll int             // has the listening sockets and those of the pending clients
	file  *os.File        // owns epoll, so that Accept can wait for it in Go's poller
	raw   syscall.RawConn // of file

	timeout     time.Duration // for a client's hello
	hasFallback bool          // the clients that we turn away can use TCP instead
	limit       *transport.ConnLimit
	changed     func() // see transport.ListenConfig
	pairs       openPairs
	kept        memoryCache
	closed      atomic.Bool

	mu             sync.Mutex
	pending        []client // oldest first
	draining       bool
	deadline       time.Time     // file's read deadline
	withdrawnUntil time.Time     // zero unless the adverts are withdrawn
	withdrawnFor   error         // why they are
	withheldPause  time.Duration // forever, until some memfd has reached us; then withheldRetry
	lastFailure    error         // of a handshake, for the self-test to report
	turn           int           // the index of the listening socket that was served last
	events         [64]unix.EpollEvent
}

// A namedSocket is a Unix socket that is bound to an abstract name.
type namedSocket struct {
	fd   int // noSocket once Drain has closed it
	name []byte
}

const noSocket = -1

// Listen implements transport.Driver.
func (Driver) Listen(config transport.ListenConfig) (transport.Listener, error) {
	addr := config.Addr
	if !addr.IsValid() || addr.Port() == 0 {
		return nil, fmt.Errorf("shared memory needs a bound address, not %v: %w", addr, unix.EINVAL)
	}
	if config.Verify == settings.VerifyRequire && config.Prove == nil {
		return nil, fmt.Errorf("shared memory can't require a proof that it can't do: %w", unix.EINVAL)
	}
	if err := checkKernel(); err != nil && mayPass(err) {
		return nil, err
	} else if err != nil {
		return nil, &transport.Error{Reason: transport.NotApplicable, Err: err}
	}
	l, err := newListener(config)
	if err != nil {
		return nil, err
	}
	if l.limit = config.Limit; config.CanFallBack() {
		l.allowFallback()
	}
	if l.prover != nil {
		l.prover.start()
	}
	return l, nil
}

func newListener(config transport.ListenConfig) (*listener, error) {
	addr, backlog := config.Addr, config.Backlog
	if backlog <= 0 || backlog > maxBacklog {
		backlog = maxBacklog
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
	l := &listener{epoll: epoll, timeout: helloTimeout, withheldPause: forever, changed: config.Changed}
	l.kept.expire = l.expireKept
	if l.file, l.raw, err = register(epoll); err != nil {
		return nil, err
	}
	if config.Prove != nil {
		l.prover = newProver(l, config, backlog)
	}
	if err := l.openAll(addr, config.V6Only, backlog); err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}

func (l *listener) openAll(addr netip.AddrPort, v6only bool, backlog int) error {
	if err := l.open(addr, backlog); err != nil {
		return err
	}
	if addr.Addr().WithZone("") == netip.IPv6Unspecified() && !v6only {
		if err := l.open(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), backlog); err != nil {
			return err
		}
	}
	if l.prover == nil || l.prover.required() {
		return nil
	}
	fd, err := newSocket()
	if err != nil {
		return err
	}
	return l.addSocket(namedSocket{fd, l.prover.greeting.instance.listenName()}, backlog)
}

// open takes the names of one address family. Version 1's comes first, because that is
// the one for which listeners of every release compete.
func (l *listener) open(addr netip.AddrPort, backlog int) error {
	name1, err := l.openListenSocket(version1, addr, backlog)
	if err != nil {
		return err
	}
	name2, err := l.openListenSocket(version2, addr, backlog)
	if err == nil && l.prover != nil {
		err = l.prover.open(name2)
	}
	if err != nil {
		return err
	}
	return l.openAdvert(name1)
}

// openListenSocket listens on addr's name for version v, and returns that name.
func (l *listener) openListenSocket(v version, addr netip.AddrPort, backlog int) (name []byte, err error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	zone, err := zoneIndex(fd, addr.Addr())
	if err != nil {
		closeSocket(fd)
		return nil, err
	}
	name = v.appendListenName(nil, netip.AddrPortFrom(bare(addr.Addr()), addr.Port()), zone)
	return name, l.addSocket(namedSocket{fd, name}, backlog)
}

// addSocket takes over a new socket, even if it fails, and listens on its name. A listener that
// requires the proof only holds the name, so the kernel refuses the diallers that bring none.
func (l *listener) addSocket(s namedSocket, backlog int) error {
	l.sockets = append(l.sockets, s) // From here on, Close closes it.
	if err := s.bind(); err != nil || l.prover.required() {
		return err
	}
	if err := s.listen(backlog); err != nil {
		return err
	}
	return l.addToEpoll(s.fd)
}

func (s namedSocket) listen(backlog int) error {
	return os.NewSyscallError("listen", unix.Listen(s.fd, backlog))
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
	// The proofs end first, since they may add clients to the epoll descriptor.
	l.prover.stop()
	err := l.file.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closeAdverts()
	l.kept.close()
	for _, p := range l.pending {
		closeSafely(p.fd, nil)
	}
	for _, s := range l.sockets {
		if s.fd != noSocket {
			closeListenSocket(s.fd)
		}
	}
	l.prover.close() // This comes last, or a dialler could take us for a listener of the first release.
	l.pending = nil
	return err
}

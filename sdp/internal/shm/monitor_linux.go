package shm

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Nothing tells a connection that its address has left the host. So while there are connections
// on other addresses than loopback, a monitor listens to the kernel's netlink notifications.
// It does not parse them. After any of them it asks the routing table about each address in use,
// which makes a lost notification harmless and gives the same answers as a dial gets.

const (
	// monitorLinger is how long a monitor outlives its last connection. It spans the dials of a
	// burst, and is short enough for a program's leak check to outwait.
	monitorLinger = 20 * time.Millisecond
	// recheckDelay is the wait for one more check after the last notification or a failed query.
	recheckDelay = 50 * time.Millisecond
	// With more than manyRoutes, the monitor rests after each change for many times as long as its
	// queries took. That bounds the cost of a routing table that keeps changing.
	manyRoutes   = 100
	restPerRoute = 50 * time.Microsecond

	// monitorGroups are the notifications of all that can make an address local or not.
	monitorGroups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_RULE |
		unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE | 1<<(unix.RTNLGRP_IPV6_RULE-1)
)

// monitors has one monitor for each network namespace in use. Its lock guards them and their
// routes, and is taken before a connection's locks.
var monitors struct {
	mu          sync.Mutex
	byNamespace map[uint64]*monitor
}

// A monitor keeps track of whether the addresses of one namespace's connections are local.
// It holds its sockets from the start, since its goroutine may run in another namespace.
type monitor struct {
	namespace uint64
	queries   int      // a netlink socket
	events    int      // another, for the notifications
	file      *os.File // owns events
	raw       syscall.RawConn
	checking  atomic.Bool // notifications have been read, but not yet acted on

	routes  map[routeKey]*route
	tidying bool // a timer will call tidy
}

// namespaceOf identifies the network namespace of a socket that the calling thread has made.
func namespaceOf(fd int) uint64 {
	if cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE); err == nil {
		return cookie
	}
	var st unix.Stat_t // The option came with Linux 5.14.
	_ = unix.Stat("/proc/thread-self/ns/net", &st)
	return st.Ino
}

// monitorFor returns the monitor for a connection's socket, and starts it if need be. One that
// gets no connection stops by itself. The caller holds monitors.mu.
func monitorFor(fd int) (*monitor, error) {
	if m := monitors.byNamespace[namespaceOf(fd)]; m != nil {
		return m, nil
	}
	m, err := openMonitor()
	if err != nil {
		return nil, fmt.Errorf("watching the host's addresses: %w", err)
	}
	// Accept may run in another namespace than its listener's. It judges addresses by its own.
	if running := monitors.byNamespace[m.namespace]; running != nil {
		m.close()
		return running, nil
	}
	if monitors.byNamespace == nil {
		monitors.byNamespace = map[uint64]*monitor{}
	}
	monitors.byNamespace[m.namespace] = m
	m.tidySoon()
	go m.run()
	return m, nil
}

func openMonitor() (m *monitor, err error) {
	m = &monitor{routes: map[routeKey]*route{}}
	if m.queries, err = netlinkSocket(unix.NETLINK_ROUTE, 0); err != nil {
		return nil, err
	}
	if m.events, err = netlinkSocket(unix.NETLINK_ROUTE, monitorGroups); err == nil {
		m.namespace = namespaceOf(m.events)
		m.file, m.raw, err = register(m.events)
	}
	if err != nil {
		closeSocket(m.queries)
		return nil, err
	}
	return m, nil
}

// close does not wait for the monitor's goroutine, which the kernel may hold up in awaitChange.
func (m *monitor) close() {
	closeSocket(m.queries)
	go m.file.Close() //nolint:errcheck // nothing to flush
}

func (m *monitor) tidySoon() {
	if !m.tidying {
		m.tidying = true
		time.AfterFunc(monitorLinger, m.tidy)
	}
}

// tidy drops the routes that have no connection, and stops the monitor if none is left.
func (m *monitor) tidy() {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	m.tidying = false
	for key, r := range m.routes {
		if len(r.conns) == 0 {
			r.endAbsence()
			delete(m.routes, key)
		}
	}
	if len(m.routes) == 0 {
		delete(monitors.byNamespace, m.namespace)
		m.close()
	}
}

func (m *monitor) run() {
	for {
		err := m.raw.Read(func(uintptr) bool { return m.drain() })
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		routes, answered := m.check()
		notified := err == nil
		if notified {
			m.awaitChange()
			m.check()
		}
		var recheck time.Time
		if notified || !answered {
			recheck = time.Now().Add(recheckDelay)
		}
		_ = m.file.SetReadDeadline(recheck) // This fails only after close.
		m.checking.Store(false)
		if routes > manyRoutes {
			time.Sleep(min(time.Duration(routes)*restPerRoute, time.Second))
		}
	}
}

// drain empties the socket, and reports whether the kernel had sent any notification.
func (m *monitor) drain() (notified bool) {
	m.checking.Store(true)
	var b [1]byte
	for {
		_, from, err := unix.Recvfrom(m.events, b[:], 0)
		if err != nil && !errors.Is(err, unix.ENOBUFS) { // ENOBUFS says that some were lost.
			m.checking.Store(notified)
			return notified
		}
		// The answers to awaitChange are sent to no group.
		if sender, ok := from.(*unix.SockaddrNetlink); !ok || sender.Groups != 0 {
			notified = true
		}
	}
}

// awaitChange waits until the change that was notified is complete. The kernel announces that
// an IPv4 route is gone just before it removes it. Queries of routes don't wait for the lock
// that it holds meanwhile, but a query of a link does.
func (m *monitor) awaitChange() {
	request := netlinkRequest(unix.RTM_GETLINK, 0, make([]byte, unix.SizeofIfInfomsg))
	_, _ = m.file.Write(request) // If this fails, the check after recheckDelay sees the change.
}

// check updates every route, and reports how many there are and whether the kernel answered every query.
func (m *monitor) check() (routes int, answered bool) {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	answered = true
	for _, r := range m.routes {
		answered = r.update() == nil && answered
	}
	return len(m.routes), answered
}

// behind reports whether there may be a change that the monitor has yet to act on.
func (m *monitor) behind() bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(m.events), Events: unix.POLLIN}}, 0)
	return n != 0 || m.checking.Load()
}

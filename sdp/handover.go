package sdp

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file passes a listener from one process to another. Only the TCP socket changes hands. The
// successor takes the other transports when they come free, as any listener that lacks them does.

// drainPatience is how long Accept waits, after Close, for a handshake that was under way.
const drainPatience = 2 * time.Second

// unacceptedLimit is how long connections that can't follow the socket wait for a call of Accept. The
// program expects them to be in the socket's queue, so that call may never come.
const unacceptedLimit = 10 * time.Second

// acceptGrace is how long after SyscallConn a program has to call Accept. It is shorter than a dialler waits for the proof.
const acceptGrace = proofPatience / 2

// FileListener is [net.FileListener] on every transport. It is for a socket that has come from
// systemd or from a predecessor. For a TCP socket the listener is a [*Listener], with the
// settings of the environment. Closing either of it and f does not affect the other.
//
// Since another process may go on with the socket, Close is as after [Listener.File].
func FileListener(f *os.File) (net.Listener, error) {
	var lc ListenConfig
	return lc.fileListener(f)
}

func (lc *ListenConfig) fileListener(f *os.File) (net.Listener, error) {
	// Package net makes the socket blocking for a moment. A predecessor that called accept
	// just then could not be closed until a client came.
	if dup := copyKeepingMode(f); dup != nil {
		defer dup.Close()
		f = dup
	}
	ln, err := plainFileListener(f)
	tcp, ok := ln.(*net.TCPListener)
	if !ok {
		return ln, err
	}
	sc, err := lc.inheritedScope(tcp)
	if err != nil {
		return nil, err
	}
	return lc.inherit(sc, tcp)
}

// inheritedScope returns the settings for a TCP listener that has come from another process. If it
// fails, it closes the listener.
func (lc *ListenConfig) inheritedScope(tcp *net.TCPListener) (scope, error) {
	sc, err := lc.scope()
	if err != nil {
		_ = tcp.Close()
		return sc, &net.OpError{Op: "file", Net: "file+net", Addr: tcp.Addr(), Err: err}
	}
	sc.applyRules(settings.Listen, addrPort(tcp.Addr().(*net.TCPAddr)))
	return sc, nil
}

// inherit takes over such a listener, even if it fails.
func (lc *ListenConfig) inherit(sc scope, tcp *net.TCPListener) (net.Listener, error) {
	var l *listener
	realtime.Do(func() { l = lc.newListener(sc, "tcp") })
	l.inherited = true
	return l.start(tcp, withZone(tcp.Addr().(*net.TCPAddr).AddrPort().Addr()).String(), false)
}

// withZone gives a link-local address the zone that a Multipath TCP socket does not report, if
// only one interface has that address.
func withZone(a netip.Addr) netip.Addr {
	if a.Zone() != "" || !a.IsLinkLocalUnicast() || a.Unmap().Is4() {
		return a
	}
	interfaces, _ := net.Interfaces()
	interfaces = slices.DeleteFunc(interfaces, func(i net.Interface) bool {
		addrs, _ := i.Addrs()
		return !slices.ContainsFunc(addrs, func(own net.Addr) bool {
			link, ok := own.(*net.IPNet)
			return ok && link.IP.Equal(a.AsSlice())
		})
	})
	if len(interfaces) != 1 {
		return a
	}
	return a.WithZone(interfaces[0].Name)
}

// File returns a copy of the TCP socket, as [net.TCPListener.File] does, for [FileListener] in
// another process. That one serves TCP at once, and the other transports once this listener closes.
//
// Connections that wait here for Accept can't follow the socket. So from now on Close does not reset
// them: Accept goes on to return them, and only then [net.ErrClosed]. A second Close resets any that are
// left, and so do 10 s without a call of Accept.
//
// A listener whose Accept has never been called leaves all new clients to the socket's other holders,
// such as a worker process or an event loop, until it is called. Those that came earlier are reset after 10 s.
func (l *Listener) File() (*os.File, error) {
	if !l.ok() {
		return nil, syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	realtime.Do(l.l.handOut)
	return l.l.rawTCP.File()
}

// SyscallConn gives access to the TCP socket, as [net.TCPListener.SyscallConn] does. Programs
// pass sockets on that way too, so it has the same effects as [Listener.File]. But most only look at
// options, so a listener has half a second to call Accept before it leaves its clients to others.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	if !l.ok() {
		return nil, syscall.EINVAL
	}
	realtime.Do(func() {
		l.l.handOver()
		if over := make(chan struct{}); !isDone(l.l.asked) && l.l.CanFallBack() && l.l.grace.CompareAndSwap(nil, &over) {
			inner := l.l // The timer must not keep a dropped Listener from being collected.
			time.AfterFunc(acceptGrace, func() {
				inner.handOut()
				close(over)
			})
		}
	})
	raw, err := l.l.rawTCP.SyscallConn()
	if err != nil {
		return nil, err
	}
	return rawListener{raw, l}, nil
}

// A rawListener keeps its Listener from being collected, which would close the socket.
type rawListener struct {
	syscall.RawConn
	owner *Listener
}

func (r rawListener) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.owner)
	return r.RawConn.Control(f)
}

var errStandingBy = errors.New("the socket has been handed out, and Accept has not been called")

// handOut is called when the program has taken the socket. If it has not called Accept it may never do so, and
// clients would then wait here for good. So the other transports are freed for whoever does accept.
// It must be called outside any synctest bubble.
func (l *listener) handOut() {
	if l.handOver(); !l.handedOut.Swap(true) && l.standingBy() {
		for _, s := range l.services {
			s.drain()
		}
		l.expectAccept()
	}
}

// expectAccept starts the wait of unacceptedLimit. It must be called outside any synctest bubble.
func (l *listener) expectAccept() { l.acceptDue.set(time.Now().Add(unacceptedLimit)) }

// onAcceptDue has the connections that wait for Accept reset, so that their clients don't hang.
func (l *listener) onAcceptDue(passed bool) {
	switch {
	case !passed:
	case l.ctx.Err() != nil:
		go l.close() // which takes the deadline's lock
	case !isDone(l.asked) && !isDone(l.abandoned):
		close(l.abandoned)
		l.tcp.ResetWaiting()
	}
}

// awaitGrace holds a dialler up while it is open whether the program will call Accept.
func (l *listener) awaitGrace(ctx context.Context) error {
	over := l.grace.Load()
	if over == nil {
		return nil
	}
	select {
	case <-l.asked:
	case <-*over:
	case <-ctx.Done():
	}
	if !isDone(l.asked) {
		return errStandingBy
	}
	return nil
}

// standingBy reports whether the listener must take no client. One that may not use TCP has no
// other way to serve its port, so it keeps its transports.
func (l *listener) standingBy() bool {
	return l.handedOut.Load() && !isDone(l.asked) && l.CanFallBack()
}

// awaitAccept returns once the program has called Accept or Close.
func (l *listener) awaitAccept() {
	select {
	case <-l.asked:
	case <-l.ctx.Done():
	}
}

func (l *listener) handOver() {
	l.handedOver.Store(true)
	l.tcp.MayShare()
}

// drain frees the address on every transport, and leaves Accept the connections that have been made.
// TCP goes last, since a successor keeps it open and proofs that are under way need it.
func (l *listener) drain() {
	l.cancel()
	l.listing.remove(l.scope)
	for _, s := range l.services {
		s.drain()
	}
	l.tcp.Drain()
	l.deadline.set(time.Time{})
	l.expectAccept()
	go func() {
		l.accepting.Wait()
		l.close()
	}()
}

func (s *service) drain() {
	s.opening.Lock()
	ln, _ := s.state()
	drainer, ok := ln.(transport.Drainer)
	if ok {
		drainer.Drain()
	}
	if s.opening.Unlock(); !ok {
		s.close(net.ErrClosed)
	}
}

// nextAfterClose returns a connection that drain has left, or else net.ErrClosed.
func (l *listener) nextAfterClose() (a acceptResult) {
	a.err = net.ErrClosed
	if isDone(l.done) {
		return a
	}
	realtime.Do(func() {
		l.expectAccept()
		select {
		case a = <-l.results:
		case <-l.done:
		case <-time.After(drainPatience):
			l.close()
		}
	})
	return a
}

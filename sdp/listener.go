package sdp

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"weak"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// errorLifetime is how long an error waits for a call of Accept. The transport is then
// asked again, so that a program is not told of a shortage that has long passed.
const errorLifetime = 20 * time.Millisecond

// A Listener accepts connections on every transport at one address. Its methods
// behave as those of [net.TCPListener] do.
type Listener struct {
	l       *listener
	cleanup runtime.Cleanup
}

// A listener is the state behind a Listener. Its goroutines point only to this, so that
// a Listener which the program has dropped can be collected, and then closed.
type listener struct {
	scope
	network string
	addr    *net.TCPAddr
	options options

	rawTCP   *net.TCPListener // which tcp owns
	tcp      *companion.Listener
	started  chan struct{} // closed once those are set
	socket   socketFacts
	config   transport.ListenConfig
	services []*service // of the allowed drivers
	chosen   bool       // which drivers those are
	opened   bool       // before TCP was
	anyPort  bool       // the program asked for port 0

	limit    *transport.ConnLimit
	tcpConns tcpConns
	pairs    pairTable
	listing  listenerListing
	// Each transport offers one result at a time, so a flood on one can't starve another.
	results   chan acceptResult
	accepting sync.WaitGroup // of the goroutines that offer them

	ctx        context.Context // ends at Close
	cancel     context.CancelFunc
	closed     atomic.Bool
	handedOver atomic.Bool                   // another process may have the TCP socket: see handover.go
	handedOut  atomic.Bool                   // by File or SyscallConn
	asked      chan struct{}                 // closed by the first call of Accept
	grace      atomic.Pointer[chan struct{}] // set by SyscallConn before that, and closed after acceptGrace
	firstAsk   sync.Once
	inherited  bool          // it has come from another process, which may still have it
	done       chan struct{} // closed once no more results will be offered
	finish     sync.Once
	acceptDue  deadline      // see unacceptedLimit
	abandoned  chan struct{} // closed if that has passed before the first call of Accept

	deadline deadline
	timedOut chan struct{} // closed while the deadline has passed; guarded by the deadline's lock
}

// An acceptResult is a TCP connection, a stream or an error.
type acceptResult struct {
	tcp    *net.TCPConn
	stream transport.Stream
	err    error
}

func (a acceptResult) reset() {
	if a.tcp != nil {
		companion.Reset(a.tcp)
	} else if a.stream != nil {
		a.stream.Abort()
	}
}

func (l *Listener) ok() bool { return l != nil && l.l != nil }

// Accept implements [net.Listener]. The connection is a [*Conn], or over TCP a
// [*net.TCPConn].
func (l *Listener) Accept() (net.Conn, error) {
	if !l.ok() {
		return nil, syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	l.l.firstAsk.Do(func() { close(l.l.asked) })
	for {
		a := l.l.next()
		if a.err != nil {
			return nil, &net.OpError{Op: "accept", Net: l.l.network, Addr: l.l.addr, Err: a.err}
		}
		if a.tcp != nil {
			l.l.acceptedTCP(a.tcp)
			return a.tcp, nil
		}
		var c *Conn
		if realtime.Do(func() { c = l.l.adopt(a.stream) }); c != nil {
			return c, nil
		}
	}
}

// adopt makes a Conn of a stream that has arrived. If the client's address has
// no port left to tell it apart by, it resets the stream and returns nil.
func (l *listener) adopt(s transport.Stream) *Conn {
	addrs, ok := l.pairs.claim(addrsOf(s))
	if !ok {
		s.Abort()
		l.limit.Release()
		return nil
	}
	l.counters.accepted[s.Transport()].Add(1)
	return l.newConn(s, l.network, l.options, addrs, l)
}

func (l *listener) next() acceptResult {
	for {
		l.deadline.mu.Lock()
		timedOut := l.timedOut
		l.deadline.mu.Unlock()
		switch {
		case l.ctx.Err() != nil:
			return l.nextAfterClose()
		case isDone(timedOut):
			return acceptResult{err: os.ErrDeadlineExceeded}
		}
		select {
		case a := <-l.results:
			return a
		case <-timedOut:
		case <-l.ctx.Done():
		}
	}
}

func isDone(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (l *listener) onDeadline(passed bool) {
	switch was := isDone(l.timedOut); {
	case passed && !was:
		close(l.timedOut)
	case was && !passed:
		realtime.Do(func() { l.timedOut = make(chan struct{}) })
	}
}

// acceptLoop offers one transport's results to Accept, until that transport closes or is lost.
func (l *listener) acceptLoop(accept func() acceptResult) error {
	for {
		a := accept()
		var stale <-chan time.Time
		switch {
		case errors.Is(a.err, net.ErrClosed), errors.Is(a.err, transport.ErrLost):
			return a.err
		case spare.OutOfDescriptors(a.err):
			a.err = descriptorError("accept4", a.err)
			fallthrough
		case a.err != nil:
			stale = time.After(errorLifetime)
		}
		var abandoned <-chan struct{}
		if a.stream != nil && !isDone(l.asked) {
			abandoned = l.abandoned
		}
		select {
		case l.results <- a:
		case <-stale:
		case <-abandoned:
			a.reset()
			l.limit.Release()
		case <-l.done:
			a.reset()
			return net.ErrClosed
		}
	}
}

func (l *listener) acceptTCP() acceptResult {
	if l.CanFallBack() {
		l.awaitAccept() // Until then clients stay with the kernel, since the socket may be meant for another process.
	}
	for {
		c, err := l.tcp.Accept()
		if err != nil {
			return acceptResult{err: err}
		}
		l.noteTCPClient()
		a := acceptResult{tcp: c}
		if l.Allowed.Has(settings.TCP) && l.limit.Acquire() {
			if l.limit != nil {
				l.tcpConns.add(c)
			}
			return a
		}
		l.table.Sync() // The client may have been counted, and gets no row.
		a.reset()
	}
}

// Close implements [net.Listener]. Connections that Accept has returned stay open. Those that it
// has not are reset, unless the socket has been handed out: see [Listener.File].
func (l *Listener) Close() error {
	if !l.ok() {
		return syscall.EINVAL
	}
	defer runtime.KeepAlive(l)
	first := !l.l.closed.Swap(true)
	if first && l.l.handedOver.Load() {
		realtime.Do(l.l.drain)
		return nil
	}
	l.cleanup.Stop()
	if realtime.Do(l.l.close); !first {
		return &net.OpError{Op: "close", Net: l.l.network, Addr: l.l.addr, Err: net.ErrClosed}
	}
	return nil
}

func (l *listener) close() {
	l.finish.Do(func() {
		close(l.done)
		l.cancel()
		// Transports close in the reverse of the order in which dials try them. Otherwise a
		// dial that raced with us would end up on a slower one.
		if l.tcp != nil {
			_ = l.tcp.Close()
		}
		for _, s := range slices.Backward(l.services) {
			s.close(net.ErrClosed)
		}
		l.deadline.set(time.Time{})
		l.acceptDue.set(time.Time{})
		l.listing.remove(l.scope)
	})
}

// Addr returns a [*net.TCPAddr], which the caller must not change.
func (l *Listener) Addr() net.Addr {
	if !l.ok() {
		return nil
	}
	return l.l.addr
}

// SetDeadline sets when Accept starts to fail. The zero time means never.
func (l *Listener) SetDeadline(t time.Time) error {
	if !l.ok() {
		return syscall.EINVAL
	}
	if l.l.closed.Load() {
		return &net.OpError{Op: "set", Net: l.l.network, Addr: l.l.addr, Err: net.ErrClosed}
	}
	l.l.deadline.set(t)
	return nil
}

// TransportErr returns nil if the listener is serving transport t now, and otherwise why it is
// not. It keeps trying for those that it lacks.
func (l *Listener) TransportErr(t Transport) error {
	switch t := settings.Transport(t); {
	case !l.ok() || !l.l.transports().Has(t):
		return syscall.EINVAL
	case !l.l.Allowed.Has(t):
		return l.l.notAllowed()
	case l.l.closed.Load():
		return net.ErrClosed
	default:
		for _, s := range l.l.services {
			if s.driver.Transports().Has(t) {
				return s.transportErr(t)
			}
		}
		return nil
	}
}

// tcpConns are the TCP connections that count against MaxConns. They belong to package
// net, which does not tell us when one closes, so we check them when the limit is reached.
type tcpConns struct {
	mu   sync.Mutex
	open []weak.Pointer[net.TCPConn]
}

func (t *tcpConns) add(c *net.TCPConn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open = append(t.open, weak.Make(c))
}

func (t *tcpConns) releaseClosed(limit *transport.ConnLimit) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open = slices.DeleteFunc(t.open, func(p weak.Pointer[net.TCPConn]) bool {
		if c := p.Value(); c != nil {
			if raw, err := c.SyscallConn(); err == nil && raw.Control(func(uintptr) {}) == nil {
				return false
			}
		}
		limit.Release()
		return true
	})
}

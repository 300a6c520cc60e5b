package companion

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/spare"
)

// maxWaiting is how many ordinary connections may wait for Accept because they came ahead
// of a companion. They hold descriptors, and unlike those in the kernel's queue they can't
// pass to another process.
const maxWaiting = 64

// A Listener takes connections from a TCP listener. It gives the companions to their
// proofs, and the others to Accept in the order in which they came.
type Listener struct {
	tcp    *net.TCPListener
	accept func() (*net.TCPConn, error) // tcp's, unless a test slows it down
	config *Config
	// shared says that the kernel may give a companion to another listener, and deferred that
	// it keeps a connection back until that has bytes.
	shared, deferred bool
	mayShare         atomic.Bool

	mu       sync.Mutex
	wanted   sync.Cond // wakes run
	changed  sync.Cond // wakes Accept
	expected map[addresses]*expectation
	waiting  []*net.TCPConn
	inAccept bool
	unwanted bool  // see ResetWaiting
	err      error // for the Accept that is waiting
	failing  bool  // the kernel gave an error, and has not been asked since
	proofs   int   // under way; each may yet give Accept a connection
	asking   bool  // run is in the kernel's accept, or has yet to sort what that gave
	// sorted is set while that is being interrupted, and closed when it is over.
	sorted chan struct{}
	// After Drain or Close the socket is closed, and soon after that run has stopped.
	draining, stopped, closed bool
}

// addresses name a TCP connection. They have no zones, which not every socket reports.
type addresses struct{ local, remote netip.AddrPort }

func newAddresses(local, remote netip.AddrPort) addresses {
	bare := func(a netip.AddrPort) netip.AddrPort {
		return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
	}
	return addresses{bare(local), bare(remote)}
}

func addrsOf(tcp *net.TCPConn) (local, remote netip.AddrPort) {
	unmapped := func(a net.Addr) netip.AddrPort {
		tcp, _ := a.(*net.TCPAddr)
		return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
	}
	return unmapped(tcp.LocalAddr()), unmapped(tcp.RemoteAddr())
}

// An expectation is a companion that has been announced. Two processes may pick one port, and
// only one of them can connect from it, so their proofs share an expectation.
type expectation struct {
	addresses
	proofs  int
	arrived chan *net.TCPConn // has the latest connection, until a proof takes it
}

// giveUp offers the expectation's connection to Accept, if it has one.
func (l *Listener) giveUp(e *expectation) {
	select {
	case tcp := <-e.arrived:
		l.offer(tcp)
	default:
	}
}

// NewListener takes over tcp. It must be called outside any synctest bubble.
func NewListener(tcp *net.TCPListener, config *Config) *Listener {
	l := &Listener{tcp: tcp, accept: tcp.AcceptTCP, config: config, expected: map[addresses]*expectation{}}
	l.wanted.L, l.changed.L = &l.mu, &l.mu
	if config.NoTCP {
		acceptAtOnce(tcp) // The option would serve no client, and shut out all that bring the proof.
	}
	l.shared, l.deferred = listenerOptions(tcp)
	go l.run()
	return l
}

// MayShare says that another process may be taking connections from the same socket. From then
// on, none is taken that nobody here wants. It must be called outside any synctest bubble.
func (l *Listener) MayShare() {
	l.mayShare.Store(true)
	l.mu.Lock()
	taking := l.taking()
	l.mu.Unlock()
	if !taking {
		l.awaitSorted(context.Background())
	}
}

// interrupt ends run's wait in the kernel.
func (l *Listener) interrupt() {
	if l.asking && l.sorted == nil {
		l.sorted = make(chan struct{})
		_ = l.tcp.SetDeadline(time.Unix(1, 0))
	}
}

// run takes connections from the kernel for as long as somebody is waiting for one.
func (l *Listener) run() {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.changed.Signal()
	for !l.stopped {
		if !l.taking() && !l.draining {
			l.wanted.Wait()
			continue
		}
		l.asking = true
		l.mu.Unlock()
		var tcp *net.TCPConn
		err := spare.Retry(func() (err error) {
			tcp, err = l.accept()
			return err
		})
		l.mu.Lock()
		switch {
		case err == nil:
			l.sort(tcp)
		case errors.Is(err, net.ErrClosed):
			l.stopped = true
		case errors.Is(err, os.ErrDeadlineExceeded):
		default:
			if l.failing = true; l.inAccept {
				l.err = cmp.Or(errors.Unwrap(err), err) // The caller adds an OpError of its own.
				l.changed.Signal()
			}
		}
		if l.asking = false; l.sorted != nil {
			_ = l.tcp.SetDeadline(time.Time{})
			close(l.sorted)
			l.sorted = nil
		}
	}
}

// awaitSorted waits until every connection that has left the kernel's queue has been sorted. On a
// busy host, run can be held up between the two for longer than a proof looks for its companion.
func (l *Listener) awaitSorted(ctx context.Context) {
	l.mu.Lock()
	l.interrupt()
	sorted := l.sorted
	l.mu.Unlock()
	if sorted == nil {
		return
	}
	select {
	case <-sorted:
	case <-ctx.Done():
	case <-time.After(MaxPatience): // No deadline interrupts a socket that os.File.Fd has made blocking.
	}
}

func (l *Listener) taking() bool {
	return !l.failing && (l.inAccept && len(l.waiting) == 0 || len(l.expected) > 0 && len(l.waiting) < maxWaiting)
}

func (l *Listener) sort(tcp *net.TCPConn) {
	if len(l.expected) > 0 {
		if e := l.expected[newAddresses(addrsOf(tcp))]; e != nil {
			l.giveUp(e) // An earlier connection with the same addresses has ended.
			e.arrived <- tcp
			return
		}
	}
	l.offer(tcp)
}

func (l *Listener) offer(tcp *net.TCPConn) {
	if l.closed || l.unwanted {
		Reset(tcp)
		return
	}
	l.waiting = append(l.waiting, tcp)
	l.changed.Signal()
}

// Accept waits for a connection that is no companion, for one caller at a time.
func (l *Listener) Accept() (*net.TCPConn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inAccept, l.unwanted, l.failing, l.err = true, false, false, nil
	defer func() { l.inAccept = false }()
	for l.wanted.Signal(); !l.ended() && len(l.waiting) == 0 && l.err == nil; {
		l.changed.Wait()
	}
	switch {
	case l.ended():
		return nil, net.ErrClosed
	case len(l.waiting) == 0:
		return nil, l.err
	}
	tcp := l.waiting[0]
	l.waiting[0], l.waiting = nil, l.waiting[1:]
	return tcp, nil
}

func (l *Listener) ended() bool { return l.closed || l.stopped && l.proofs == 0 && len(l.waiting) == 0 }

// Drain closes the TCP listener. Accept goes on to return the connections that have been taken from it.
func (l *Listener) Drain() {
	_ = l.tcp.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.draining = true
	l.wanted.Signal()
}

// countProof adds n to the proofs that are under way.
func (l *Listener) countProof(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.proofs += n; l.stopped {
		l.changed.Signal()
	}
}

// Close closes the TCP listener, and resets the connections that Accept has not returned.
func (l *Listener) Close() error {
	err := l.tcp.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.resetWaiting()
	l.stopped, l.closed = true, true
	l.wanted.Signal()
	l.changed.Signal()
	return err
}

// ResetWaiting resets the connections that have been taken from the kernel, and that Accept has not returned.
// Until the next Accept it also resets any that are taken later, as by an accept that can't be interrupted.
func (l *Listener) ResetWaiting() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unwanted = !l.inAccept; l.unwanted {
		l.resetWaiting()
	}
}

func (l *Listener) resetWaiting() {
	for _, tcp := range l.waiting {
		Reset(tcp)
	}
	l.waiting = nil
}

// expect has the connection with these addresses held when it comes. It returns nil if
// that can't be done.
func (l *Listener) expect(a addresses) *expectation {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped || l.draining || l.deferred || len(l.waiting) >= maxWaiting {
		return nil
	}
	e := l.expected[a]
	if e == nil {
		e = &expectation{addresses: a, arrived: make(chan *net.TCPConn, 1)}
		l.expected[a] = e
	}
	e.proofs++
	l.failing = false
	l.wanted.Signal()
	return e
}

// forget ends one proof's share of an expectation, which may be nil.
func (l *Listener) forget(e *expectation) {
	if e == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if e.proofs--; e.proofs == 0 {
		delete(l.expected, e.addresses)
		l.giveUp(e)
	}
	if l.mayShare.Load() && !l.taking() {
		l.interrupt()
	}
}

// release gives Accept a connection that a proof has taken.
func (l *Listener) release(tcp *net.TCPConn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.offer(tcp)
}

// backlog reports whether the kernel has connections for us, and if so whether they are being taken.
func (l *Listener) backlog() (queued, taking bool) {
	l.mu.Lock()
	taking = l.taking()
	l.mu.Unlock()
	return readable(l.tcp), taking
}

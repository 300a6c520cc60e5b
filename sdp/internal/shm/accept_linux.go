package shm

import (
	"errors"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A dialler sends its hello microseconds after it connects, so these limits matter only
// for clients that stall. A real dialler that is dropped finds out, and falls back.
const (
	// helloTimeout leaves time for a dialler that is throttled or swapped out.
	helloTimeout = 5 * time.Second
	// maxPending bounds the descriptors that stalled clients can hold, and the list
	// that serveOne searches.
	maxPending = 1024
)

// A client has connected, but its handshake is not done.
type client struct {
	fd      int
	expires time.Time
	proved  *hello // the request for its proof, if the listener requires one
	spoke   bool   // admit has found that it sent something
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
		case errors.Is(err, net.ErrClosed):
			l.prover.wait() // Close would cut short the proofs that Drain has left.
			return nil, err
		case err != nil:
			return nil, err
		case !errors.Is(pollErr, os.ErrDeadlineExceeded):
			return nil, pollErr
		}
		l.mu.Lock()
		l.setDeadline(time.Time{}) // tryAccept handles whatever has come due.
		l.mu.Unlock()
	}
}

func (l *listener) setDeadline(t time.Time) {
	if !t.Equal(l.deadline) {
		l.deadline = t
		_ = l.file.SetReadDeadline(t) // fails only after Close
	}
}

// tryAccept serves clients until it has a connection, and never blocks. It returns nil, nil
// once there is nothing to do but wait for the epoll descriptor or the deadline.
func (l *listener) tryAccept() (*conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.closed.Load() && !l.drained() {
		l.withdrawIfShort()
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
			// No event announces the end of a shortage of memory, so try again later.
			l.lastFailure = err
			l.withdrawAdverts(shortageRetry, err)
			l.setDeadline(time.Now().Add(shortageRetry))
			return nil, nil
		case !l.dropOneSilent():
			return nil, err
		}
	}
	return nil, net.ErrClosed
}

// prepareToWait sets the deadline to when the adverts are due back or the oldest pending
// client expires, whichever is first.
func (l *listener) prepareToWait() {
	l.restoreAdvertsIfDue()
	wake := l.withdrawnUntil
	if len(l.pending) > 0 && (wake.IsZero() || l.pending[0].expires.Before(wake)) {
		wake = l.pending[0].expires
	}
	l.setDeadline(wake)
}

// serveOne advances at most one client. Pending clients connected earlier than those in a
// backlog, so they come first. The listening sockets take turns.
func (l *listener) serveOne(events []unix.EpollEvent) (*conn, error) {
	ready := func(fd int) bool {
		return slices.ContainsFunc(events, func(e unix.EpollEvent) bool { return int(e.Fd) == fd })
	}
	for i, p := range l.pending {
		overdue := i == 0 && (len(l.pending) > maxPending || !time.Now().Before(p.expires))
		if overdue && l.dropIfSilent(i) {
			return nil, nil
		}
		// Drain may leave far more clients ready than there are events, and they keep their order.
		if overdue || ready(p.fd) || l.draining && !nothingUnread(p.fd) {
			h, mem, err := l.handshake(p)
			if isShortage(err) {
				return nil, err
			}
			l.removePending(i)
			return l.finishHandshake(p.fd, h, mem, err)
		}
	}
	for range l.sockets {
		l.turn = (l.turn + 1) % len(l.sockets)
		if s := &l.sockets[l.turn]; ready(s.fd) {
			return l.acceptFrom(s)
		}
	}
	return nil, nil
}

func (l *listener) removePending(i int) {
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, l.pending[i].fd, nil)
	l.pending = slices.Delete(l.pending, i, i+1)
}

// dropIfSilent drops pending client i unless it has sent something, and reports whether it
// did.
//
// A dialler waits for no answer, so it must not be dropped unawares just as its hello arrives.
// We send a byte as a warning and then look again, and a dialler looks for that byte after it
// sends its hello, so at least one sees the other. Shutting the socket down before the last
// look would instead break a connection whose hello had got in.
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

// dropOneSilent frees the descriptor of a client that has sent nothing, and reports whether
// there was one.
func (l *listener) dropOneSilent() bool {
	for i := range l.pending {
		if l.dropIfSilent(i) {
			return true
		}
	}
	return false
}

// acceptFrom takes a client from a listening socket's backlog. The client becomes pending if
// its handshake can't be finished yet.
func (l *listener) acceptFrom(s *namedSocket) (*conn, error) {
	fd, _, err := unix.Accept4(s.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if l.draining && backlogEmpty(err) {
		l.closeEmptied(s)
		return nil, nil
	}
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
		return nil, nil
	} else if err != nil {
		return nil, os.NewSyscallError("accept4", err)
	}
	h, mem, err := l.handshake(client{fd: fd})
	if !errors.Is(err, errNoHelloYet) && !isShortage(err) {
		return l.finishHandshake(fd, h, mem, err)
	}
	return nil, l.addPending(fd)
}

func (l *listener) addPending(fd int) error {
	if err := l.addToEpoll(fd); err != nil {
		// Epoll won't report this client. With no expiry time it is overdue, so serveOne tries
		// it anyway.
		l.pending = slices.Insert(l.pending, 0, client{fd: fd})
		return err
	}
	l.pending = append(l.pending, client{fd: fd, expires: time.Now().Add(l.timeout)})
	return nil
}

// finishHandshake takes the results of handshake. It makes a connection, or drops the client
// if the handshake failed.
func (l *listener) finishHandshake(fd int, h hello, mem memory, failure error) (*conn, error) {
	if errors.Is(failure, errWithheld) {
		l.withdrawAdverts(l.withheldPause, failure)
	}
	if failure != nil {
		l.lastFailure = failure
		closeSafely(fd, nil)
		return nil, nil
	}
	c, err := newConn(fd, mem, acceptor, h)
	if err != nil {
		return nil, err
	}
	if h.version == version2 && h.features&featureReuse != 0 {
		c.cache = &l.kept
	}
	l.pairs.add(c, h)
	return c, nil
}

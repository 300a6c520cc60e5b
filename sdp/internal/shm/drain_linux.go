package shm

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// drainTimeout is how long a listener that drains waits for a hello or a proof, since its program
// is waiting to exit. A dialler that misses it finds out, and falls back.
const drainTimeout = 250 * time.Millisecond

// Drain implements transport.Drainer. A name comes free only when its socket closes, so the
// clients in the kernel's backlog become pending. If descriptors run out, a socket
// refuses new clients but keeps its name until Accept has emptied it.
func (l *listener) Drain() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed.Load() || l.draining {
		return
	}
	l.draining = true
	for _, s := range l.sockets {
		shutdown(s.fd)
	}
	l.prover.drain() // This comes second, or a dialler could take us for a listener of the first release.
	emptied := make([]bool, len(l.sockets))
	for i, s := range l.sockets {
		emptied[i] = l.takeBacklog(s.fd)
	}
	latest := time.Now().Add(drainTimeout)
	for i, p := range l.pending {
		if p.expires.After(latest) {
			l.pending[i].expires = latest
		}
	}
	// Closing these only now leaves Accept some descriptors for the handshakes. The name that a
	// successor takes first goes last, so that it finds all the others free.
	l.closeAdverts()
	l.prover.close()
	for i := range slices.Backward(l.sockets) {
		if emptied[i] {
			l.closeEmptied(&l.sockets[i])
		}
	}
	l.setDeadline(time.Unix(1, 0)) // This wakes Accept.
}

// takeBacklog makes the clients of a socket that has been shut down pending, and reports
// whether it got them all.
func (l *listener) takeBacklog(listening int) bool {
	for {
		fd, _, err := unix.Accept4(listening, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		switch {
		case err == nil:
			_ = l.addPending(fd) // Even after an error the client is pending.
		case !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ECONNABORTED):
			return backlogEmpty(err)
		}
	}
}

// backlogEmpty reports whether accept's error says so. A socket that has been shut down, or
// has never listened, may give EINVAL.
func backlogEmpty(err error) bool { return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINVAL) }

// closeEmptied frees a socket's name, but remembers it, since hellos are checked against it.
func (l *listener) closeEmptied(s *namedSocket) {
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, s.fd, nil) // A child may share the socket until its exec.
	closeSocket(s.fd)
	s.fd = noSocket
}

// drained reports whether Drain has been called, and no client is left.
func (l *listener) drained() bool {
	return l.draining && len(l.pending) == 0 && !slices.ContainsFunc(l.sockets, func(s namedSocket) bool { return s.fd != noSocket })
}

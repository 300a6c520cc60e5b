package shm

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A peer can send us a descriptor whose last close blocks for as long as the peer likes, such
// as a TCP socket with SO_LINGER. If we read or close the Unix socket that carries it, that
// last close happens on our thread. So a socket that may carry a descriptor is closed by a
// background goroutine.

// closeSafely shuts down and closes a socket that a peer could write to, and never blocks.
// file is the socket's owner, or nil if it has none.
func closeSafely(fd int, file *os.File) {
	shutdown(fd) // Now nothing can arrive after safeToClose has looked.
	switch safe := safeToClose(fd); {
	case safe && file == nil:
		closeSocket(fd)
	case safe:
		_ = file.Close()
	case file == nil:
		closeInBackground(fd)
	default:
		closer.add(file.Close)
	}
}

// safeToClose reports whether a socket that has been shut down carries no descriptor. An
// honest peer leaves at most a hello and a few batches of doorbells unread, so a socket with
// more than fits the buffer is taken to be unsafe.
func safeToClose(fd int) bool {
	var b [4 * helloSize]byte
	n, plain := peekData(fd, b[:])
	return plain && n < len(b)
}

// closeListenSocket resets the clients in a listening socket's backlog, and closes it.
func closeListenSocket(listening int) {
	if resetBacklog(listening) {
		closeSocket(listening)
	} else {
		closeInBackground(listening)
	}
}

// resetBacklog stops a listening socket, and reports whether it could reset all the clients in
// its backlog. If not, closing the socket may block.
func resetBacklog(listening int) bool {
	shutdown(listening) // This stops new clients, even if a child between fork and exec shares the socket.
	for {
		switch fd, _, err := unix.Accept4(listening, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC); err {
		case nil:
			closeSafely(fd, nil)
		case unix.EINTR, unix.ECONNABORTED:
		case unix.EAGAIN, unix.EINVAL: // The backlog is empty, or the socket never listened.
			return true
		default:
			return false
		}
	}
}

// closeInBackground closes a descriptor whose close may block.
func closeInBackground(fd int) { closer.add(func() error { return unix.Close(fd) }) }

// closer runs the closes that may block. There is only one, so that peers can hold up at most
// one thread.
var closer closeQueue

// A closeQueue runs its jobs in order, on a goroutine that exists only while there are any.
type closeQueue struct {
	mu   sync.Mutex
	jobs []func() error // the first is running
}

func (q *closeQueue) add(job func() error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.jobs = append(q.jobs, job); len(q.jobs) == 1 {
		realtime.Go(q.run)
	}
}

func (q *closeQueue) run() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; len(q.jobs) > 0; q.jobs = q.jobs[1:] {
		job := q.jobs[0]
		q.mu.Unlock()
		_ = job()
		q.mu.Lock()
	}
	q.jobs = nil
}

package shm

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A peer can send us a descriptor whose last close blocks for as long as it
// likes, such as a lingering TCP socket. Reading or closing the socket that
// carries it is that last close, so whatever may carry one goes to the closer.

// closeSafely ends and closes a socket that a peer could write to. file is the
// socket's owner, if it has one.
func closeSafely(fd int, file *os.File) {
	shutdown(fd) // nothing arrives after the look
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

// safeToClose reports whether a socket that has ended carries no descriptor.
func safeToClose(fd int) bool {
	var b [4 * helloSize]byte
	n, plain := peekData(fd, b[:])
	return plain && n < len(b)
}

// closeListenSocket resets the clients in a listening socket's backlog, and closes it.
func closeListenSocket(listening int) {
	shutdown(listening) // no more come, even if a child between fork and exec shares it
	for {
		switch fd, _, err := unix.Accept4(listening, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC); err {
		case nil:
			closeSafely(fd, nil)
		case unix.EINTR, unix.ECONNABORTED:
		case unix.EAGAIN, unix.EINVAL: // empty, or it never listened
			closeSocket(listening)
			return
		default:
			closeInBackground(listening)
			return
		}
	}
}

// closeInBackground closes a descriptor whose close may block.
func closeInBackground(fd int) { closer.add(func() error { return unix.Close(fd) }) }

// There is one closer, so that peers can hold at most one thread.
var closer closeQueue

// A closeQueue has a goroutine while it is not empty.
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

package shm

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// seekerLife is how long the socket that looks for signs is kept for the next
// dial. Making and closing it is most of what a plain TCP dial pays for us. A
// thread that enters another network namespace meanwhile may fall back to TCP.
const seekerLife = 20 * time.Millisecond

var seeker struct {
	mu      sync.Mutex
	fd      int
	kept    bool
	expires bool // a timer is running
}

func newSeeker() (int, error) { return unixSocket(unix.SOCK_DGRAM) }

func takeSeeker() (int, error) {
	seeker.mu.Lock()
	fd, kept := seeker.fd, seeker.kept
	seeker.kept = false
	seeker.mu.Unlock()
	if kept {
		return fd, nil
	}
	return newSeeker()
}

func keepSeeker(fd int) {
	seeker.mu.Lock()
	defer seeker.mu.Unlock()
	if seeker.kept {
		closeSocket(fd)
		return
	}
	seeker.fd, seeker.kept = fd, true
	if !seeker.expires {
		seeker.expires = true
		time.AfterFunc(seekerLife, expireSeeker)
	}
}

func expireSeeker() {
	seeker.mu.Lock()
	seeker.expires = false
	seeker.mu.Unlock()
	DropSpare()
}

// DropSpare closes the socket that DialQuickly keeps, if there is one.
func DropSpare() {
	seeker.mu.Lock()
	defer seeker.mu.Unlock()
	if seeker.kept {
		closeSocket(seeker.fd)
	}
	seeker.kept = false
}

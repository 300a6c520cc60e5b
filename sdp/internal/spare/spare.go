// Package spare keeps one socket from one dial to the next, and gives it up when the
// process runs out of descriptors.
//
// Every dial first looks for a shared-memory listener. Making and closing the socket
// for that would be most of what a dial to a plain TCP server pays for this library.
// But the spare must never be why a call fails where package net's would succeed, so
// whatever opens a descriptor for a connection goes through [Retry].
package spare

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// lifetime is long enough to span the dials of a burst, and short enough for a
// program's descriptor leak check to outwait. A thread that enters another network
// namespace within this time may fall back to TCP.
const lifetime = 20 * time.Millisecond

var spare struct {
	mu       sync.Mutex
	fd       int
	close    func(fd int) // nil while no socket is kept
	expiring bool         // a timer is running
	retries  atomic.Int32 // calls that are being retried; nothing is kept meanwhile
}

// Take returns the spare socket, if there is one. It is then the caller's.
func Take() (fd int, ok bool) {
	spare.mu.Lock()
	defer spare.mu.Unlock()
	ok, spare.close = spare.close != nil, nil
	return spare.fd, ok
}

// Keep makes fd the spare socket, or closes it if none is wanted. It must be called
// outside any synctest bubble.
func Keep(fd int, closeSocket func(fd int)) {
	spare.mu.Lock()
	defer spare.mu.Unlock()
	if spare.close != nil || spare.retries.Load() > 0 {
		closeSocket(fd)
		return
	}
	spare.fd, spare.close = fd, closeSocket
	if !spare.expiring {
		spare.expiring = true
		time.AfterFunc(lifetime, expire)
	}
}

func expire() {
	spare.mu.Lock()
	defer spare.mu.Unlock()
	spare.expiring = false
	drop()
}

// drop closes the spare socket, if there is one. The lock is held.
func drop() {
	if spare.close != nil {
		spare.close(spare.fd)
		spare.close = nil
	}
}

// Retry calls try. If that runs out of descriptors, it closes the spare socket and
// calls try once more. This is the library's only retry after EMFILE.
func Retry(try func() error) error {
	if err := try(); !OutOfDescriptors(err) {
		return err
	}
	spare.retries.Add(1)
	defer spare.retries.Add(-1)
	spare.mu.Lock()
	drop()
	spare.mu.Unlock()
	return try()
}

// OutOfDescriptors reports whether err is EMFILE or ENFILE.
func OutOfDescriptors(err error) bool {
	return err != nil && (errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE))
}

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
)

// The library's one way to take an event is a read, which has no time limit and which only an event
// ends. But a signal restarts it, and it then sees whether the descriptor still blocks.
type detached struct {
	mu          sync.Mutex // held throughout Poll, so that its read never blocks
	blocking    bool       // the descriptor's mode
	interrupted bool
	thread      atomic.Int32 // that is in Wait's read, or 0
}

var errCannotInterrupt = fmt.Errorf("%w: the program ignores SIGURG", errors.ErrUnsupported)

const readEvents = "read completion events"

// Detach is for a caller that waits for events by its own means, or with Wait.
// It takes the channel out of Go's poller, so that Next returns [os.ErrClosed]. It returns
// a descriptor that is readable while an event is pending. The channel still owns that, and
// the caller must neither read nor close it.
func (c *Channel) Detach() (fd int, err error) {
	if err := c.events.close(); err != nil {
		return -1, err
	}
	return c.fd, nil
}

// Poll takes one event without waiting, and returns its tag, or 0 if none is pending.
// Its errors are those of Next.
func (c *Channel) Poll() (tag uint64, err error) {
	if c.closed.Load() || !c.refs.ref() {
		return 0, os.ErrClosed
	}
	var tags [1]uint64
	c.detached.mu.Lock()
	if err = c.setBlocking(false); err == nil {
		_, err = sysCQEvents(c.object.handle, tags[:])
	}
	c.detached.mu.Unlock()
	if err == syscall.EAGAIN { //nolint:errorlint // never wrapped
		err = nil
	}
	return tags[0], cmp.Or(opError(readEvents, err), c.unref())
}

// Wait is Poll, but blocks its thread in the system call that takes the event, as a C program would.
// It returns 0 after Interrupt, and may do so at other times. The channel must be detached, and
// one caller at a time may wait. It gives [errors.ErrUnsupported] if the program ignores SIGURG,
// which Interrupt sends.
func (c *Channel) Wait() (tag uint64, err error) {
	if !sysCanRestartCalls() {
		return 0, errCannotInterrupt
	}
	if c.closed.Load() || !c.refs.ref() {
		return 0, os.ErrClosed
	}
	d := &c.detached
	d.mu.Lock()
	interrupted := d.interrupted
	if d.interrupted = false; !interrupted && !d.blocking {
		err = c.setBlocking(true)
	}
	d.mu.Unlock()
	if err == nil && !interrupted {
		var errno syscall.Errno
		switch tag, errno = sysAwaitCQEvent(c.object.handle, &d.thread); errno {
		case 0:
		case syscall.EAGAIN, syscall.EINTR:
			d.mu.Lock()
			d.interrupted = false
			d.mu.Unlock()
		default:
			err = errno
		}
	}
	if freeErr := c.unref(); err == nil {
		return tag, freeErr
	}
	return 0, opError(readEvents, err)
}

// Interrupt ends the current Wait, or else the next.
func (c *Channel) Interrupt() {
	if !c.refs.ref() {
		return
	}
	d := &c.detached
	d.mu.Lock()
	d.interrupted = true
	_ = c.setBlocking(false) // fails only if the descriptor is closed, and our reference keeps it open
	if thread := d.thread.Load(); thread != 0 {
		sysRestartCall(thread)
	}
	d.mu.Unlock()
	_ = c.unref()
}

// setBlocking needs the lock of c.detached.
func (c *Channel) setBlocking(on bool) (err error) {
	if d := &c.detached; d.blocking != on {
		if err = sysSetNonblock(c.fd, !on); err == nil {
			d.blocking = on
		}
	}
	return err
}

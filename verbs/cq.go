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

// A Channel reports which armed completion queues have had a completion.
type Channel struct {
	object object
	fd     int
	events *eventSource[int]
	refs   refCount
	closed atomic.Bool

	mu   sync.Mutex // held throughout Next
	tags []uint64
}

// NewChannel makes a completion channel.
func (d *Device) NewChannel() (*Channel, error) {
	c := new(Channel)
	op := "make a completion channel on " + d.Name()
	err := c.object.create(d, func() (channel handle, err error) {
		channel, c.fd, err = sysCreateChannel(d.context)
		return channel, err
	})
	if err != nil {
		return nil, opError(op, err)
	}
	c.events, err = newEventSource(c.fd, func() (int, error) { return sysCQEvents(c.object.handle, c.tags) })
	if err != nil {
		return nil, errors.Join(opError(op, err), c.unref())
	}
	return c, nil
}

// Next parks until there are events, stores the tags of as many as are pending
// and fit, and returns how many. A tag may be that of a queue that is empty, or
// was just closed. After Close it returns [os.ErrClosed]; any other error means
// that the device is gone.
func (c *Channel) Next(tags []uint64) (int, error) {
	const op = "read completion events"
	if len(tags) == 0 {
		return 0, fmt.Errorf("%s: no room for a tag: %w", op, syscall.EINVAL)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tags = tags
	return c.events.next(op)
}

// Detach is for a caller that waits for events by its own means and takes them with Poll.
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
	if _, err = sysCQEvents(c.object.handle, tags[:]); err == syscall.EAGAIN { //nolint:errorlint // never wrapped
		err = nil
	}
	return tags[0], cmp.Or(opError("read completion events", err), c.unref())
}

// Close wakes Next. The channel is freed along with its last queue.
func (c *Channel) Close() error {
	if c.closed.Swap(true) {
		return os.ErrClosed
	}
	_ = c.events.close() // fails only after Detach
	return c.unref()
}

func (c *Channel) unref() error {
	if !c.refs.unref() {
		return nil
	}
	return c.object.destroy("close completion channel", func(channel handle) error {
		err := sysDestroyChannel(channel)
		if errors.Is(err, syscall.EBUSY) {
			// The library still counts the queues that went with a removed device.
			return sysCloseFD(c.fd)
		}
		return err
	})
}

// A CQ is a completion queue. Its owner serialises the calls on it.
type CQ struct {
	object
	channel *Channel
	tag     uint64
}

// NewCQ makes a queue that Next will report by its tag, which is not 0. The size
// must be enough for every send and receive slot of every queue pair that reports to it:
// on hardware an overrun is fatal. The vector is taken modulo [Device.Vectors].
func (c *Channel) NewCQ(size, vector int, tag uint64) (*CQ, error) {
	d := c.object.device
	op := "make a completion queue on " + d.Name()
	if most := d.attr.limits.CQSize; size < 1 || size > most {
		return nil, fmt.Errorf("%s: size %d is outside 1 to %d: %w", op, size, most, syscall.EINVAL)
	}
	if vector < 0 || tag == 0 || uint64(uintptr(tag)) != tag {
		return nil, fmt.Errorf("%s: vector %d, tag %d: %w", op, vector, tag, syscall.EINVAL)
	}
	if c.closed.Load() || !c.refs.ref() {
		return nil, os.ErrClosed
	}
	if err := d.holdSpacer(); err != nil {
		return nil, errors.Join(pinError(op, err), c.unref())
	}
	cq := &CQ{channel: c, tag: tag}
	err := cq.create(d, func() (handle, error) {
		return sysCreateCQ(d.context, c.object.handle, size, vector%d.Vectors(), tag)
	})
	if err != nil {
		d.spacer.drop()
		return nil, errors.Join(pinError(op, err), c.unref())
	}
	return cq, nil
}

// Poll takes up to len(into) completions, without waiting or allocating.
func (cq *CQ) Poll(into []Completion) (int, error) {
	if cq.handle == 0 {
		return 0, os.ErrClosed
	}
	if n := sysPoll(cq.handle, into); n >= 0 {
		return n, nil
	}
	return 0, opError("poll completion queue", syscall.EIO)
}

// Arm asks for one event, on the next completion that is added. It says nothing
// of those already there, so poll until empty after it and only then wait.
func (cq *CQ) Arm() error {
	if cq.handle == 0 {
		return os.ErrClosed
	}
	return opError("arm completion queue", sysArm(cq.handle))
}

// PollOrArm is Poll, but if the queue is empty it does what Arm does and polls again, all in one
// call into C. So the caller may wait for an event if it returns 0 and no error. into must not be empty.
func (cq *CQ) PollOrArm(into []Completion) (n int, armed bool, err error) {
	if cq.handle == 0 {
		return 0, false, os.ErrClosed
	}
	if len(into) == 0 {
		return 0, false, fmt.Errorf("poll completion queue: no room for a completion: %w", syscall.EINVAL)
	}
	var state int32
	switch n = sysPollOrArm(cq.handle, into, &state); {
	case state < 0:
		return 0, false, opError("arm completion queue", syscall.Errno(-state))
	case n < 0:
		return 0, state > 0, opError("poll completion queue", syscall.EIO)
	}
	return n, state > 0, nil
}

// Close gives EBUSY, and does nothing, while a queue pair reports to the queue.
func (cq *CQ) Close() error {
	err := cq.destroy("close completion queue", sysDestroyCQ)
	if errors.Is(err, os.ErrClosed) || errors.Is(err, syscall.EBUSY) {
		return err
	}
	cq.device.spacer.drop()
	return errors.Join(err, cq.channel.unref())
}

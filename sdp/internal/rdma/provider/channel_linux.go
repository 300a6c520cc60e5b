package provider

import (
	"encoding/binary"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/spin"
	"github.com/sdpnet/sdpnet/verbs"
)

// A systemChannel is a real completion channel. Go's poller can't be told to ignore a descriptor for
// a while. So it watches an epoll instance of ours, from which Mute removes the channel.
type systemChannel struct {
	*verbs.Channel
	fd      int
	epoll   *os.File
	epollFD int
	// interrupt is an eventfd. It is a blocking one, which keeps it out of Go's poller.
	interrupt   *os.File
	interruptFD int

	// These are Next's. They are made once, so that it does not allocate.
	raw  syscall.RawConn
	try  func(uintptr) bool
	tag  uint64
	err  error
	deaf chan error // has the reason why the channel could not be put back
}

func newSystemChannel(channel *verbs.Channel) (Channel, error) {
	c := &systemChannel{Channel: channel, deaf: make(chan error, 1)}
	// The poller is edge-triggered, so Next may park only after finding no event in here.
	c.try = func(uintptr) bool {
		c.tag, c.err = c.Poll()
		return c.tag != 0 || c.err != nil
	}
	if err := c.open(); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (c *systemChannel) open() (err error) {
	if c.fd, err = c.Detach(); err != nil {
		return err
	}
	if c.interruptFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return os.NewSyscallError("eventfd", err)
	}
	c.interrupt = os.NewFile(uintptr(c.interruptFD), "rdma wake-ups")
	if c.epollFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(c.epollFD, true)
	c.epoll = os.NewFile(uintptr(c.epollFD), "rdma events")
	// Setting a deadline fails unless the poller has taken the file.
	if err = errors.Join(err, c.epoll.SetReadDeadline(time.Time{}), c.control(unix.EPOLL_CTL_ADD)); err != nil {
		return err
	}
	c.raw, err = c.epoll.SyscallConn()
	return err
}

func (c *systemChannel) control(op int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(c.epollFD, op, c.fd, &unix.EpollEvent{Events: unix.EPOLLIN}))
}

func (c *systemChannel) NewCQ(size, vector int, tag uint64) (CQ, error) {
	return orNil[CQ](c.Channel.NewCQ(size, vector, tag))
}

// Next takes one event at a time. Each costs a system call in any case, and so would finding
// that there is no other.
func (c *systemChannel) Next() (uint64, error) {
	switch err := c.raw.Read(c.try); {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return 0, <-c.deaf
	case err != nil:
		return 0, os.ErrClosed
	}
	return c.tag, c.err
}

func (c *systemChannel) Mute(muted bool) {
	op := unix.EPOLL_CTL_ADD
	if muted {
		op = unix.EPOLL_CTL_DEL
	}
	// That fails only if the kernel is out of memory. Next would then sleep for ever, so it fails too.
	if err := c.control(op); err != nil {
		select {
		case c.deaf <- err:
		default:
		}
		_ = c.epoll.SetReadDeadline(time.Unix(1, 0))
	}
}

func (c *systemChannel) Block(limit time.Duration) WakeUp {
	event, interrupted, expired := spin.BlockOn(c.fd, c.interruptFD, limit)
	if interrupted {
		var count [8]byte
		_, _ = unix.Read(c.interruptFD, count[:]) // Nobody else reads it, so this does not wait.
	}
	switch {
	case expired:
		return Expired
	case event:
		return EventPending
	}
	return Interrupted
}

func (c *systemChannel) Interrupt() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = c.interrupt.Write(one[:]) // fails only after Close
}

func (c *systemChannel) Close() error {
	_, _ = c.epoll.Close(), c.interrupt.Close() // They have nothing to flush, and may not have been made.
	return c.Channel.Close()
}

package sdp

import (
	"io"
	"net"
	"syscall"
)

// These are the calls with which copy.go borrows the stream's buffers.
// While a side has a loan its lock is free, so that Close and deadlines needn't
// wait for whoever is filling or draining the buffer.

// reserve waits for room and borrows it, until commit.
func (c *conn) reserve() ([]byte, error) {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	for {
		state, err := c.out.check()
		if err != nil {
			return nil, err
		}
		if state&shut != 0 {
			return nil, syscall.EPIPE
		}
		room, err := c.stream.Reserve()
		if len(room) > 0 {
			c.out.state.Or(lent)
			return room, nil
		}
		if err != nil {
			return nil, c.writeFailure(err)
		}
		c.out.waiter.Wait(state)
	}
}

func (c *conn) commit(n int) (err error) {
	c.loanMu.Lock()
	defer c.loanMu.Unlock()
	defer c.out.endLoan()
	switch state := c.out.state.Load(); {
	case state&closed != 0:
		n, err = 0, net.ErrClosed
	case state&shut != 0:
		n, err = 0, syscall.EPIPE
	}
	if failure := c.stream.Commit(n); err == nil && failure != nil {
		return c.writeFailure(failure)
	}
	c.out.bytes.add(n)
	return err
}

// peek waits for bytes and borrows them, until consume.
func (c *conn) peek() ([]byte, error) {
	c.in.mu.Lock()
	defer c.in.mu.Unlock()
	for {
		state, err := c.in.check()
		if err != nil {
			return nil, err
		}
		data, err := c.stream.Peek()
		switch {
		case len(data) > 0:
			c.in.state.Or(lent)
			return data, nil
		case err != nil:
			return nil, err
		case state&shut != 0:
			return nil, io.EOF
		}
		c.in.waiter.Wait(state)
	}
}

func (c *conn) consume(n int) {
	c.loanMu.Lock()
	defer c.loanMu.Unlock()
	c.stream.Consume(n)
	c.in.bytes.add(n)
	c.in.endLoan()
}

func (s *side) endLoan() {
	s.state.And(^lent)
	s.wakeLoanWaiter()
}

// A relay writes what its connection has room for at once. It leaves errors for
// the blocking Write that follows to report.
type relay struct{ c *conn }

func (r relay) Write(p []byte) (n int, _ error) {
	out := &r.c.out
	if !out.mu.TryLock() {
		return 0, nil
	}
	defer out.mu.Unlock()
	if out.state.Load() == 0 {
		n, _ = out.stream.Write(p)
		out.bytes.add(n)
	}
	return n, nil
}

package sdp

import (
	"io"
	"net"
	"syscall"
)

// These are the calls with which copy.go borrows the stream's buffers.
// While a side has a loan its lock is free, so that Close and deadlines needn't
// wait for whoever is filling or draining the buffer.

// borrow waits until lend, which is the stream's Peek or Reserve, has a buffer or an error.
func (s *side) borrow(lend func() ([]byte, error)) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		state, err := s.check()
		if err != nil {
			return nil, err
		}
		b, err := lend()
		switch {
		case len(b) > 0:
			s.state.Or(lent)
			return b, nil
		case err != nil:
			return nil, err
		case state&shut != 0:
			return nil, io.EOF // by CloseRead, since check fails after CloseWrite
		}
		s.waiter.Wait(state)
	}
}

// reserve waits for room and borrows it, until commit.
func (c *conn) reserve() ([]byte, error) {
	return c.out.borrow(func() ([]byte, error) {
		room, err := c.stream.Reserve()
		if len(room) == 0 && err != nil {
			err = c.writeFailure(err)
		}
		return room, err
	})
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
	return c.in.borrow(func() ([]byte, error) {
		if len(c.in.ahead) > 0 {
			return c.in.ahead, nil
		}
		return c.stream.Peek()
	})
}

func (c *conn) consume(n int) {
	c.loanMu.Lock()
	defer c.loanMu.Unlock()
	if len(c.in.ahead) > 0 {
		c.in.takeAhead(n)
	} else {
		c.stream.Consume(n)
		c.in.bytes.add(n)
	}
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

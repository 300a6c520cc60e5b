package fake

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// A guard catches the misuse of a QP or CQ, whose owner must serialise calls.
type guard struct {
	host         *Host
	checked      bool
	busy, closed atomic.Bool
}

func (g *guard) enter(op string) error {
	if !g.checked {
		return nil
	}
	return g.check(op)
}

func (g *guard) check(op string) error {
	switch {
	case g.closed.Load():
		return g.host.violate(os.ErrClosed, "%s after Close", op)
	case g.busy.Swap(true):
		return g.host.violate(syscall.EBUSY, "%s is concurrent with another call", op)
	}
	return nil
}

func (g *guard) leave() {
	if g.checked {
		g.busy.Store(false)
	}
}

// An entry is a completion and the slots that polling it will free.
type entry struct {
	verbs.Completion
	qp   *qp
	upTo int
	send bool
}

type cq struct {
	guard
	channel      *channel
	size, vector int
	tag          uint64
	attached     int // slots; guarded by net.mu

	mu         sync.Mutex
	entries    fifo[entry]
	armed      bool
	suppressed bool  // Poll kept entries back because the host was stopped
	overrun    error // once set, every Poll returns it
	calls      Calls
}

func (c *channel) NewCQ(size, vector int, tag uint64) (provider.CQ, error) {
	c.dev.host.command("NewCQ")
	h := c.dev.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	switch {
	case c.events.closed:
		return nil, os.ErrClosed
	case c.dev.gone.Load():
		return nil, errGone
	case size <= 0 || tag == 0 || vector < 0 || vector >= h.opts.Vectors:
		return nil, h.violate(syscall.EINVAL, "NewCQ with size %d, tag %d and vector %d of %d", size, tag, vector, h.opts.Vectors)
	case exceeds(size, h.opts.CQSize):
		return nil, h.violate(syscall.EINVAL, "NewCQ with size %d, where the device allows %d", size, h.opts.CQSize)
	}
	if err := h.pin(h.opts.CQPinned); err != nil {
		return nil, err
	}
	q := &cq{guard: guard{host: h, checked: !h.opts.Unchecked}, channel: c, size: size, vector: vector, tag: tag}
	q.entries.ring = make([]entry, ringSize(size))
	c.cqs++
	h.cqs.add(q)
	return q, nil
}

func (c *cq) add(e entry) {
	if e.Status != verbs.StatusSuccess {
		// ibv_poll_cq leaves these fields undefined after an error.
		e.Len, e.Imm, e.HasImm = 0xdeadbeef, 0xfeedface, e.upTo%2 == 0
	}
	c.mu.Lock()
	if c.checked && c.entries.n == c.size && c.overrun == nil {
		c.overrun = c.host.violate(syscall.EOVERFLOW, "CQ of %d entries overran with those of closed QPs", c.size)
		c.channel.dev.raise(verbs.AsyncCQError, c.tag)
	}
	c.entries.push(e)
	if c.armed {
		c.notify()
	}
	c.mu.Unlock()
}

func (c *cq) notify() {
	c.armed = false
	c.channel.mu.Lock()
	defer c.channel.mu.Unlock()
	c.channel.events.post(c)
}

// notifySuppressed raises the event for completions that Poll withheld while the host
// was stopped, because the caller of that Poll may since have gone to sleep.
func (c *cq) notifySuppressed() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.suppressed && c.armed {
		c.notify()
	}
	c.suppressed = false
}

func (c *cq) Poll(into []verbs.Completion) (n int, err error) {
	if err := c.enter("CQ.Poll"); err != nil {
		return 0, err
	}
	c.mu.Lock()
	c.calls.Poll++
	if c.host.stopped.Load() {
		c.suppressed = c.entries.n > 0
		into = nil
	}
	for err = c.overrun; err == nil && n < len(into) && c.entries.n > 0; n++ {
		e := c.entries.pop()
		into[n] = e.Completion
		if c.checked {
			c.mu.Unlock() // connMu comes first in the lock order
			err = e.qp.polled(e)
			c.mu.Lock()
		}
	}
	c.mu.Unlock()
	c.leave()
	return n, err
}

func (c *cq) Arm() error {
	if err := c.enter("CQ.Arm"); err != nil {
		return err
	}
	defer c.leave()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls.Arm++
	if c.channel.dev.gone.Load() {
		return errGone
	}
	c.armed = true
	return nil
}

func (c *cq) PollOrArm(into []verbs.Completion) (n int, armed bool, err error) {
	if n, err = c.Poll(into); n > 0 || err != nil {
		return n, false, err
	}
	if err := c.Arm(); err != nil {
		return 0, false, err
	}
	c.mu.Lock()
	c.calls.Poll -= 2 // It is all one call.
	c.mu.Unlock()
	n, err = c.Poll(into)
	return n, true, err
}

func (c *cq) Close() error {
	c.host.command("CQ.Close")
	if err := c.check("CQ.Close"); err != nil {
		return err
	}
	defer c.busy.Store(false)
	h := c.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if c.attached > 0 {
		return h.violate(syscall.EBUSY, "CQ closed before its QPs")
	}
	c.closed.Store(true)
	c.channel.cqs--
	h.pinned -= h.opts.CQPinned
	delete(h.cqs, c)
	c.mu.Lock()
	defer c.mu.Unlock()
	h.closedCalls.add(c.calls)
	c.channel.mu.Lock()
	defer c.channel.mu.Unlock()
	c.channel.events.drop(func(e *cq) bool { return e == c })
	return nil
}

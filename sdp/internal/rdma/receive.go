package rdma

import (
	"bytes"
	"io"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// Receives are reposted in batches: early when a reader has nothing better to
// do, and otherwise late, to keep the call off the path of a reply.
const (
	earlyRepost = 3
	lateRepost  = 4
)

// An inbox holds unread bytes in three places, oldest first: front, backlog
// and segments. A reader that keeps up only ever meets segments.
type inbox struct {
	stock    stock
	posted   ring[*buffer]
	front    segment // taken out for a loan, so that the rest can move
	backlog  chunkQueue
	segments ring[segment]
	lent     int
	holding  bool // the loan is of registered memory
	requests [maxRecvs]verbs.RecvRequest
}

// A segment is the unread part of a message.
type segment struct {
	data []byte
	buf  *buffer // nil if data is in ordinary memory
}

// received takes the message of n bytes in the oldest receive.
func (c *conn) received(n int) error {
	b := c.in.posted.pop()
	var h sdpwire.Header
	err := h.Parse(b.data[:min(n, len(b.data))])
	if err == nil {
		err = c.m.Receive(&h)
	}
	if err == nil && c.m.PeerAborted() {
		err = syscall.ECONNRESET
	}
	if err != nil || n == sdpwire.HeaderLen || c.Closing() {
		c.recycle(b)
		return err
	}
	c.window.arrived += int64(n - sdpwire.HeaderLen)
	c.in.segments.push(segment{b.data[sdpwire.HeaderLen:n], b})
	return nil
}

func (c *conn) recycle(b *buffer) {
	c.in.stock.push(b)
	if b.class != c.m.RecvClass() {
		c.in.stock.shed(c.Link, b.class)
	}
}

// reusable returns how many receives could be posted now.
func (c *conn) reusable() int {
	n := c.m.RecvsToPost() - c.in.segments.len()
	if c.in.front.buf != nil {
		n--
	}
	return n
}

func (c *conn) repost() error {
	requests := c.in.requests[:0]
	for c.reusable() > 0 {
		class := c.m.RecvClass()
		b := c.in.stock.pop(class)
		if b == nil { // never of class 0, since the base block has enough
			if b = c.in.stock.grow(c.Link, class); b == nil {
				c.m.SetMaxRecvClass(c.recvCeiling())
				continue
			}
		}
		c.m.Posted(class)
		c.in.posted.push(b)
		requests = append(requests, verbs.RecvRequest{ID: recvID, Data: b.data, LKey: b.lkey})
	}
	if len(requests) == 0 {
		return nil
	}
	return c.QP().PostRecv(requests)
}

// spill moves unread bytes out of registered memory.
func (c *conn) spill() {
	if f := &c.in.front; f.buf != nil && c.in.lent == 0 {
		b := f.buf
		*f = segment{data: bytes.Clone(f.data)}
		c.recycle(b)
	}
	for c.in.segments.len() > 0 {
		s := c.in.segments.pop()
		c.in.backlog.write(s.data)
		c.recycle(s.buf)
	}
}

// discard drops the unread bytes of a connection that is closing.
func (c *conn) discard() {
	for c.in.segments.len() > 0 {
		c.recycle(c.in.segments.pop().buf)
	}
	if c.in.lent == 0 {
		c.in.backlog.head, c.in.backlog.tail = nil, nil
	}
}

// next returns the oldest unread bytes that lie together.
func (c *conn) next() []byte {
	switch {
	case len(c.in.front.data) > 0:
		return c.in.front.data
	case c.in.backlog.head != nil:
		return c.in.backlog.peek()
	case c.in.segments.len() > 0:
		return c.in.segments.first().data
	}
	return nil
}

// skip drops n of the bytes that next gave.
func (c *conn) skip(n int) {
	s := &c.in.front
	switch {
	case len(s.data) > 0:
	case c.in.backlog.head != nil:
		c.in.backlog.skip(n)
		return
	default:
		s = c.in.segments.first()
	}
	if s.data = s.data[n:]; len(s.data) > 0 {
		return
	}
	if s.buf != nil {
		c.recycle(s.buf)
		c.Reading()
	}
	if s == &c.in.front {
		*s = segment{}
	} else {
		c.in.segments.pop()
	}
}

// consumed opens the window by n bytes, and grows the receives if need be.
func (c *conn) consumed(n int) {
	if c.Err() != nil {
		c.m.Consumed(n)
		c.LowerCharge(int64(c.m.Unread())) // nothing more can arrive
		return
	}
	if c.m.Consumed(n); c.m.NeedsLargeRecvs() {
		c.setElastic(true)
		c.m.SetMaxRecvClass(c.recvCeiling())
	}
	c.Link.Advance()
}

// fetch makes sure that there are unread bytes, or says why there are none.
func (c *conn) fetch() (ok bool, err error) {
	if c.m.Unread() > 0 {
		return true, nil
	}
	c.Reading()
	c.m.Flush() // the program may be waiting for the answer to what is held
	if c.Poll(); c.m.Unread() > 0 {
		return true, nil
	}
	if c.m.PeerEnded() {
		return false, io.EOF
	}
	if c.Err() == nil && c.reusable() >= earlyRepost {
		c.Check(c.repost())
	}
	return false, c.Err()
}

// Read implements transport.Stream.
func (c *conn) Read(p []byte) (int, error) {
	c.Lock()
	defer c.Unlock()
	if ok, err := c.fetch(); !ok {
		return 0, err
	}
	n := 0
	for data := c.next(); len(data) > 0 && n < len(p); data = c.next() {
		k := copy(p[n:], data)
		c.skip(k)
		n += k
	}
	c.consumed(n)
	return n, nil
}

// Peek implements transport.Stream.
func (c *conn) Peek() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	if ok, err := c.fetch(); !ok {
		return nil, err
	}
	if c.Err() != nil {
		c.spill() // the registered memory is about to go
	}
	if len(c.in.front.data) == 0 && c.in.backlog.head == nil {
		c.in.front = c.in.segments.pop()
	}
	if c.in.holding = c.in.front.buf != nil; c.in.holding {
		c.Hold()
	}
	data := c.next()
	c.in.lent = len(data)
	return data, nil
}

// Consume implements transport.Stream.
func (c *conn) Consume(n int) {
	c.Lock()
	defer c.Unlock()
	c.in.lent = 0
	c.skip(n)
	c.consumed(n)
	if c.in.holding {
		c.in.holding = false
		c.Drop()
	}
}

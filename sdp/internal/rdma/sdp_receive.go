package rdma

import (
	"bytes"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/chunks"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// Receives are reposted in batches: early when a reader has nothing better to
// do, and otherwise late, to keep the call off the path of a reply.
const (
	earlyRepost = 3
	lateRepost  = 4
)

// minReadBuffer keeps a tiny SetReadBuffer from costing an update for every few bytes.
const minReadBuffer = 4 << 10

// An inbox holds unread bytes in three places, oldest first: front, overflow and
// segments. With a reader that keeps up, they are only ever in segments.
type inbox struct {
	cache      bufferCache
	posted     ring[*buffer]
	front      segment       // taken out for a loan, so that the rest can be moved
	overflow   chunks.Queue  // moved out of registered memory by spill
	segments   ring[segment] // still in the buffers in which they arrived
	lent       bool
	total      uint64 // of the bytes that have arrived
	windowUsed bool   // the last of them left the peer no window
	requests   [maxRecvs]verbs.RecvRequest
}

// A segment is the unread part of a message.
type segment struct {
	data []byte
	buf  *buffer // nil if data is in ordinary memory
}

// received takes the message of n bytes in the oldest receive.
func (c *sdpConn) received(n int) error {
	b := c.in.posted.pop()
	var h sdpwire.Header
	err := h.Parse(b.data[:min(n, len(b.data))])
	if err == nil {
		err = c.m.Receive(&h)
	}
	if err == nil && c.m.PeerAborted() {
		err = syscall.ECONNRESET
	}
	if c.kept.urgent {
		c.forgetAcknowledged()
	}
	if err != nil || n == sdpwire.HeaderLen || c.closed {
		c.recycle(b)
		return err
	}
	c.window.arrived += int64(n - sdpwire.HeaderLen)
	c.in.total += uint64(n - sdpwire.HeaderLen)
	c.gauges.AddArrived(n - sdpwire.HeaderLen)
	c.in.windowUsed = c.m.Granted() == c.m.Unread()
	s := c.in.segments.push()
	s.data, s.buf = b.data[sdpwire.HeaderLen:n], b
	return nil
}

func (c *sdpConn) recycle(b *buffer) {
	c.in.cache.push(b)
	if b.class != c.m.RecvClass() {
		c.in.cache.release(b.class)
	}
}

// postable returns how many receives could be posted now.
func (c *sdpConn) postable() int {
	n := c.m.RecvsToPost() - c.in.segments.len()
	if c.in.front.buf != nil {
		n--
	}
	return n
}

func (c *sdpConn) repost() error {
	requests := c.in.requests[:0]
	for c.postable() > 0 && !c.stopped {
		class := c.m.RecvClass()
		b := c.in.cache.pop(class)
		if b == nil { // never of class 0, since the base block has enough
			if b = c.grow(&c.in.cache, class); b == nil {
				b = c.in.cache.pop(0)
			}
		}
		if b == nil {
			break
		}
		c.m.Posted(b.class)
		*c.in.posted.push() = b
		requests = requests[:len(requests)+1]
		r := &requests[len(requests)-1]
		r.ID, r.Data, r.LKey = recvID, b.data, b.lkey
	}
	if len(requests) == 0 {
		return nil
	}
	return c.qp.PostRecv(requests)
}

// spill moves unread bytes out of registered memory, so that their buffers can be
// posted again or freed.
func (c *sdpConn) spill() {
	if f := &c.in.front; f.buf != nil && !c.in.lent {
		b := f.buf
		*f = segment{data: bytes.Clone(f.data)}
		c.recycle(b)
	}
	for c.in.segments.len() > 0 {
		s := c.in.segments.pop()
		c.in.overflow.Write(s.data)
		c.recycle(s.buf)
	}
}

func (c *sdpConn) Unread() int { return c.m.Unread() }

func (c *sdpConn) SetReadBuffer(n int) {
	c.m.SetReadBuffer(max(n, minReadBuffer))
	c.window.free = !c.mem.Confined()
}

func (c *sdpConn) Next() []byte {
	switch {
	case len(c.in.front.data) > 0:
		return c.in.front.data
	case c.in.overflow.Len() > 0:
		return c.in.overflow.Peek()
	case c.in.segments.len() > 0:
		return c.in.segments.first().data
	}
	return nil
}

// skip drops n of the bytes that Next returned. It reports whether it has left a part of a message.
func (c *sdpConn) skip(n int) (partly bool) {
	s := &c.in.front
	switch {
	case len(s.data) > 0:
	case c.in.overflow.Len() > 0:
		c.in.overflow.Skip(n)
		return false
	default:
		s = c.in.segments.first()
	}
	if s.data = s.data[n:]; len(s.data) > 0 {
		return true
	}
	if s.buf != nil {
		c.recycle(s.buf)
		c.ep.NoteRead()
	}
	if s == &c.in.front {
		*s = segment{}
	} else {
		c.in.segments.pop()
	}
	return false
}

// Consume opens the window by n bytes, and lets the receives grow if the traffic calls for it.
func (c *sdpConn) Consume(n int) {
	c.in.lent = false
	partly, class := c.skip(n), c.m.RecvClass()
	c.m.Consumed(n)
	if c.ep.Err() != nil {
		c.mem.LowerCharge(int64(c.m.Unread())) // nothing more can arrive
		return
	}
	if !c.window.free && c.in.total >= freeAfter {
		c.window.free = !c.mem.Confined()
	}
	// Once for each message is enough, unless the class has just grown.
	if c.m.NeedsLargeRecvs() && (!partly || !c.holding || c.m.RecvClass() != class) {
		c.holdLargeRecvs()
	}
}

// holdLargeRecvs keeps receives that have grown within the connection's allowance, and
// asks for the ticks that will shrink them.
func (c *sdpConn) holdLargeRecvs() {
	c.setHolding(true)
	c.limitRecvClass()
}

func (c *sdpConn) Idle() error {
	if c.postable() < earlyRepost {
		return nil
	}
	return c.repost()
}

func (c *sdpConn) Lend() (data []byte, registered bool) {
	if c.ep.Err() != nil {
		c.spill() // the registered memory is about to be freed
	}
	if len(c.in.front.data) == 0 && c.in.overflow.Len() == 0 {
		c.in.front = c.in.segments.pop()
	}
	c.in.lent = true
	return c.Next(), c.in.front.buf != nil
}

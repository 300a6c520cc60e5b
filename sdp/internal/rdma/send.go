package rdma

import (
	"errors"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// An outbox holds accepted bytes until the card is done with them.
type outbox struct {
	stock      stock
	used       [sdpwire.Classes]bool // since the last tick
	open       *buffer               // has the machine's held bytes, unless scratch does
	lent       *buffer
	lentRoom   int
	flying     [sendSlots]*buffer // by request id
	done       uint32
	lastData   uint32 // sequence number of the last message with stream bytes
	needBuffer bool   // the writer waits for a completion to free one
	stalls     uint64

	inline  int
	scratch [256]byte // for messages that go inline at once
	request [1]verbs.SendRequest
}

func (c *conn) writeErr() error {
	err := c.Err()
	switch {
	case err == nil || !c.m.PeerEnded() || !errors.Is(err, syscall.ECONNRESET):
		return err
	case c.m.Acked(c.out.lastData):
		return transport.ErrPeerClosed
	}
	return syscall.EPIPE // some bytes have met the closed peer already
}

// Write implements transport.Stream.
func (c *conn) Write(p []byte) (int, error) {
	c.Lock()
	defer c.Unlock()
	n := c.fill(p)
	if n < len(p) && c.Err() == nil {
		c.stall()
		n += c.fill(p[n:])
	}
	c.Flush()
	if n < len(p) {
		return n, c.writeErr()
	}
	return n, nil
}

// stall looks for credit, slots and buffers when the writer has run out.
func (c *conn) stall() {
	c.out.stalls++
	c.m.StartCoalescing()
	if c.m.PeerLowOnCredit() {
		c.spill() // the peer needs credit in order to send us ours
	}
	c.Poll()
}

// fill accepts what it can of p, posting each message as soon as it is ready.
func (c *conn) fill(p []byte) (accepted int) {
	for room := c.m.Available(); room > 0 && len(p) > 0 && c.Err() == nil; room = c.m.Available() {
		coalescing := c.m.Coalescing()
		into := c.out.scratch[:c.out.inline]
		if c.out.open == nil && (coalescing || sdpwire.HeaderLen+len(p) > len(into)) {
			class := c.m.NextClass()
			if !coalescing {
				class = min(class, sdpwire.Standard.ClassFor(len(p)))
			}
			if c.out.open = c.sendBuffer(class); c.out.open == nil {
				break
			}
		}
		if c.out.open != nil {
			into = c.out.open.data
		}
		into = into[sdpwire.HeaderLen+c.m.Buffered():]
		room = min(room, len(into))
		n := copy(into[:room], p)
		// Waiting for another write is pointless if one like this wouldn't fit.
		full, backlog := room-n < n || n < len(p), len(p)-n
		if full && coalescing {
			backlog += n
		}
		c.m.Accept(n, backlog, full)
		c.Check(c.send())
		accepted, p = accepted+n, p[n:]
	}
	return accepted
}

// sendBuffer returns a buffer of the class or, for want of memory, a smaller
// one. It returns nil if a completion that is on its way will free one.
func (c *conn) sendBuffer(class sdpwire.Class) *buffer {
	s := &c.out.stock
	for class > 0 {
		c.setElastic(true)
		if class = min(class, c.sendCeiling()); class == 0 {
			break
		}
		c.out.used[class] = true
		if b := s.pop(class); b != nil {
			return b
		}
		if owned := s.owned[class]; owned >= maxSendBuffers || owned >= 2 && int64(2*(owned+1)*class.BufferSize()) > c.Allowance() {
			c.out.needBuffer = true
			return nil
		}
		if b := s.grow(c.Link, class); b != nil {
			return b
		}
	}
	b := s.pop(0)
	c.out.needBuffer = b == nil
	return b
}

func (c *conn) freeSend(b *buffer) {
	c.out.stock.push(b)
	if b.class > 0 && b.class > c.sendCeiling() {
		c.out.stock.shed(c.Link, b.class)
	}
}

// send posts every message that is due.
func (c *conn) send() error {
	var post sdpwire.Post
	for c.m.Next(&post, c.out.inline) {
		b := c.out.open
		c.out.open = nil
		r := &c.out.request[0]
		*r = verbs.SendRequest{ID: uint64(post.ID), Signal: post.Signal, Inline: post.Inline}
		switch {
		case b != nil:
			r.Data, r.LKey = b.data[:post.Header.Len], b.lkey
			c.out.flying[post.ID%sendSlots] = b
		case post.Inline:
			r.Data = c.out.scratch[:post.Header.Len]
		default:
			r.Data, r.LKey = c.slotHeader(post.ID), c.base.LKey()
		}
		post.Header.Put(r.Data)
		if len(r.Data) > sdpwire.HeaderLen {
			c.out.lastData = post.Header.Seq
		}
		if err := c.QP().PostSend(c.out.request[:]); err != nil {
			return err
		}
		if post.Inline {
			c.land(post.ID)
		}
	}
	return nil
}

// land frees the buffer, if any, of a request that the card is done with.
func (c *conn) land(id uint32) {
	if slot := &c.out.flying[id%sendSlots]; *slot != nil {
		c.freeSend(*slot)
		*slot, c.out.needBuffer = nil, false
	}
}

// sent takes the completion of request id, which covers all before it.
func (c *conn) sent(id uint32) {
	for c.out.done != id {
		c.out.done++
		c.land(c.out.done)
	}
	c.m.Completed(id)
}

// Probe implements fabric.Protocol. An empty RDMA write needs no credit, no
// memory and nothing of the peer's software.
func (c *conn) Probe() error {
	id, ok := c.m.Probe()
	if !ok {
		return nil
	}
	c.out.request[0] = verbs.SendRequest{ID: uint64(id), Op: verbs.OpWrite, Signal: true}
	return c.QP().PostSend(c.out.request[:])
}

// Reserve implements transport.Stream.
func (c *conn) Reserve() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	if c.m.Buffered() > 0 {
		c.m.Flush()
		c.Link.Advance()
	}
	if !c.lend() && c.Err() == nil {
		c.stall()
		c.lend()
	}
	if c.out.lent == nil {
		return nil, c.writeErr()
	}
	return c.out.lent.data[sdpwire.HeaderLen:][:c.out.lentRoom], nil
}

func (c *conn) lend() bool {
	room := c.m.Available()
	if room == 0 || c.Err() != nil {
		return false
	}
	if c.out.lent = c.sendBuffer(c.m.NextClass()); c.out.lent == nil {
		return false
	}
	c.out.lentRoom = min(room, len(c.out.lent.data)-sdpwire.HeaderLen)
	c.m.Reserve(c.out.lentRoom)
	c.Hold()
	return true
}

// Commit implements transport.Stream.
func (c *conn) Commit(n int) error {
	c.Lock()
	defer c.Unlock()
	defer c.Drop()
	defer c.Link.Advance()
	b := c.out.lent
	c.out.lent = nil
	if n == 0 || c.Err() != nil {
		c.m.Reserve(0)
		c.freeSend(b)
		return c.writeErr()
	}
	backlog := 0
	if n == c.out.lentRoom {
		backlog = topClass.BufferSize() // the source has more, and can't say how much
	}
	c.out.open = b
	c.m.Accept(n, backlog, true)
	return nil
}

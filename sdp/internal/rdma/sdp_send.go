package rdma

import (
	"errors"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// maxSendBuffers is how many buffers of one class a connection can put to use: one for
// each message that is posted before writes start to share messages, and one that is
// being filled. With fewer, the writer would wait while the send queue has room.
var maxSendBuffers = sendSlots - sdpwire.Standard.CoalesceSlots + 1

// An outbox holds accepted bytes until the device is done with them.
type outbox struct {
	cache      bufferCache
	used       [sdpwire.Classes]bool // the classes that were sent since the last tick
	open       *buffer               // has the machine's buffered bytes, unless scratch does
	lent       *buffer
	lentRoom   int
	inFlight   [sendSlots]*buffer // by request id
	done       uint32             // the id of the last request that has completed
	lastData   uint32             // the sequence number of the last message with stream bytes
	needBuffer bool               // the writer is waiting for a completion to free one

	inline  int
	scratch [256]byte // for messages that go inline at once
	request [1]verbs.SendRequest
}

func (c *sdpConn) WriteErr() error {
	err := c.ep.Err()
	switch {
	case err == nil || !c.m.PeerEnded() || !errors.Is(err, syscall.ECONNRESET):
		return err
	case c.m.Acked(c.out.lastData):
		return transport.ErrPeerClosed
	}
	return syscall.EPIPE // some bytes have been sent to the closed peer already
}

func (c *sdpConn) CloseWrite() error {
	if err := c.WriteErr(); err != nil && !errors.Is(err, transport.ErrPeerClosed) {
		return syscall.ENOTCONN
	}
	c.end(sdpwire.KindDisConn)
	return nil
}

func (c *sdpConn) Push() { c.m.Flush() }

func (c *sdpConn) Stall() {
	c.m.StartCoalescing()
	if c.m.PeerLowOnCredit() {
		c.spill() // the peer needs credit in order to send us ours
	}
}

func (c *sdpConn) Write(p []byte, _ bool) (accepted int, err error) {
	for room := c.m.Available(); room > 0 && len(p) > 0 && err == nil; room = c.m.Available() {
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
		full, remaining := room-n < n || n < len(p), len(p)-n
		if full && coalescing {
			remaining += n
		}
		c.m.Append(n, remaining, full)
		accepted, p, err = accepted+n, p[n:], c.send()
	}
	return accepted, err
}

// sendBuffer returns a buffer of the class or, for want of memory, a smaller
// one. It returns nil if a completion that is on its way will free one.
func (c *sdpConn) sendBuffer(class sdpwire.Class) *buffer {
	s := &c.out.cache
	for class > 0 {
		c.setHolding(true)
		if class = min(class, c.maxSendClass()); class == 0 {
			break
		}
		c.out.used[class] = true
		if b := s.pop(class); b != nil {
			return b
		}
		// Two buffers let copying overlap sending. More must fit in half of the allowance.
		if owned := s.owned[class]; owned >= maxSendBuffers || owned >= 2 && int64(2*(owned+1)*class.BufferSize()) > c.mem.Allowance() {
			c.out.needBuffer = true
			return nil
		}
		if b := s.grow(class); b != nil {
			return b
		}
	}
	b := s.pop(0)
	c.out.needBuffer = b == nil
	return b
}

func (c *sdpConn) freeSend(b *buffer) {
	c.out.cache.push(b)
	if b.class > 0 && b.class > c.maxSendClass() {
		c.out.cache.release(b.class)
	}
}

// send posts every message that is due.
func (c *sdpConn) send() error {
	var post sdpwire.Post
	for c.m.Next(&post, c.out.inline) {
		b := c.out.open
		c.out.open = nil
		r := &c.out.request[0]
		*r = verbs.SendRequest{ID: uint64(post.ID), Signal: post.Signal, Inline: post.Inline}
		switch {
		case b != nil:
			r.Data, r.LKey = b.data[:post.Header.Len], b.lkey
			c.out.inFlight[post.ID%sendSlots] = b
		case post.Inline:
			r.Data = c.out.scratch[:post.Header.Len]
		default:
			r.Data, r.LKey = c.slotHeader(post.ID), c.base.LKey()
		}
		post.Header.Put(r.Data)
		if len(r.Data) > sdpwire.HeaderLen {
			c.out.lastData = post.Header.Seq
		}
		if err := c.qp.PostSend(c.out.request[:]); err != nil {
			return err
		}
		if post.Inline {
			c.freeSlot(post.ID)
		}
	}
	return nil
}

// freeSlot frees the buffer, if any, of a request that the device is done with.
func (c *sdpConn) freeSlot(id uint32) {
	if slot := &c.out.inFlight[id%sendSlots]; *slot != nil {
		c.freeSend(*slot)
		*slot, c.out.needBuffer = nil, false
	}
}

// sent takes the completion of request id, which stands for all before it too.
func (c *sdpConn) sent(id uint32) {
	for c.out.done != id {
		c.out.done++
		c.freeSlot(c.out.done)
	}
	c.m.Completed(id)
}

// Probe posts an empty RDMA write, which needs no credit, no
// memory and nothing of the peer's software.
func (c *sdpConn) Probe() error {
	id, ok := c.m.Probe()
	if !ok {
		return nil
	}
	c.out.request[0] = verbs.SendRequest{ID: uint64(id), Op: verbs.OpWrite, Signal: true}
	return c.qp.PostSend(c.out.request[:])
}

func (c *sdpConn) Reserve() []byte {
	room := c.m.Available()
	if room == 0 {
		return nil
	}
	if c.out.lent = c.sendBuffer(c.m.NextClass()); c.out.lent == nil {
		return nil
	}
	c.out.lentRoom = min(room, len(c.out.lent.data)-sdpwire.HeaderLen)
	c.m.Reserve(c.out.lentRoom)
	return c.out.lent.data[sdpwire.HeaderLen:][:c.out.lentRoom]
}

func (c *sdpConn) Commit(n int) {
	b := c.out.lent
	c.out.lent = nil
	if n == 0 {
		c.m.Reserve(0)
		c.freeSend(b)
		return
	}
	remaining := 0
	if n == c.out.lentRoom {
		remaining = topClass.BufferSize() // the source has more, and can't say how much
	}
	c.out.open = b
	c.m.Append(n, remaining, true)
}

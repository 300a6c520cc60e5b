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

// maxKeptBuffers is the same for a connection that keeps its messages: one for each that the
// peer's credit allows, so that the peer's usual updates free them in time.
const maxKeptBuffers = maxRecvs - 2

// maxInline bounds the messages that go inline, where the device would take larger ones.
const maxInline = 256

// An outbox holds accepted bytes until the device is done with them.
type outbox struct {
	cache      bufferCache
	used       [sdpwire.Classes]bool // the classes that were sent since the last tick
	open       *buffer               // has the machine's buffered bytes, unless scratch does
	copying    bool                  // see copyUnlocked
	lent       *buffer
	lentRoom   int
	inFlight   [sendSlots]*buffer // by request id
	done       uint32             // the id of the last request that has completed
	lastData   uint32             // the sequence number of the last message with stream bytes
	accepted   uint64             // stream bytes, in all
	needBuffer bool               // the writer is waiting for a completion or an acknowledgement to free one

	inline  int
	scratch *buffer // for messages that go inline at once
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

// room returns how many bytes the pending message, or a new one, can take.
func (c *sdpConn) room() int {
	if c.stopped {
		return 0
	}
	return c.m.Available()
}

func (c *sdpConn) Join(p []byte) bool {
	o, buffered := &c.out, c.m.Buffered()
	if buffered == 0 || len(p) >= minUnlockedCopy || c.stopped {
		return false
	}
	into := o.open.data[sdpwire.HeaderLen+buffered:]
	if 2*len(p) > len(into) {
		return false
	}
	copy(into, p) // first, since the program's memory may fault
	if !c.m.Join(len(p)) {
		return false
	}
	o.accepted += uint64(len(p))
	c.gauges.SetUnsent(buffered + len(p))
	return true
}

func (c *sdpConn) Write(p []byte, _ bool) (accepted int, err error) {
	for len(p) > 0 && err == nil {
		room := c.room()
		if room <= 0 {
			break
		}
		coalescing := c.m.Coalescing()
		into := c.out.scratch.data[:c.out.inline]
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
		var n int
		if min(room, len(p)) < minUnlockedCopy {
			n = copy(into[:room], p)
		} else if n = c.copyUnlocked(into[:room], p); n == 0 {
			break
		}
		// Waiting for another write is pointless if one like this wouldn't fit.
		full, remaining := room-n < n || n < len(p), len(p)-n
		if full && coalescing {
			remaining += n
		}
		c.m.Append(n, remaining, full)
		c.out.accepted += uint64(n)
		accepted, p, err = accepted+n, p[n:], c.send()
	}
	return accepted, err
}

// copyUnlocked copies into the open buffer without the lock, so that the other direction can go on.
// Nothing is posted meanwhile, which keeps the room valid. It returns 0 if the connection has ended.
func (c *sdpConn) copyUnlocked(into, p []byte) int {
	c.out.copying = true
	c.ep.Hold()
	n := copyWithout(c.ep, into, p)
	c.ep.Drop()
	c.out.copying = false
	if c.ep.Err() != nil || c.room() == 0 {
		c.ep.Advance() // for the end of the stream
		return 0
	}
	return n
}

// sendBuffer returns a buffer of the class or, for want of memory, a smaller
// one. It returns nil if a completion, an answer or a registration that is on its way will bring one.
func (c *sdpConn) sendBuffer(class sdpwire.Class) *buffer {
	s, most := &c.out.cache, maxSendBuffers
	if c.kept.on {
		most = maxKeptBuffers
	}
	if class > 0 {
		c.setHolding(true)
		class = min(class, c.maxSendClass())
	}
	if class > 0 {
		c.out.used[class] = true
		// Two buffers let copying overlap sending. More must fit in half of the allowance.
		limit := int(min(max(c.mem.Allowance()/int64(2*class.BufferSize()), 2), int64(most)))
		b := s.pop(class)
		if b == nil && s.owned[class] < limit {
			b = c.grow(s, class)
		}
		if b != nil || s.owned[class] > 0 {
			if c.out.needBuffer = b == nil; c.kept.on {
				c.askIfLow(class, limit, b == nil)
			}
			return b
		}
	}
	if len(s.free[0]) == 0 {
		c.evict(0) // Copying so few bytes costs far less than asking for an answer.
	}
	b := s.pop(0)
	c.out.needBuffer = b == nil
	return b
}

// letGo ends one use of a send buffer, and frees it after the last.
func (c *sdpConn) letGo(b *buffer) {
	if b.users--; b.users == 0 {
		c.freeSend(b)
		c.out.needBuffer = false
	}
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
	for !post.Last && !c.out.copying && !c.stopped && c.m.Next(&post, c.out.inline) {
		b := c.out.open
		c.out.open = nil
		r := &c.out.request[0]
		*r = verbs.SendRequest{}
		r.ID, r.Signal, r.Inline = uint64(post.ID), post.Signal, post.Inline
		switch {
		case b != nil:
			r.Data, r.LKey = b.data[:post.Header.Len], b.lkey
			c.out.inFlight[post.ID%sendSlots] = b
			b.users++
		case post.Inline:
			b = c.out.scratch
			r.Data = b.data[:post.Header.Len]
		default:
			r.Data, r.LKey = c.slotHeader(post.ID), c.base.LKey()
		}
		post.Header.Put(r.Data)
		if len(r.Data) > sdpwire.HeaderLen {
			if c.out.lastData = post.Header.Seq; c.kept.on {
				c.keep(&post, b)
			}
		}
		c.watchSends()
		if err := c.qp.PostSend(c.out.request[:]); err != nil {
			return err
		}
		if post.Inline && b != nil && !b.unregistered {
			c.freeSlot(post.ID)
		}
	}
	c.gauges.SetUnsent(c.m.Buffered())
	return nil
}

// freeSlot frees the buffer, if any, of a request that the device is done with.
func (c *sdpConn) freeSlot(id uint32) {
	if slot := &c.out.inFlight[id%sendSlots]; *slot != nil {
		c.letGo(*slot)
		*slot = nil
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
	if c.stopped {
		return nil
	}
	id, ok := c.m.Probe()
	if !ok {
		return nil
	}
	c.out.request[0] = verbs.SendRequest{ID: uint64(id), Op: verbs.OpWrite, Signal: true}
	c.watchSends()
	return c.qp.PostSend(c.out.request[:])
}

func (c *sdpConn) Reserve() []byte {
	room := c.room()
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
	c.out.accepted += uint64(n)
}

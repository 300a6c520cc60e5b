package rdma

import (
	"bytes"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
)

// A connection that can move to TCP keeps each message's bytes until the peer's library has
// acknowledged them. A send completion is not enough, since the peer's device can vanish
// with what it has received. The bytes stay where they were sent from, so keeping them costs no
// copy unless their registered buffer is wanted back.

// idleSpares is how many unregistered buffers an idle connection keeps: enough for a
// request and its reply.
const idleSpares = 2

// A keeper holds the messages that the peer has not acknowledged.
type keeper struct {
	on       bool
	messages ring[keptMessage]
	spares   []*buffer // unregistered, for inline messages and for copies of small ones
	// urgent says that messages must be forgotten as soon as they are acknowledged, since some
	// may have registered buffers. Otherwise all went inline, and can wait for the next.
	urgent bool
	rest   []byte // accepted bytes that were never posted, once their buffer has been freed

	asked   uint32 // the sequence number of the last message that asked for an answer
	asking  bool   // that has not been acknowledged
	largest int    // of the messages that have been acknowledged
}

type keptMessage struct {
	seq, id uint32 // of the message, and of its request
	data    []byte
	buf     *buffer // that has data, unless that is a copy on the heap
}

func (k *keeper) takeSpare() *buffer {
	n := len(k.spares)
	if n == 0 {
		return &buffer{data: make([]byte, smallSize), unregistered: true}
	}
	b := k.spares[n-1]
	k.spares = k.spares[:n-1]
	return b
}

func (k *keeper) trim() {
	if len(k.spares) > idleSpares {
		k.spares = append([]*buffer(nil), k.spares[:idleSpares]...)
	}
}

// keep holds on to a message that is about to be posted from b.
func (c *sdpConn) keep(post *sdpwire.Post, b *buffer) {
	k := &c.kept
	switch {
	case b != c.out.scratch:
		c.forgetAcknowledged()
		b.users++
		k.urgent = true
	case !k.urgent && k.messages.len() > 0 && c.m.Acked(k.messages.first().seq):
		// In an exchange of small messages, each takes over the buffer of an earlier one.
		c.out.scratch = k.messages.first().buf
		k.messages.head++
	default:
		c.out.scratch = k.takeSpare()
	}
	m := k.messages.push()
	m.seq, m.id, m.data, m.buf = post.Header.Seq, post.ID, b.data[sdpwire.HeaderLen:post.Header.Len], b
}

// forgetAcknowledged frees the messages that the peer has acknowledged.
func (c *sdpConn) forgetAcknowledged() {
	k := &c.kept
	for k.messages.len() > 0 && c.m.Acked(k.messages.first().seq) {
		c.forgetFirst()
	}
	k.asking = k.asking && !c.m.Acked(k.asked)
	k.urgent = k.urgent && k.messages.len() > 0 || k.asking
}

func (c *sdpConn) forgetFirst() {
	k, m := &c.kept, c.kept.messages.first()
	switch k.largest = max(k.largest, len(m.data)); {
	case m.buf == nil:
	case m.buf.unregistered:
		k.spares = append(k.spares, m.buf)
	default:
		c.letGo(m.buf)
	}
	m.data, m.buf = nil, nil
	k.messages.head++
}

func (c *sdpConn) ask(now bool) {
	c.kept.asked, c.kept.asking, c.kept.urgent = c.m.NextSeq(), true, true
	c.m.Ask(now)
}

// askIfLow has the next message ask for an answer if the class's buffers, of which there may
// be limit, would run out before the credit does. Otherwise the peer's own updates come soon
// enough. If the buffers are out, an answer must be on its way.
func (c *sdpConn) askIfLow(class sdpwire.Class, limit int, out bool) {
	s, k := &c.out.cache, &c.kept
	left, next := limit-s.owned[class]+len(s.free[class]), c.m.NextSeq()
	if out && !k.asking && k.messages.len() > 0 ||
		!out && left <= limit/2 && left < c.m.DataCredit()-1 && next-k.asked >= uint32(limit/2) {
		c.ask(out)
	}
}

// holdsGrowth reports whether a kept message is in a buffer beyond the base block.
func (k *keeper) holdsGrowth() bool {
	for m := range k.messages.all() {
		if m.buf != nil && m.buf.class > 0 {
			return true
		}
	}
	return false
}

// evict copies the kept messages of a class out of registered memory, so that their buffers
// are free once the device is done with them.
func (c *sdpConn) evict(class sdpwire.Class) {
	for m := range c.kept.messages.all() {
		b := m.buf
		switch {
		case b == nil || b.unregistered || b.class != class:
			continue
		case class == 0:
			m.buf = c.kept.takeSpare()
			m.data = m.buf.data[:copy(m.buf.data, m.data)]
		default:
			m.buf, m.data = nil, bytes.Clone(m.data)
		}
		c.letGo(b)
	}
}

// pending returns the accepted bytes that have not been posted.
func (c *sdpConn) pending() []byte {
	if c.out.open == nil {
		return c.kept.rest
	}
	return c.out.open.data[sdpwire.HeaderLen:][:c.m.Buffered()]
}

// unacknowledged returns how many accepted bytes the peer's library may lack, and how many
// of those its device may.
func (c *sdpConn) unacknowledged() (all, undelivered int) {
	c.forgetAcknowledged()
	for m := range c.kept.messages.all() {
		if all += len(m.data); !c.m.IsCompleted(m.id) {
			undelivered += len(m.data)
		}
	}
	return all + c.m.Buffered(), undelivered + c.m.Buffered()
}

// evictAll is for when the registered memory is about to be freed.
func (c *sdpConn) evictAll() {
	if c.kept.on {
		c.kept.rest = bytes.Clone(c.pending())
		for class := range sdpwire.Class(sdpwire.Classes) {
			c.evict(class)
		}
	}
}

// takeUnacknowledged returns a copy of those bytes, and keeps them no longer.
func (c *sdpConn) takeUnacknowledged() []byte {
	size, _ := c.unacknowledged()
	all := make([]byte, 0, size)
	for c.kept.messages.len() > 0 {
		all = append(all, c.kept.messages.first().data...)
		c.forgetFirst()
	}
	all = append(all, c.pending()...)
	c.kept.on, c.kept.rest, c.kept.spares = false, nil, nil
	return all
}

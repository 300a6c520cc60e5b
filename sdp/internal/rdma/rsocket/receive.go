package rsocket

import (
	"slices"

	"github.com/sdpnet/sdpnet/verbs"
)

const (
	recvID      = 1 << 63 // marks the completions of receives
	repostBatch = 16
	// Beyond the credits, there are receives for a batch that is not yet reposted
	// and for the messages that cost no credit.
	recvSlots = ourCredits + repostBatch + 16
)

// receives have no buffers, so all connections post the same ones.
var receives = slices.Repeat([]verbs.RecvRequest{{ID: recvID}}, recvSlots)

type inbox struct {
	ring     []byte
	spilled  bool // ring is what was unread, in order and in ordinary memory
	unposted int
}

func (c *Conn) repost() error {
	n := c.in.unposted
	c.in.unposted = 0
	return c.qp.PostRecv(receives[:n])
}

// spill saves the unread bytes of a connection that is down, whose ring is about to
// be freed. The copy is outside the budget, so it is no larger than they are.
func (c *Conn) spill() {
	switch {
	case c.in.spilled:
	case c.Unread() > 0 && c.out.state != closed:
		first := c.Next()
		c.in.ring = slices.Concat(first, c.in.ring[:c.Unread()-len(first)])
	default:
		c.in.ring = nil
	}
	c.in.spilled = true
}

func (c *Conn) Next() []byte {
	if c.in.spilled {
		return c.in.ring[len(c.in.ring)-c.Unread():]
	}
	rest := c.in.ring[c.read%ringSize:]
	return rest[:min(len(rest), c.Unread())]
}

func (c *Conn) Lend() (data []byte, registered bool) {
	if c.ep.Err() != nil {
		c.spill()
	}
	return c.Next(), !c.in.spilled
}

// Consume advertises a half of the ring as soon as it is free, so that the peer can
// fill it while the rest of a long read is being copied.
func (c *Conn) Consume(n int) {
	c.ep.NoteRead()
	if c.read += uint64(n); c.halfFree() {
		c.ep.Advance()
	}
}

// Idle has nothing to do, since receives have no buffers and are posted in large batches.
func (c *Conn) Idle() error { return nil }

// SetReadBuffer has no effect, since the ring has one size.
func (c *Conn) SetReadBuffer(int) {}

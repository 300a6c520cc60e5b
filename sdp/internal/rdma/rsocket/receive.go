package rsocket

import (
	"io"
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
var receives = func() (r [recvSlots]verbs.RecvRequest) {
	for i := range r {
		r[i].ID = recvID
	}
	return r
}()

type inbox struct {
	ring     []byte
	spilled  bool // ring is what was unread, in order and in ordinary memory
	lent     int
	unposted int
}

func (c *conn) repost() error {
	n := c.in.unposted
	c.in.unposted = 0
	return c.QP().PostRecv(receives[:n])
}

// spill saves the unread bytes of a link that is down, whose ring is about to go.
// The copy is outside the budget, so it is no larger than they are.
func (c *conn) spill() {
	switch {
	case c.in.spilled:
	case c.unread() > 0 && !c.Closing():
		first := c.next()
		c.in.ring = slices.Concat(first, c.in.ring[:c.unread()-len(first)])
	default:
		c.in.ring = nil
	}
	c.in.spilled = true
}

// fetch makes sure that there are unread bytes, or says why there are none.
func (c *conn) fetch() (ok bool, err error) {
	c.Reading()
	if c.unread() == 0 {
		c.out.coalescing = false // the program may be waiting for the answer to what is held
		c.Poll()
	}
	switch {
	case c.unread() > 0:
		return true, nil
	case c.peerEnded:
		return false, io.EOF
	}
	return false, c.Err()
}

// next returns the oldest unread bytes that lie together.
func (c *conn) next() []byte {
	if c.in.spilled {
		return c.in.ring[len(c.in.ring)-c.unread():]
	}
	rest := c.in.ring[c.read%ringSize:]
	return rest[:min(len(rest), c.unread())]
}

func (c *conn) consumed(n int) {
	if c.read += uint64(n); c.halfFree() {
		c.Link.Advance()
	}
}

// Read implements transport.Stream.
func (c *conn) Read(p []byte) (int, error) {
	c.Lock()
	defer c.Unlock()
	if ok, err := c.fetch(); !ok {
		return 0, err
	}
	n := 0
	for n < len(p) && c.unread() > 0 {
		k := copy(p[n:], c.next())
		c.consumed(k)
		n += k
	}
	return n, nil
}

// Peek implements transport.Stream.
func (c *conn) Peek() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	if ok, err := c.fetch(); !ok {
		return nil, err
	}
	if c.Err() == nil {
		c.Hold()
	} else {
		c.spill()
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
	c.consumed(n)
	if !c.in.spilled {
		c.Drop()
	}
}

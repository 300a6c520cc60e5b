package shm

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// Long copies are published a chunk at a time, so that both ends copy at once.
	chunkSize = 16 << 10
	// No version lends more than this, which leaves the peer most of the ring to work in.
	maxLoan = largeSize / 4
	// In version 1 a sleeping writer is woken once this much is free.
	usefulRoom = largeSize / 4

	// A reader hangs back after a read of less than trickle bytes, once oneWayReads
	// reads have had no write between them.
	smallRead    = 2 << 10
	oneWayReads  = 32
	backOffSteps = 512
)

type reader struct {
	rings
	head position // the truth; the mapping has a copy
	tail position // the peer's, when last checked
	lent int      // the length of the loan
	err  error

	caughtUp bool // the last read caught up with a one-way stream
	ownTail  uint64
	run      int

	mu         sync.Mutex  // keeps the sweep from unmapping the overflow as we enter it
	inOverflow atomic.Bool // next returned bytes there, which are not yet consumed
	entered    bool        // since the last sweep; under mu
	overflowed bool        // the peer has used its overflow; under mu

	touched byte // keeps the compiler from dropping readable's loads and backOff's steps
}

// Read implements transport.Stream.
func (c *conn) Read(p []byte) (int, error) {
	r := &c.in
	if r.caughtUp && r.head == r.tail {
		r.backOff()
	}
	if err := c.fill(len(p)); err != nil {
		return 0, err
	}
	n := 0
	for n < len(p) && r.head != r.tail {
		b := c.nextBytes(chunkSize)
		if b == nil && n == 0 {
			return 0, r.err
		} else if b == nil {
			break
		}
		k := copy(p[n:], b)
		c.consume(k)
		n += k
	}
	r.caughtUp = n > 0 && n < smallRead && r.oneWay(c.own.tail.Load())
	return n, nil
}

// oneWay reports whether many reads have gone by since our tail last moved.
func (r *reader) oneWay(ownTail uint64) bool {
	if ownTail != r.ownTail {
		r.ownTail, r.run = ownTail, 0
	}
	r.run = min(r.run+1, oneWayReads)
	return r.run == oneWayReads
}

// backOff lets a fraction of a microsecond pass. Each look at the tail takes its
// cache line from the writer, so a reader on the heels of a stream of small
// writes slows every one of them.
func (r *reader) backOff() {
	for range backOffSteps {
		r.touched = r.touched*3 + 1
	}
}

// Peek implements transport.Stream.
func (c *conn) Peek() ([]byte, error) {
	if err := c.fill(maxLoan); err != nil {
		return nil, err
	}
	b := c.nextBytes(maxLoan)
	c.in.lent = len(b)
	return b[:len(b):len(b)], c.in.err
}

// Consume implements transport.Stream.
func (c *conn) Consume(n int) {
	if c.in.lent == 0 {
		return
	}
	c.in.lent = 0
	if c.closed {
		c.release()
	} else if n > 0 {
		c.consume(n)
	} else {
		c.in.leaveOverflow()
	}
}

// next returns the oldest unread bytes, or nil if there are none or it has failed.
func (c *conn) nextBytes(limit uint32) []byte {
	r := &c.in
	unread := r.tail.minus(r.head)
	if unread.small > 0 {
		return r.smallSpan(r.head.small, unread.small)
	}
	if unread.large == 0 {
		return nil
	}
	at := r.head.large - r.base
	i := r.table[slot(at)] % maxBlocks // whatever the peer wrote there, it is a block
	if i >= baseBlocks {
		if err := r.enterOverflow(); err != nil {
			r.err = fmt.Errorf("mapping the shared memory that holds the next bytes: %w", err)
			return nil
		}
	}
	c.watch()
	at %= blockSize
	return r.block(i)[at:min(at+min(unread.large, limit), blockSize)]
}

func (r *reader) enterOverflow() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.entered, r.overflowed = true, true
	err := r.overflow.mapIn()
	r.inOverflow.Store(err == nil)
	return err
}

func (r *reader) leaveOverflow() {
	if !r.inOverflow.Load() {
		return
	}
	r.inOverflow.Store(false)
	// We had no choice but to map it, so past the limit we keep it no longer than we must.
	if mappingsShort() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.overflow.unmap()
	}
}

func (c *conn) consume(n int) {
	r := &c.in
	r.leaveOverflow()
	r.head.advance(n, r.head.small == r.tail.small)
	c.own.head.Store(r.head.pack())
	if c.peer.asleep[transport.Out].Load() != 0 && c.writerWantsWaking() {
		c.ringDoorbell(transport.Out, c.own.tail.Load())
	}
}

func (c *conn) writerWantsWaking() bool {
	unread := unpack(c.peer.tail.Load()).minus(c.in.head)
	if c.version == version1 {
		return unread.large <= largeSize-usefulRoom
	}
	return unread.small+unread.large <= c.peer.wakeAt.Load()
}

// fill looks for more bytes, unless want of them are known to be there.
func (c *conn) fill(want int) error {
	r := &c.in
	known := r.tail.minus(r.head)
	if r.err != nil || int(known.small+known.large) >= want {
		return r.err
	}
	end := c.readEnd() // before the tail, so that no byte ahead of the end is missed
	tail := unpack(c.peer.tail.Load())
	unread := tail.minus(r.head)
	switch {
	case !unread.within(position{smallSize, c.version.capacity()}) || !known.within(unread):
		r.err = c.corrupt()
	case tail != r.head:
		// The base moves only while the large ring is empty. Any value is safe.
		r.tail, r.base = tail, c.peer.base.Load()
		raceAcquire()
	case end != nil:
		r.err = end
		raceAcquire()
	}
	return r.err
}

// readEnd returns what follows the unread bytes, or nil if more may come.
func (c *conn) readEnd() error {
	status := c.peerStatus.Load() // first: once the peer is gone, its state is final
	state := c.peer.state.Load()
	switch {
	case status == peerCorrupt:
		return errCorrupt
	case state&stateEnded != 0:
		return io.EOF
	case state&(stateClosed|stateReset) != 0 || status == peerReset:
		return unix.ECONNRESET
	case status == peerExited:
		return io.EOF
	}
	return nil
}

func (c *conn) readable() bool {
	r := &c.in
	// Polling the place of the next bytes as well as the tail lets their cache
	// lines travel together, instead of one after the other.
	if b := r.restOfPage(r.head.small); len(b) > 0 {
		r.touched = b[0] + b[min(63, len(b)-1)]
	}
	return r.head != r.tail || c.peer.tail.Load() != r.head.pack() || r.err != nil || c.readEnd() != nil
}

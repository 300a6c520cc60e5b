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
	// chunkSize is how much of a long copy is published at a time, so that both ends can
	// copy at once. A chunk takes far longer to copy than to publish.
	chunkSize = blockSize
	// maxLoan is the most that Peek or Reserve lends, which leaves the peer most of the ring to
	// work in. A writer relies on its peer keeping to this (see unreadBlocks), so it can't grow.
	maxLoan = largeSize / 4
	// usefulRoom is how much must be free before a version 1 writer is woken. Waking it for
	// less would cost a system call for every few bytes.
	usefulRoom = largeSize / 4
)

// A reader that keeps catching up with a one-way stream of small writes calls backOff. These
// values affect only speed.
const (
	// smallRead leaves out the reads of whole chunks, which a long answer is made of.
	smallRead = chunkSize
	// oneWayReads is the fewest reads with no write between them that mark a stream as one-way.
	// It is more than a request or a reply usually takes, so that those are never delayed.
	oneWayReads = 32
	// backOffSteps counts dependent arithmetic steps, so the pause scales with the processor's
	// speed, as the writer's work does. It lets the writer finish several small writes.
	backOffSteps = 2048
)

// A reader is the receiving half of a conn.
type reader struct {
	rings
	head position // ours; the header has a copy, which the peer could overwrite
	tail position // the peer's, when last checked
	lent int      // how many bytes Peek has lent
	err  error

	caughtUp bool   // the last read caught up with a one-way stream
	ownTail  uint64 // our own tail when oneWay last loaded it
	run      int    // small reads since ownTail changed

	mu         sync.Mutex  // keeps the sweep from unmapping the overflow as we enter it
	inOverflow atomic.Bool // nextBytes returned bytes there, which are not yet consumed
	entered    bool        // a read has used the overflow since the last sweep; under mu
	overflowed bool        // the peer has used its overflow; under mu

	touched byte // keeps the compiler from dropping backOff's steps
}

// Read implements transport.Stream.
func (c *conn) Read(p []byte) (int, error) {
	r := &c.in
	if r.caughtUp && r.head == r.tail {
		r.backOff()
	}
	// Most reads are of a request or a reply, and find nothing or one piece of the small ring.
	// They need none of the steps below, which would add to each round trip.
	if r.head == r.tail && r.err == nil && c.peerStatus.Load()|c.peer.state.Load()&^stateAccepted == 0 {
		tail := unpack(c.peer.tail.Load())
		if tail == r.head {
			return 0, nil
		}
		unread := tail.minus(r.head)
		if b := r.smallSpan(r.head.small, min(unread.small, smallSize)); unread == (position{small: uint32(len(b))}) {
			raceAcquire()
			n := copy(p, b)
			r.tail = tail
			r.head.small += uint32(n)
			c.publishHead()
			r.caughtUp = n < smallRead && r.oneWay(&c.own.tail)
			return n, nil
		}
	}
	return c.readPieces(p)
}

// readPieces is Read for bytes that lie anywhere, and for the end of the stream.
func (c *conn) readPieces(p []byte) (int, error) {
	r := &c.in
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
	r.caughtUp = n > 0 && n < smallRead && r.oneWay(&c.own.tail)
	return n, nil
}

// oneWay reports whether many reads have gone by since our tail last moved. It seldom loads
// the tail of a connection that answers, because the peer polls it and so has its cache line.
func (r *reader) oneWay(ownTail *atomic.Uint64) bool {
	if r.run < oneWayReads {
		r.run++
		return false
	}
	if tail := ownTail.Load(); tail != r.ownTail {
		r.ownTail, r.run = tail, 0
	}
	return r.run == oneWayReads
}

// backOff lets a microsecond or two pass. Each load of the peer's tail takes its cache
// line from the writer, so a reader that closely follows a stream of small writes slows every
// one of them.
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

// nextBytes returns the oldest unread bytes that are contiguous, and at most limit of them
// from the large ring. It returns nil if there are none, or after setting the reader's error.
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
	i := r.table[slot(at)] % maxBlocks // The modulo makes any value from the peer safe.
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

// enterOverflow maps the peer's overflow, and keeps it mapped until leaveOverflow.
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
	// A reader maps the overflow even if the process is short of mappings, so in that case it
	// unmaps it as soon as it can.
	if mappingsShort() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.overflow.unmap()
	}
}

// consume counts n more bytes as read.
func (c *conn) consume(n int) {
	r := &c.in
	r.leaveOverflow()
	r.head.advance(n, r.head.small == r.tail.small)
	c.publishHead()
}

// publishHead tells the peer how far we have read, and wakes its writer if that has made enough room.
func (c *conn) publishHead() {
	c.own.head.Store(c.in.head.pack())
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

// fill loads and checks the peer's tail, unless want bytes are already known to be unread. It
// returns the end of the stream only when no unread byte is left.
func (c *conn) fill(want int) error {
	r := &c.in
	known := r.tail.minus(r.head)
	if r.err != nil || int(known.small+known.large) >= want {
		return r.err
	}
	tail, end := c.incoming()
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

// incoming returns how far the reader may read, and what follows there, or nil if more may come.
func (c *conn) incoming() (tail position, end error) {
	status := c.peerStatus.Load() // Load this first: once the peer is gone, its state is final.
	if status >= peerAway {
		return c.beforeCutoff()
	}
	end = c.readEnd(status) // Load this before the tail, so that no byte ahead of the end is missed.
	return unpack(c.peer.tail.Load()), end
}

// readEnd returns what follows the peer's bytes, or nil if more may come.
func (c *conn) readEnd(status uint32) error {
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
	if r.head != r.tail || r.err != nil {
		return true
	}
	tail, end := c.incoming()
	return tail != r.head || end != nil
}

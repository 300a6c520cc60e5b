package shm

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A writer that never sleeps would not notice its peer's death, so from time to time it asks
// the socket, which costs a system call.
const (
	// shortSilence is how long the peer may leave bytes unread, and take none, before the writer
	// asks. One system call in this time is a negligible cost, and a live reader seldom causes it.
	shortSilence = time.Millisecond
	// longSilence is the pause between writes after which the writer asks in any case, so that an
	// occasional write to a dead peer fails at once. Steady traffic has shorter pauses.
	longSilence = 20 * time.Millisecond
	// In a burst only every clockStride-th write reads the clock, which costs about as much as a
	// small write. It does so once its bytes are on their way. A longer stride would let more
	// writes pass before a death is noticed.
	clockStride = 4
)

// The reader has had each cache line of a ring, and publishing waits until the lines just
// written have come back from it. So a small write ends by fetching lines for the next ones,
// several at a time so that it waits only once.
const (
	cacheLine  = 64
	fetchAhead = 8 * cacheLine
)

// minChunk is the least that is worth publishing by itself, in the middle of a write.
const minChunk = 4 << 10

// wakeAfter is how much of a long write is copied before a sleeping reader is woken. The reader often
// wakes on the writer's processor, and would then take it, and sleep again, for each chunk.
const wakeAfter = largeSize / 2

// A writer is the sending half of a conn.
type writer struct {
	// mu keeps the sweep from freeing memory as it is being written. It guards the
	// fields of this group, though the writing side may read tail and base without it.
	mu sync.Mutex
	rings
	tail      position // ours; the header has a copy, which the peer could overwrite
	lent      int      // how many bytes Reserve has lent
	open      []byte   // room at the tail that is known to be free and to have memory
	openLarge bool     // open is in the large ring
	fetched   int      // about how many bytes of open are in our cache
	pages

	head position // the peer's, when last checked
	err  error
	// overflowLeft is how many more blocks of the overflow may be started.
	overflowLeft int
	writeBuffer  atomic.Uint32 // from SetWriteBuffer, or 0

	bulk    bool   // the caller filled much of the last loan, so the next is a large one
	ownHead uint64 // our reader's head when answering last loaded it

	skip        int           // how many more writes need no checkPeer
	checked     time.Duration // when checkPeer last loaded the peer's head, on realtime's clock
	checkedHead position      // what it found

	creditStalls, memoryStalls atomic.Uint64
	gauges                     *conntable.Gauges // under mu
}

// Write implements transport.Stream.
func (c *conn) Write(p []byte) (int, error) {
	w, n := &c.out, 0
	if w.skip <= 0 || !c.mayWrite() {
		if err := c.beginWrite(); err != nil {
			return 0, c.unlessPaused(err)
		}
	}
	w.mu.Lock()
	if len(p) < 2*minChunk && len(p) <= len(w.open) {
		before := w.tail
		n = copy(w.open, p)
		c.publish(n)
		c.wakeReader(before)
	} else {
		n = c.writeChunks(p)
	}
	if n < fetchAhead && len(w.open) > 0 {
		w.fetchLines(n)
	} else if n < 2*minChunk && len(w.open) > 0 && c.answering() {
		w.fetch(n) // There is time for that while the peer works, and the next message may well be as long.
	}
	w.mu.Unlock()
	if w.skip--; w.skip == 0 && realtime.Now()-w.checked < shortSilence {
		w.skip = clockStride
	}
	return n, w.err
}

// writeChunks is Write for bytes that need more room, or more than one chunk. The caller holds the writer's lock.
func (c *conn) writeChunks(p []byte) (n int) {
	w := &c.out
	answering, announced := len(p) >= 2*minChunk && c.answering(), w.tail
	for n < len(p) {
		want := min(len(p)-n, chunkSize)
		size := want
		if answering {
			size = min(answerChunk(len(p)-n), want)
		}
		if size > len(w.open) {
			if c.findRoom(uint32(want)); len(w.open) == 0 {
				break
			}
		}
		k := copy(w.open, p[n:n+size])
		c.publish(k)
		if n += k; n >= wakeAfter {
			c.wakeReader(announced)
			announced = w.tail
		}
	}
	if announced != w.tail {
		c.wakeReader(announced)
	}
	return n
}

// answering reports whether we have read since it was last called. The write is then a request or an
// answer, for which the peer is waiting. In a one-way stream the reader is busy anyway.
func (c *conn) answering() bool {
	was := c.out.ownHead
	c.out.ownHead = c.own.head.Load()
	return c.out.ownHead != was
}

// answerChunk returns how much of the rest of an answer to publish next. Nothing overlaps the
// reader's copy of the last chunk, so the chunks halve.
func answerChunk(rest int) int { return max(rest/2&^(minChunk-1), minChunk) }

// fetchLines stores to the first cache lines of the open room, after a write of n bytes. The
// very first is never left out, since the reader's processor tends to prefetch it.
func (w *writer) fetchLines(n int) {
	w.open[0] = 0
	if w.fetched -= n; w.fetched <= 0 {
		w.fetch(fetchAhead)
	}
}

// fetch stores to each cache line of the first n bytes of the open room.
func (w *writer) fetch(n int) {
	w.fetched = min(n, len(w.open))
	for i := 0; i < w.fetched; i += cacheLine {
		w.open[i] = 0
	}
}

// Reserve implements transport.Stream.
func (c *conn) Reserve() ([]byte, error) {
	if err := c.beginWrite(); err != nil {
		return nil, c.unlessPaused(err)
	}
	w := &c.out
	w.skip--
	want := uint32(smallSize / 2)
	if w.bulk {
		want = maxLoan
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	c.findRoom(want)
	w.lent = min(len(w.open), int(want))
	return w.open[:w.lent:w.lent], w.err
}

// Commit implements transport.Stream.
func (c *conn) Commit(n int) error {
	w := &c.out
	lent := w.lent
	if c.closed && lent > 0 {
		defer c.release()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lent = 0; c.closed || n == 0 {
		return nil
	}
	// The loan may have been out for a long time. A pause does not hold its bytes back, since
	// the caller had them before it began.
	if err := c.writeErr(); err != nil && !errors.Is(err, errPaused) {
		return err
	}
	w.bulk = n >= min(lent, smallSize/2)
	before := w.tail
	c.publish(n)
	c.wakeReader(before)
	return nil
}

// CloseWrite implements transport.Stream.
func (c *conn) CloseWrite() error {
	if err := c.failure(c.peerStatus.Load()); err != nil {
		return err
	}
	if c.out.err == nil {
		c.out.err = unix.EPIPE
	}
	raceRelease()
	c.own.state.Or(stateEnded)
	c.ringDoorbell(transport.In, c.out.tail.pack())
	return nil
}

// loadHead updates our copy of the peer's head. If the value is impossible, it fails the connection
// and reports false.
func (c *conn) loadHead() bool {
	w := &c.out
	head := unpack(c.peer.head.Load())
	if !w.tail.minus(head).within(w.tail.minus(w.head)) {
		w.err = c.corrupt()
		return false
	}
	w.head = head
	return true
}

// publish makes the first n bytes of the open room visible to the peer. The caller must then call wakeReader.
func (c *conn) publish(n int) {
	w := &c.out
	w.tail.advance(n, w.openLarge)
	w.open = w.open[n:]
	raceRelease()
	c.own.tail.Store(w.tail.pack())
}

// wakeReader wakes the peer's reader, if it is asleep, for the bytes that follow before.
func (c *conn) wakeReader(before position) {
	if c.peer.asleep[transport.In].Load() != 0 {
		c.ringDoorbell(transport.In, before.pack())
	}
}

func (c *conn) beginWrite() error {
	if c.out.skip <= 0 && c.out.err == nil {
		c.checkPeer()
	}
	return c.writeErr()
}

// checkPeer asks the socket whether the peer is alive, if shortSilence or longSilence calls
// for it.
func (c *conn) checkPeer() {
	w := &c.out
	now := realtime.Now()
	silence := now - w.checked
	if silence < shortSilence {
		w.skip = clockStride
		return
	}
	w.skip = 0
	if !c.loadHead() {
		return
	}
	stuck := w.head == w.checkedHead && w.head != w.tail
	w.checked, w.checkedHead = now, w.head
	if silence >= longSilence {
		c.route.catchUp()
	}
	if (stuck || silence >= longSilence) && hungUp(c.fd) {
		c.peerGone(w.tail.pack())
	}
}

// mayWrite reports whether writeErr would return nil. It is short enough to be inlined.
func (c *conn) mayWrite() bool {
	return c.out.err == nil && c.peerStatus.Load()|c.peer.state.Load()&(stateClosed|stateReset) == 0
}

// writeErr returns the reason why nothing more can be written, or errPaused, or nil.
func (c *conn) writeErr() error {
	w := &c.out
	status := c.peerStatus.Load()
	state := c.peer.state.Load() & (stateClosed | stateReset)
	switch {
	case w.err != nil || status|state == 0:
	case status == peerAway:
		return errPaused
	case c.failure(status) != nil:
		w.err = c.failure(status)
	case state == stateClosed || state == 0 && status == peerExited:
		w.err = transport.ErrPeerClosed
	default:
		w.err = unix.ECONNRESET
	}
	return w.err
}

package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A writer that never waits has to ask the socket whether the peer lives. It
// does so after shortSilence in which the peer left bytes unread and took none,
// or after longSilence without a write. In a burst, only every clockStride-th
// write reads the clock.
const (
	shortSilence = time.Millisecond
	longSilence  = 20 * time.Millisecond
	clockStride  = 4
)

type writer struct {
	// mu keeps the sweep from freeing memory as it is being written. It guards the
	// fields of this group, though the writing side may read tail and base without it.
	mu sync.Mutex
	rings
	tail      position // the truth; the mapping has a copy
	lent      int      // the length of the loan
	open      []byte   // room at the tail that is known to be free and to have memory
	openLarge bool     // which ring that is in
	pages

	head position // the peer's, when last checked
	err  error
	// overflowLeft is how many more blocks of the overflow may be started.
	overflowLeft int
	writeBuffer  atomic.Uint32 // from SetWriteBuffer, or 0

	bulk bool // the last loan was well used

	skip        int           // writes until the clock is read
	checked     time.Duration // on realtime's clock
	checkedHead position

	creditStalls, memoryStalls atomic.Uint64
}

// Write implements transport.Stream.
func (c *conn) Write(p []byte) (int, error) {
	if err := c.beginWrite(); err != nil {
		return 0, err
	}
	w, n := &c.out, 0
	w.mu.Lock()
	for n < len(p) {
		chunk := p[n:min(n+chunkSize, len(p))]
		if len(chunk) > len(w.open) {
			if c.findRoom(uint32(len(chunk))); len(w.open) == 0 {
				break
			}
		}
		k := copy(w.open, chunk)
		c.publish(k)
		n += k
	}
	w.mu.Unlock()
	return n, w.err
}

// Reserve implements transport.Stream.
func (c *conn) Reserve() ([]byte, error) {
	if err := c.beginWrite(); err != nil {
		return nil, err
	}
	w := &c.out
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
	// The loan may have been out for a long time.
	if err := c.writeErr(); err != nil {
		return err
	}
	w.bulk = n >= min(lent, smallSize/2)
	c.publish(n)
	return nil
}

// CloseWrite implements transport.Stream.
func (c *conn) CloseWrite() error {
	if c.peerStatus.Load() == peerCorrupt {
		return errCorrupt
	}
	if c.out.err == nil {
		c.out.err = unix.EPIPE
	}
	raceRelease()
	c.own.state.Or(stateEnded)
	c.ringDoorbell(transport.In, c.out.tail.pack())
	return nil
}

// loadHead reports whether the peer's head is a possible one.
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

// publish passes on the first n bytes of the open room.
func (c *conn) publish(n int) {
	w := &c.out
	before := w.tail
	w.tail.advance(n, w.openLarge)
	w.open = w.open[n:]
	raceRelease()
	c.own.tail.Store(w.tail.pack())
	if c.peer.asleep[transport.In].Load() != 0 {
		c.ringDoorbell(transport.In, before.pack())
	}
}

func (c *conn) beginWrite() error {
	if c.out.skip--; c.out.skip < 0 && c.out.err == nil {
		c.checkPeer()
	}
	return c.writeErr()
}

func (c *conn) checkPeer() {
	w := &c.out
	now := realtime.Now()
	silence := now - w.checked
	if silence < shortSilence {
		w.skip = clockStride - 1
		return
	}
	w.skip = 0
	if !c.loadHead() {
		return
	}
	stuck := w.head == w.checkedHead && w.head != w.tail
	w.checked, w.checkedHead = now, w.head
	if (stuck || silence >= longSilence) && hungUp(c.fd) {
		c.peerGone(w.tail.pack())
	}
}

func (c *conn) writeErr() error {
	w := &c.out
	status := c.peerStatus.Load()
	state := c.peer.state.Load() & (stateClosed | stateReset)
	switch {
	case w.err != nil || status|state == 0:
	case status == peerCorrupt:
		w.err = errCorrupt
	case state == stateClosed || state == 0 && status == peerExited:
		w.err = transport.ErrPeerClosed
	default:
		w.err = unix.ECONNRESET
	}
	return w.err
}

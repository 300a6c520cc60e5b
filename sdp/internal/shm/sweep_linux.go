package shm

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The sweep gives back the memory that connections no longer need. It runs from one
// timer, and only while some connection is watched. A connection has itself watched
// when it takes memory, and is dropped once it is quiet and has none to give.
const (
	// A block keeps its memory for one or two of these after it was last used.
	sweepInterval = time.Second
	// quietSweeps is how many pass without traffic before the rest goes too.
	quietSweeps = 3
	// earlySweepDelay is the wait for a sweep once a writer has been refused. It is at
	// least earlySweepFactor times what the last sweep took, which bounds their cost.
	earlySweepDelay  = 10 * time.Millisecond
	earlySweepFactor = 10
)

// sweepState is what the sweep knows of a connection. It is under the connection's lock.
type sweepState struct {
	tail, head uint64 // at the last sweep
	quiet      int    // sweeps since they last changed
	peerDead   bool
	orphaned   time.Duration // when Close left blocks unread
}

var sweeper sweepList

// A sweepList is the connections that are watched. Its running lock is taken before
// a connection's locks, and mu after them.
type sweepList struct {
	short atomic.Bool // the last sweep could not free enough

	running sync.Mutex // held throughout a sweep
	aged    time.Duration

	mu      sync.Mutex
	watched map[*conn]struct{}
	timer   *realtime.Timer
	due     time.Duration // when the timer goes off; 0 if it won't
	took    time.Duration
}

// memoryShort reports whether unread bytes have taken so much of the account that
// a new connection would be better off on TCP.
func memoryShort() bool { return sweeper.short.Load() && !hasMemoryFor(assumedBuffer, blockSize) }

func (c *conn) watch() {
	if !c.watched.Load() {
		sweeper.add(c)
	}
}

func (s *sweepList) add(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watched == nil {
		s.watched = map[*conn]struct{}{}
	}
	s.watched[c] = struct{}{}
	c.watched.Store(true)
	s.schedule(sweepInterval)
}

func (s *sweepList) remove(c *conn) {
	if !c.watched.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c.watched.Store(false)
	if delete(s.watched, c); len(s.watched) == 0 {
		s.watched = nil // a map never shrinks
	}
}

func (s *sweepList) scheduleSoon() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.schedule(max(earlySweepDelay, earlySweepFactor*s.took))
}

// schedule makes sure of a sweep within d. It needs the lock.
func (s *sweepList) schedule(d time.Duration) {
	due := realtime.Now() + d
	switch {
	case s.due != 0 && s.due <= due:
		return
	case s.timer == nil:
		s.timer = realtime.AfterFunc(d, s.run)
	default:
		s.timer.Reset(d)
	}
	s.due = due
}

func (s *sweepList) run() {
	s.running.Lock()
	defer s.running.Unlock()
	start := realtime.Now()
	ageing := start-s.aged >= sweepInterval
	if ageing {
		s.aged = start
	}
	s.mu.Lock()
	s.due = 0
	conns := slices.Collect(maps.Keys(s.watched))
	s.mu.Unlock()

	s.sweep(conns, ageing)

	s.mu.Lock()
	defer s.mu.Unlock()
	end := realtime.Now()
	if s.took = end - start; len(s.watched) > 0 || orphans.count.Load() > 0 {
		s.schedule(s.aged + sweepInterval - end)
	}
}

// sweep frees what the connections can spare, and then has refused writers try
// again. ageing is false for a hurried sweep, which says nothing of who is idle.
func (s *sweepList) sweep(conns []*conn, ageing bool) {
	orphans.review(int(orphans.count.Load()))
	scarce := !hasMemoryFor(assumedBuffer, blockSize)
	for _, c := range conns {
		c.whileOpen(func() { c.trim(ageing, scarce) })
	}
	s.short.Store(!hasMemoryFor(assumedBuffer, blockSize))
	for _, c := range conns {
		c.whileOpen(c.retryIfRefused)
	}
}

// trim frees the blocks that have lain unused, or if memory is scarce all that
// hold no unread byte. A connection that has been quiet for long gives up the rest.
func (c *conn) trim(ageing, scarce bool) {
	st := &c.sweep
	if ageing {
		tail, head := c.own.tail.Load(), c.own.head.Load()
		if st.quiet++; tail != st.tail || head != st.head {
			st.tail, st.head, st.quiet = tail, head, 0
		}
		st.peerDead = st.peerDead || st.quiet > 0 && hungUp(c.fd)
	}
	if c.trimWriter(ageing, scarce) {
		st.quiet = 0
		c.drainIdleDoorbells()
		c.trimReader()
	} else if ageing {
		c.in.unmapIfUnused()
	}
}

// trimWriter reports whether the connection is idle, and is no longer watched.
func (c *conn) trimWriter(ageing, scarce bool) bool {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lent > 0 {
		return false
	}
	spare := c.unreadBlocks().complement()
	if !scarce {
		spare = spare.without(w.recent)
	}
	w.freeBlocks(spare)
	if ageing {
		w.recent = blockSet{}
	}
	// Nothing will tell us when the peer has read our blocks, or when a refused writer
	// can have memory, so in those cases the watch goes on however quiet it is.
	if c.sweep.quiet < quietSweeps || w.held > 0 && !c.peerReadsNoMore() || w.refused || w.smallRefused {
		return false
	}
	if w.smallPopulated && c.peer.head.Load() == w.tail.pack() {
		w.freeSmall(c.mem)
	}
	sweeper.remove(c) // from here on, traffic has it watched again
	return true
}

func (c *conn) peerReadsNoMore() bool {
	return c.sweep.peerDead || c.peer.state.Load()&stateClosed != 0
}

// unreadBlocks returns the blocks that the peer may yet look at.
func (c *conn) unreadBlocks() blockSet {
	w := &c.out
	unread := w.tail.large - unpack(c.peer.head.Load()).large
	if unread > c.version.capacity() {
		return w.populated // the writer will find that the peer lies
	}
	head := w.tail.large - unread
	if c.peerReadsNoMore() {
		unread = min(unread, maxLoan) // a loan outlives Close
	}
	return w.blocksBetween(head, head+unread)
}

// unmapIfUnused drops the overflow's mapping if no read has needed it since the last sweep.
func (r *reader) unmapIfUnused() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.entered && !r.inOverflow.Load() {
		r.overflow.unmap()
	}
	r.entered = false
}

// trimReader frees what an idle connection's reading side can do without.
func (c *conn) trimReader() {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inOverflow.Load() {
		c.watch()
		return
	}
	// A writer that is gone can't free its blocks.
	if head := c.own.head.Load(); c.sweep.peerDead && c.peer.tail.Load() == head && c.peer.state.Load()&stateWriting == 0 {
		_ = punch(r.large) // the pages go at Close in any case
		if r.overflowed && r.overflow.mapIn() == nil {
			_ = punch(r.overflow.blocks())
		}
	}
	r.overflow.unmap()
}

// retryIfRefused lets a writer ask for memory again, unless that would only wake it in vain.
func (c *conn) retryIfRefused() {
	w := &c.out
	waiting := c.own.asleep[transport.Out].Load() != 0
	w.mu.Lock()
	retry := w.smallRefused || w.refused && (!waiting || hasMemoryFor(w.held, blockSize))
	if retry {
		w.refused, w.smallRefused = false, false
	}
	w.mu.Unlock()
	if retry {
		c.Wake(transport.Out)
	}
}

package shm

import (
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The sweep frees the memory that connections no longer need. It runs from one timer, and
// only while there is an orphan or a watched connection. A connection calls watch when it
// takes memory, and the sweep stops watching it once it is idle and has none left to free.
const (
	// sweepInterval is the time between regular sweeps. A block keeps its memory for one or
	// two intervals after its last use, so that a connection with regular bursts does not
	// pay for new pages each time, and the timer costs next to nothing.
	sweepInterval = time.Second
	// quietSweeps is how many sweeps must see no traffic before the small ring is freed too.
	// That gains only a page or two, so it waits until all the blocks have gone.
	quietSweeps = 3
	// earlySweepDelay is the wait for an extra sweep after a writer has been refused memory.
	// It is short because that writer is slowed, and not zero so that one sweep serves many.
	earlySweepDelay = 10 * time.Millisecond
	// The wait is also at least earlySweepFactor times as long as the last sweep took,
	// which limits sweeping to a tenth of one processor.
	earlySweepFactor = 10
)

// sweepState is what the sweep knows of a connection. The connection's lock guards it.
type sweepState struct {
	tail, head uint64 // at the last sweep
	quiet      int    // sweeps since they last changed
	peerDead   bool
	orphaned   time.Duration // when Close left blocks unread
}

var sweeper sweepList

// A sweepList holds the connections that the sweep visits. Its running lock is taken before a
// connection's locks, and mu after them.
type sweepList struct {
	short atomic.Bool // the last sweep could not free enough

	running sync.Mutex    // held throughout a sweep
	aged    time.Duration // when the last regular sweep started

	mu      sync.Mutex
	watched map[*conn]struct{}
	orphans []*conn // in the order in which they will be checked
	alarm
	took time.Duration // how long the last sweep ran
}

// memoryShort reports whether unread bytes have taken so much of the account that
// a new connection would be better off on TCP.
func memoryShort() bool { return sweeper.short.Load() && !hasMemoryFor(assumedBuffer, blockSize) }

// watch has the sweep visit the connection until it is idle.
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
		s.watched = nil // A map never shrinks, so drop it.
	}
}

// scheduleSoon asks for an early sweep, on behalf of a writer that has been refused memory.
func (s *sweepList) scheduleSoon() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.schedule(max(earlySweepDelay, earlySweepFactor*s.took))
}

// schedule makes sure of a sweep within d. The caller holds mu.
func (s *sweepList) schedule(d time.Duration) {
	if s.expire == nil {
		s.expire = s.run
	}
	s.setBy(realtime.Now() + d)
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
	if s.took = end - start; len(s.watched) > 0 || len(s.orphans) > 0 {
		s.schedule(s.aged + sweepInterval - end)
	}
}

// sweep frees what the connections can spare, and then lets the writers that were refused
// memory try again. ageing is false for an early sweep, which comes too soon after the last to
// tell which connections and blocks are idle.
func (s *sweepList) sweep(conns []*conn, ageing bool) {
	s.reviewOrphans(math.MaxInt)
	scarce := !hasMemoryFor(assumedBuffer, blockSize)
	for _, c := range conns {
		c.whileOpen(func() { c.trim(ageing, scarce) })
	}
	s.short.Store(!hasMemoryFor(assumedBuffer, blockSize))
	for _, c := range conns {
		c.whileOpen(c.retryIfRefused)
	}
}

// trim frees the blocks that have not been used lately or, if memory is scarce, all that hold
// no unread byte. An idle connection also gives up its small ring, its unread doorbells and
// its mapping of the peer's overflow.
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

// trimWriter frees the writer's spare memory. If the connection is idle, it stops watching it
// and reports true.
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
	sweeper.remove(c) // Whatever next takes memory calls watch again.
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
		return w.populated // The peer's head is impossible, which loadHead will report.
	}
	head := w.tail.large - unread
	if c.peerReadsNoMore() {
		unread = min(unread, maxLoan) // The peer may still hold a loan from Peek, which outlives its Close.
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
		_ = punch(r.large) // If this fails, Close frees the pages.
		if r.overflowed && r.overflow.mapIn() == nil {
			_ = punch(r.overflow.blocks())
		}
	}
	r.overflow.unmap()
}

// retryIfRefused lets a writer that was refused memory ask again. A sleeping writer is woken
// only if the account now has a block for it.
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

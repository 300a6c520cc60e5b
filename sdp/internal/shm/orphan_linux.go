package shm

import (
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// An orphan, as in TCP, is a closed connection whose bytes are still unread. Its blocks
// stay charged to the account, or else a server that gives up on stalled clients could
// fill the host's memory in seconds. It keeps its mapping, to see the peer's progress,
// but no descriptor.
const (
	// orphanTimeout limits an orphan's life, because without a socket it can't see its peer
	// die. The bytes stay readable afterwards, but only the check for free memory in package
	// limits counts them. The value is the default of Linux's tcp_fin_timeout.
	orphanTimeout = time.Minute
	// orphansPerClose is how many orphans each Close checks. That is more than it can add,
	// so a server that writes and closes at a high rate doesn't pile them up between sweeps.
	orphansPerClose = 2
)

// free releases the memory of a closed connection once no loan is outstanding.
func (c *conn) free() {
	c.in.overflow.unmap()
	sweeper.reviewOrphans(orphansPerClose)
	c.sweep.orphaned = realtime.Now()
	sweeper.freeOrQueue(c)
}

// freeOrQueue frees a closed connection, or puts it at the back of the queue of orphans.
func (s *sweepList) freeOrQueue(c *conn) {
	if !c.freeIfRead() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.orphans = append(s.orphans, c)
		s.schedule(sweepInterval)
	}
}

// reviewOrphans checks the first n orphans, or all if there are fewer, and frees those that it can.
func (s *sweepList) reviewOrphans(n int) {
	s.mu.Lock()
	first := slices.Clone(s.orphans[:min(n, len(s.orphans))])
	clear(s.orphans[:len(first)])
	s.orphans = s.orphans[len(first):]
	s.mu.Unlock()
	for _, c := range first {
		s.freeOrQueue(c)
	}
}

// freeIfRead frees the blocks that the peer has read. If none is left, or the orphan has timed
// out, it gives up the mapping and reports true.
func (c *conn) freeIfRead() bool {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.held > 0 && !c.peerReadsNoMore() {
		w.freeBlocks(c.unreadBlocks().complement())
		if w.held > 0 && realtime.Now()-c.sweep.orphaned < orphanTimeout {
			return false
		}
	}
	limits.Memory.Return(w.held)
	w.held = 0
	w.overflow.unmap()
	if !c.keepMemory() {
		c.mem.unmap()
	}
	return true
}

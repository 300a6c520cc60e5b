package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// An orphan, as in TCP, is a closed connection whose bytes are still unread. Its
// blocks stay on the account, or else a server that gives up on stalled clients
// could fill the host's memory in seconds. It keeps its mapping, to see the peer's
// progress, but no descriptor.
const (
	// orphanTimeout ends that, since an orphan can't see its peer die. The bytes
	// stay readable, and from then on only the check for free memory in package limits
	// counts them. Linux waits as long for an orphan's peer to close.
	orphanTimeout = time.Minute
	// Each Close looks at this many orphans, so that a server which writes and
	// closes at a high rate doesn't pile them up between sweeps.
	orphansPerClose = 2
)

var orphans orphanQueue

type orphanQueue struct {
	count atomic.Int64

	mu    sync.Mutex
	conns []*conn // the next to be looked at comes first
}

// free gives back the memory of a closed connection on which no loan is out.
func (c *conn) free() {
	c.in.overflow.unmap()
	orphans.review(orphansPerClose)
	c.sweep.orphaned = realtime.Now()
	if !c.freeIfRead() {
		orphans.count.Add(1)
		orphans.push(c)
		sweeper.mu.Lock()
		defer sweeper.mu.Unlock()
		sweeper.schedule(sweepInterval)
	}
}

// freeIfRead frees the blocks that have been read, and reports whether that let it free everything.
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
	limits.ReturnMemory(w.held)
	w.held = 0
	w.overflow.unmap()
	c.mem.unmap()
	return true
}

// review looks at up to n orphans, and frees those that it can.
func (q *orphanQueue) review(n int) {
	for range min(n, int(q.count.Load())) {
		switch c := q.pop(); {
		case c == nil:
			return
		case c.freeIfRead():
			q.count.Add(-1)
		default:
			q.push(c)
		}
	}
}

func (q *orphanQueue) push(c *conn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.conns = append(q.conns, c)
}

func (q *orphanQueue) pop() (c *conn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.conns) > 0 {
		c, q.conns[0], q.conns = q.conns[0], nil, q.conns[1:]
	}
	return c
}

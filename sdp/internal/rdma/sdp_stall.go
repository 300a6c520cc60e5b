package rdma

import (
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A device takes about 4 s to give up on a dead link, and never gives up on one that loses
// packets. So while a send is outstanding, a timer watches for send completions. The peer's
// messages would not do: a stopped peer sends none, and they may get through while ours don't.
//
// A tick that has seen no completion adds stalledTick to a score, and any other takes 1 off.
// A path that is dead reaches maxScore in six ticks. With one tick before that to ask for a
// completion, that leaves one for the move. A path that is stalled for more than a fifth of
// the time gets there in the end.
const (
	ticksPerStall = 8
	stalledTick   = 4
	maxScore      = (ticksPerStall - 2) * stalledTick
)

var errStalled = fmt.Errorf("%w: sends over RDMA have stalled", syscall.ETIMEDOUT)

type stallWatch struct {
	interval time.Duration // 0 if the connection is not watched
	active   func()
	timer    *realtime.Timer
	armed    bool // the next post must start the timer
	score    int

	// These say what has happened since the last tick.
	awaited   bool // it left a completion due
	completed bool // a send did
	received  bool
	accepted  uint64 // the count of accepted bytes at that tick
}

func (c *sdpConn) watchForStalls(stall time.Duration, active func()) {
	c.watch = stallWatch{interval: stall / ticksPerStall, active: active, armed: true, accepted: c.out.accepted}
	if !c.m.Settled() {
		c.startWatch()
	}
}

// watchSends comes before each post.
func (c *sdpConn) watchSends() {
	if c.watch.armed {
		c.startWatch()
	}
}

func (c *sdpConn) startWatch() {
	w := &c.watch
	if w.armed, w.awaited = false, false; w.timer == nil {
		w.timer = realtime.AfterFunc(w.interval, c.onWatchTick)
	} else {
		w.timer.Reset(w.interval)
	}
}

func (c *sdpConn) onWatchTick() {
	var active bool
	c.ep.Do(func() {
		// Poll first, since it may be our own process that was held up.
		if c.ep.Poll(); c.ep.Err() == nil {
			active = c.watchTick()
		}
	})
	if active {
		c.watch.active()
	}
}

// stalled scores a tick, and reports whether the path must be left.
func (w *stallWatch) stalled() bool {
	if !w.awaited || w.completed {
		w.score = max(w.score-1, 0)
	} else {
		w.score += stalledTick
	}
	return w.score >= maxScore
}

// watchTick reports whether the program's bytes have been getting through.
func (c *sdpConn) watchTick() (active bool) {
	w := &c.watch
	if w.stalled() {
		c.stopped = true
		c.ep.Stop(errStalled)
		return false
	}
	writing, heard := w.accepted != c.out.accepted, w.completed || w.received
	active = writing && heard

	// A peer that has gone quiet would leave large buffers with us for good. One that is stopped
	// can't answer, and must not hold up a writer that still has credit.
	if !heard && c.out.needBuffer && !c.mem.Confined() {
		for class := range sdpwire.Class(sdpwire.Classes) {
			c.evict(class)
		}
	}
	holding := c.kept.holdsGrowth()
	if holding && !writing && !c.kept.asking {
		c.ask(true)
	}
	c.ep.Advance()
	// Credit comes back at once unless the peer is stopped, so its update may have been lost.
	unsure := !c.m.Settled() || c.m.DataCredit() <= 0
	if unsure && c.ep.Err() == nil {
		c.ep.Check(c.Probe())
	}

	mayGoQuiet := holding && (writing || heard)
	if w.armed = !unsure && !mayGoQuiet; w.armed {
		c.forgetAcknowledged()
		c.kept.trim()
	} else {
		w.timer.Reset(w.interval)
	}
	w.awaited, w.completed, w.received, w.accepted = c.m.InFlight(), false, false, c.out.accepted
	return active
}

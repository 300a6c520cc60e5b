package rdma

import (
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
)

// A window is a promise to hold that many unread bytes, and can't be taken back.
// Whatever exceeds ownWindow is therefore charged to the account before it is
// granted. There are two reasons to grant more:
//
//   - Unread bytes are piling up. The window then stays ahead of them, up to the
//     machine's capacity, and the charge comes back as they are read.
//   - The connection is busy, and a small window would slow it down. That charge
//     comes back only as the peer uses the room, which an idle peer never does.
//
// Outside a memory limit, an empty window costs nothing and idle peers must not use up
// the account. So there a program that keeps up has the usual window free of charge.
const (
	ownWindow  = 8 << 10
	windowStep = ownWindow / 2
	// busyConns is how many connections can have the largest window for speed.
	busyConns = 8
	// freeAfter is how many bytes a connection must carry to get the free window. That
	// takes an update, which a single short request is spared.
	freeAfter = ownWindow / 4
)

// Once growAfter bytes have piled up, the receives grow as if the program were reading,
// since megabytes take too long in the smallest. They stop at pileClass, which pins a
// fifth of what the largest does, and shrink again when the writer stalls.
const (
	growAfter = 32 << 10
	pileClass = sdpwire.Class(2)
)

// The largest receives pin 5 MiB, and gain only on a link that can hold megabytes. So they are
// for a connection that gets fastAfter bytes between two ticks, which is 1 Gb/s at the usual interval.
const fastAfter = 256 << 20

// A window holds the state of that policy for one connection.
type window struct {
	arrived   int64 // bytes since the last tick
	wasFast   bool  // they came to fastAfter before the last tick
	nextRaise int64 // the value of arrived at which to try for a larger forSpeed
	forSpeed  int64 // how much is granted beyond ownWindow because the connection is busy
	free      bool  // the usual window needs no charge while the program keeps up
	usual     bool  // it has that window now, and no charge
	refused   bool  // unread bytes call for more than the account had
}

// fitWindow limits the window to what can be charged to the account. It has nothing to do while
// the window is the usual one and no bytes are unread.
func (c *sdpConn) fitWindow() {
	w, unread, usual, spilled := &c.window, c.m.Unread(), c.m.UsualWindow(), c.in.overflow.Len() > 0
	// With the last quarter of its window unread, the peer may be waiting for more.
	if w.usual = w.free && !spilled && unread < usual-usual/4; w.usual {
		w.refused = false
		c.m.SetWindow(0)
		if c.mem.Charge() > 0 { // which spares steady traffic the call
			c.mem.LowerCharge(0)
		}
		return
	}
	if spilled && unread >= growAfter {
		if c.m.GrowRecvs(pileClass); c.m.NeedsLargeRecvs() {
			c.holdLargeRecvs()
		}
	}
	c.raiseForSpeed()

	most := max(int64(c.m.Capacity())-ownWindow, 0)
	piled := min(int64(unread/windowStep*windowStep), most)
	extra := max(piled, w.forSpeed)
	if spilled {
		extra = piled + w.forSpeed
	}
	extra, w.refused = min(extra, most), false
	if !c.mem.RaiseCharge(extra, mem.Needed) {
		w.refused = !c.mem.RaiseCharge(piled, mem.Needed)
		extra = c.mem.Charge()
		c.setHolding(true) // so that each tick tries again
	}
	size := ownWindow + int(extra)
	if w.free && !w.refused {
		size = max(size, usual)
		if usual == c.m.Capacity() {
			size = 0 // the program has fixed the window, so there are no steps to announce
		}
	}
	c.m.SetWindow(size)
	c.mem.LowerCharge(max(extra, int64(c.m.Granted())-ownWindow))
}

// raiseForSpeed tries for more room each time that the traffic in large messages has doubled.
func (c *sdpConn) raiseForSpeed() {
	w := &c.window
	if !c.m.NeedsLargeRecvs() || w.arrived < max(w.nextRaise, ownWindow) {
		return
	}
	w.nextRaise = 2 * w.arrived
	wish := min(2*w.arrived, int64(c.m.UsualWindow())-ownWindow, c.mem.Portion(mem.Speculative)/busyConns)
	if wish > w.forSpeed && c.mem.RaiseCharge(wish, mem.Speculative) {
		w.forSpeed = wish
	}
}

// tick lowers the window to what traffic has needed since the last tick.
func (w *window) tick() {
	w.forSpeed = min(w.forSpeed, 2*w.arrived)
	w.wasFast, w.arrived, w.nextRaise = w.arrived >= fastAfter, 0, 0
}

// restart is for when the ticks start or stop. Without them arrived is no rate, so only a window's worth counts.
func (w *window) restart() {
	w.arrived, w.wasFast = min(w.arrived, int64(sdpwire.Standard.Capacity)), false
}

func (w *window) fast() bool { return w.wasFast || w.arrived >= fastAfter }

func (w *window) needsTicks() bool { return w.forSpeed > 0 || w.refused }

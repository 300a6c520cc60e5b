package rdma

import "github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"

// A window is a promise to hold that many unread bytes, and can't be taken back.
// In a confined process, whatever exceeds ownWindow is therefore charged to the
// account before it is granted. There are two reasons to grant more:
//
//   - Unread bytes are piling up. The window then stays just ahead of them, so
//     that the whole charge comes back once they are read.
//   - The connection is busy, and a small window would slow it down. That charge
//     comes back only as the peer uses the room, which an idle peer never does.
const (
	ownWindow  = 8 << 10
	windowStep = ownWindow / 2
	// busyConns is how many connections can have the largest window for speed.
	busyConns = 8
)

// A window holds the state of that policy for one connection.
type window struct {
	arrived   int64 // bytes since the last tick
	nextRaise int64 // the value of arrived at which to try for a larger forSpeed
	forSpeed  int64 // how much is granted beyond ownWindow because the connection is busy
	refused   bool  // unread bytes call for more than the account had
}

// fitWindow limits the window to what can be charged to the account.
func (c *sdpConn) fitWindow() {
	w, most := &c.window, max(int64(c.m.FullWindow())-ownWindow, 0)
	if c.m.NeedsLargeRecvs() && w.arrived >= max(w.nextRaise, ownWindow) {
		w.nextRaise = 2 * w.arrived
		wish := min(2*w.arrived, most, c.mem.Portion(mem.Speculative)/busyConns)
		if wish > w.forSpeed && c.mem.RaiseCharge(wish, mem.Speculative) {
			w.forSpeed = wish
		}
	}
	extra := min(max(w.forSpeed, int64(c.m.Unread()/windowStep*windowStep)), most)
	if w.refused = !c.mem.RaiseCharge(extra, mem.Needed); w.refused {
		extra = c.mem.Charge()
		c.setHolding(true) // so that each tick tries again
	}
	c.m.SetWindowLimit(ownWindow + int(extra))
	c.mem.LowerCharge(max(extra, int64(c.m.Granted())-ownWindow))
}

// tick lowers the window to what traffic has needed since the last tick.
func (w *window) tick() {
	w.forSpeed = min(w.forSpeed, 2*w.arrived)
	w.arrived, w.nextRaise = 0, 0
}

func (w *window) needsTicks() bool { return w.forSpeed > 0 || w.refused }

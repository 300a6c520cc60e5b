package companion

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// The search gives each end a few bytes to write and then an end of stream, and lets each path
// fail at any moment, at either end first. A byte's value is its offset.

const lastPath = 2

// A lane is one direction of a path. Its counts include the end of the stream, as one more byte.
type lane struct {
	start                        uint8 // the offset of its first byte
	accepted, arrived, confirmed uint8
	hasEnd                       bool // that is the last of those accepted
}

func (l lane) bytes(n uint8) pathBytes {
	if l.hasEnd && n == l.accepted {
		return pathBytes{uint64(n - 1), true}
	}
	return pathBytes{uint64(n), false}
}

// An end is what a stream does around its machine, with counts for its buffers.
type end struct {
	m       moves
	written uint8
	ended   bool
	endDue  bool
	kept    int8        // bytes to send again, until the companion takes over; else -1
	inbound fifo[frame] // on the companion
	lanes   [lastPath + 1]lane
}

type moveWorld struct {
	ends  [2]end // the dialler's, and the acceptor's
	tried uint32 // the last number that the dialler has used
	// dialling says that the request is on its way, and replied that the acceptor has taken the path.
	dialling, replied bool
}

type moveCase struct {
	bytes [2]uint8
	paths uint32
}

func (w *moveWorld) send(from int, f frame) { w.ends[1-from].inbound.push(f) }

func (w *moveWorld) sendLast(i, n int) {
	e := &w.ends[i]
	if n > 0 || e.endDue {
		w.announce(i)
	}
	if e.endDue {
		w.send(i, e.m.end())
		e.endDue = false
	}
	if n > 0 {
		w.send(i, e.m.data(n, n))
	}
}

func (w *moveWorld) announce(i int) {
	if f, ok := w.ends[i].m.announce(); ok {
		w.send(i, f)
	}
}

func (w *moveWorld) detach(i int) error {
	e := &w.ends[i]
	if !e.m.up {
		return nil
	}
	out, in := e.lanes[e.m.number], w.ends[1-i].lanes[e.m.number]
	accepted := out.bytes(out.accepted).count
	if e.m.sending {
		e.kept, e.endDue = int8(accepted-out.bytes(out.confirmed).count), out.hasEnd && out.confirmed < out.accepted
	}
	if e.m.moveCame && in.arrived > 0 && uint64(in.start) != e.m.received {
		return errors.New("a path's bytes are in the wrong place")
	}
	return e.m.leave(accepted, in.bytes(in.arrived))
}

func (w *moveWorld) moveToTCP(i int) {
	if e := &w.ends[i]; e.kept >= 0 {
		n := e.m.lacking(int(e.kept))
		e.kept = -1
		w.sendLast(i, n)
	}
}

func (w *moveWorld) moveToPath(i int) {
	e := &w.ends[i]
	if f, ok := e.m.move(); ok {
		e.lanes[e.m.number].start = e.written
		w.send(i, f)
	}
}

func (w *moveWorld) onFrame(i int) error {
	e := &w.ends[i]
	f := e.inbound.pop()
	if e.m.endsPath(f) {
		if err := w.detach(i); err != nil {
			return err
		}
	}
	early, before := e.m.early, e.m.received
	if err := e.m.apply(f); err != nil {
		return err
	}
	switch f.kind {
	case frameData:
		if repeated := e.m.arrived(int(f.count)); repeated < int(f.count) && f.offset+uint64(repeated) != before {
			return errors.New("a frame's bytes are in the wrong place")
		}
	case frameMove:
		if early.count > 0 && e.m.moveCame && uint64(w.ends[1-i].lanes[e.m.number].start) != before {
			return errors.New("a failed path's bytes are in the wrong place")
		}
		w.moveToPath(i)
	case frameLeave:
		w.moveToTCP(i)
	}
	return nil
}

func (w *moveWorld) offer(i int, number uint32) (taken bool, err error) {
	err = w.detach(i)
	if w.moveToTCP(i); !w.ends[i].m.mayAdopt(number) {
		return false, err
	}
	w.ends[i].m.adopt(number, i == 0)
	w.moveToPath(i)
	return true, err
}

// next offers all that can happen. It reports whether any of that is bound to.
func (c moveCase) next(w moveWorld, yield func(string, moveWorld)) (bound bool, failure error) {
	may := func(step string, possible bool, do func(w *moveWorld) error) bool {
		if possible {
			next := w
			if err := do(&next); err != nil {
				failure = fmt.Errorf("%w, when %s", err, step)
			}
			yield(step, next)
		}
		return possible
	}
	must := func(step string, possible bool, do func(w *moveWorld) error) {
		bound = may(step, possible, do) || bound
	}

	for i, name := range []string{"the dialler", "the acceptor"} {
		e, peer := &w.ends[i], &w.ends[1-i]
		n := e.m.number
		out, peerIsThere := e.lanes[n], peer.m.up && peer.m.number == n
		must(name+" writes", !e.ended && e.kept < 0, func(w *moveWorld) error {
			e := &w.ends[i]
			e.ended = e.written == c.bytes[i]
			switch l := &e.lanes[n]; {
			case e.m.sending:
				l.accepted, l.hasEnd = l.accepted+1, e.ended
			case e.ended:
				e.endDue = true
				w.sendLast(i, 0)
			default:
				e.m.sent++
				w.sendLast(i, 1)
			}
			if !e.ended {
				e.written++
			}
			return nil
		})
		must("a byte reaches the peer of "+name, e.m.up && peerIsThere && out.arrived < out.accepted, func(w *moveWorld) error {
			w.ends[i].lanes[n].arrived++
			return nil
		})
		may(name+" gets an acknowledgement", e.m.up && out.confirmed < out.arrived, func(w *moveWorld) error {
			w.ends[i].lanes[n].confirmed = out.arrived
			return nil
		})
		must(name+" reads a frame", e.inbound.n > 0, func(w *moveWorld) error { return w.onFrame(i) })
		// An end notices that the peer has left only if its own sends stall.
		fail := func(w *moveWorld) error { return w.detach(i) }
		may(name+" leaves", e.m.up, fail)
		must(name+" stalls", e.m.up && !peerIsThere && out.arrived < out.accepted, fail)
		must(name+" goes on over TCP", e.kept >= 0, func(w *moveWorld) error {
			w.moveToTCP(i)
			return nil
		})
		may(name+" says that it has left", e.kept < 0 && e.m.leaveDue, func(w *moveWorld) error {
			w.announce(i)
			return nil
		})
	}

	may("the dialler tries a path", !w.dialling && w.tried < c.paths && w.ends[0].m.mayAdopt(w.tried+1), func(w *moveWorld) error {
		w.tried, w.dialling = w.tried+1, true
		return nil
	})
	must("the request arrives", w.dialling && !w.replied, func(w *moveWorld) (err error) {
		w.replied, err = w.offer(1, w.tried)
		w.dialling = w.replied
		return err
	})
	must("the reply arrives", w.replied, func(w *moveWorld) error {
		w.dialling, w.replied = false, false
		_, err := w.offer(0, w.tried)
		return err
	})
	may("the handshake is lost", w.dialling, func(w *moveWorld) error {
		w.dialling, w.replied = false, false
		return nil
	})
	return bound, failure
}

// check makes sure that no end has a byte or an end of stream that it should not, and in
// a final state that each has the whole stream.
func (c moveCase) check(w moveWorld, final bool) error {
	for i, e := range w.ends {
		peer, has, ended := w.ends[1-i], e.m.received, e.m.complete()
		if l := peer.lanes[e.m.number]; e.m.following() {
			has, ended = has+l.bytes(l.arrived).count, ended || l.bytes(l.arrived).ended
		}
		switch {
		case has > uint64(peer.written):
			return errors.New("a byte was repeated")
		case ended && (!peer.ended || has != uint64(c.bytes[1-i])):
			return errors.New("a stream has ended early")
		case final && !ended:
			return errors.New("bytes or the end of a stream were lost")
		}
	}
	return nil
}

func TestEveryOrderOfMoves(t *testing.T) {
	cases := []moveCase{{[2]uint8{1, 1}, 1}, {[2]uint8{0, 0}, 2}}
	if testkit.Long() {
		cases = append(cases, moveCase{[2]uint8{2, 2}, 1}, moveCase{[2]uint8{1, 1}, 2})
	}
	for _, c := range cases {
		start := end{m: newMoves(), kept: -1}
		var movedBack, heldEarly bool
		states := search(t, moveWorld{ends: [2]end{start, start}}, func(w moveWorld, yield func(string, moveWorld)) error {
			bound, err := c.next(w, yield)
			d, a := &w.ends[0].m, &w.ends[1].m
			movedBack = movedBack || !bound && d.number == c.paths && d.following() && a.following()
			heldEarly = heldEarly || d.early != pathBytes{} || a.early != pathBytes{}
			return errors.Join(err, c.check(w, !bound))
		})
		t.Logf("%+v: %d states", c, states)
		assert.True(t, movedBack && heldEarly, "the search never got that far")
	}
}

package sdpwire

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

// tiny is the smallest geometry that the rules allow.
var tiny = Geometry{
	Payload:         [Classes]int{1, 2, 2, 2, 2},
	Depth:           [Classes]int{minBufs, minBufs + 1, minBufs + 1, minBufs + 1, minBufs + 1},
	Window:          [Classes]int{3, 4, 4, 4, 4},
	Capacity:        5,
	Slots:           4,
	SignalEvery:     2,
	CoalesceSlots:   2,
	CoalesceCredits: dataCredits,
}

// A quota is what one end's program and timers may still do.
type quota struct {
	bytes, chunk, ticks, probes, reservations, flushes, asks int8
	end                                                      bool
	lateAcks                                                 bool // send completions take their time too, at a great cost in states
}

type state struct {
	w    model
	left [2]quota
}

// deliverAll delivers at once what end i has posted. That is the worst case for
// overruns, and the machines can't tell a slow wire from a late poll.
func (p *state) deliverAll(i int) (err error) {
	for e := &p.w.ends[i]; err == nil; {
		switch {
		case e.wire.len() > 0:
			err = p.w.deliver(i)
		case e.acks.len() > 0 && !p.left[i].lateAcks:
			err = p.w.pollSend(i)
		default:
			return nil
		}
	}
	return err
}

// successors calls visit with each state that one step leads to, and
// reports whether the devices or the workers had anything to do.
func (p state) successors(visit func(state, error)) (busy bool) {
	for i := range p.w.ends {
		try := func(can bool, do func(w *model, left *quota) error) {
			if can {
				next := p
				err := do(&next.w, &next.left[i])
				visit(next, errors.Join(err, next.deliverAll(i)))
			}
		}
		for _, tr := range transitions {
			busy = busy || tr.can(&p.w, i)
			try(tr.can(&p.w, i), func(w *model, _ *quota) error { return tr.do(w, i) })
		}
		e, left := &p.w.ends[i], p.left[i]
		try(left.bytes > 0 && e.m.Available() > 0, func(w *model, left *quota) error {
			err := w.write(i, int(min(left.bytes, left.chunk)))
			left.bytes -= int8(w.ends[i].written - e.written)
			return err
		})
		try(e.got > e.read, func(w *model, _ *quota) error { return w.readBytes(i, e.got) })
		try(left.ticks > 0 && e.m.recvClass > 0, func(w *model, left *quota) error {
			left.ticks--
			w.ends[i].m.Tick()
			w.ends[i].m.Tick()
			return w.postDue(i)
		})
		try(left.probes > 0 && !e.m.InFlight(), func(w *model, left *quota) error { left.probes--; return w.probe(i) })
		try(left.flushes > 0 && e.m.buffered > 0, func(w *model, left *quota) error {
			left.flushes--
			w.ends[i].m.Flush()
			return w.postDue(i)
		})
		try(left.reservations > 0 && left.bytes > 0 && e.m.buffered == 0 && e.m.Available() > 0, func(w *model, left *quota) error {
			left.reservations--
			w.ends[i].m.Reserve(e.m.Available())
			return nil
		})
		for _, now := range []bool{false, true} {
			try(left.asks > 0, func(w *model, left *quota) error { left.asks--; return w.ask(i, now) })
		}
		try(left.end && e.m.Started(), func(w *model, left *quota) error {
			*left = quota{ticks: left.ticks, lateAcks: left.lateAcks}
			w.ends[i].m.End(KindDisConn, w.confirm)
			return w.postDue(i)
		})
	}
	return busy
}

// rebase renumbers messages and requests from the oldest that still matters, so
// that states which differ only in their past are equal.
func (w *model) rebase() {
	base := [2]uint32{w.ends[0].m.acked, w.ends[1].m.acked}
	for i := range w.ends {
		e := &w.ends[i]
		m, mine, theirs, done := &e.m, base[i], base[1-i], e.completed
		if m.endSent && ahead(m.endSeq, mine) < 0 || !m.endSent {
			m.endSeq = mine
		}
		m.seq, m.acked, m.limit, m.endSeq = m.seq-mine, 0, m.limit-mine, m.endSeq-mine
		if e.asking {
			e.asked -= mine
		}
		m.peerSeq, m.advertisedLimit = m.peerSeq-theirs, m.advertisedLimit-theirs
		m.posts, m.signalled, m.done, e.completed = m.posts-done, m.signalled-done, 0, 0
		for range e.acks.len() {
			numbers.push(&e.acks, numbers.pop(&e.acks)-done)
		}
		for range e.arrived.len() {
			p := packets.pop(&e.arrived)
			p.h.Seq, p.h.Ack = p.h.Seq-theirs, p.h.Ack-mine
			packets.push(&e.arrived, p)
		}
	}
}

// search visits every state that any order of events can reach. A program's
// steps can't be undone, so a cycle is an endless exchange of updates.
func search(g *Geometry, confirm bool, left [2]quota) (int, error) {
	w, err := newModel(g, confirm, HeaderLen+1, 0)
	onPath := map[state]bool{}
	var visit func(p state, stepErr error)
	visit = func(p state, stepErr error) {
		if err = errors.Join(err, stepErr); err != nil {
			return
		}
		p.w.rebase()
		if again, seen := onPath[p]; again {
			err = errors.New("the ends exchange updates for ever")
		} else if len(onPath) > 500_000 {
			err = errors.New("too many states")
		} else if !seen {
			onPath[p] = true
			if !p.successors(visit) {
				err = errors.Join(err, p.w.checkIdle())
			}
			onPath[p] = false
		}
	}
	start := state{w, left}
	deliverErr := start.deliverAll(0)
	visit(start, deliverErr)
	return len(onPath), err
}

func TestEveryOrderOfEvents(t *testing.T) {
	for name, c := range map[string]struct {
		confirm bool
		left    [2]quota
	}{
		"both write":                   {left: [2]quota{{bytes: 2, chunk: 1}, {bytes: 2, chunk: 1}}},
		"past the window":              {left: [2]quota{{bytes: 5, chunk: 1, flushes: 1}, {}}},
		"both end":                     {left: [2]quota{{bytes: 1, chunk: 1, end: true}, {bytes: 1, chunk: 1, end: true}}},
		"ends are confirmed":           {confirm: true, left: [2]quota{{bytes: 1, chunk: 1, end: true}, {bytes: 1, chunk: 1, end: true}}},
		"grow and shrink":              {left: [2]quota{{bytes: 2, chunk: 2}, {ticks: 1}}},
		"probes and the end":           {left: [2]quota{{bytes: 3, chunk: 1, probes: 1, end: true, lateAcks: true}, {}}},
		"both ask for an answer":       {left: [2]quota{{bytes: 2, chunk: 1, asks: 1}, {asks: 1}}},
		"an answer after the end":      {left: [2]quota{{bytes: 2, chunk: 1, asks: 1}, {end: true}}},
		"updates during a reservation": {left: [2]quota{{bytes: 1, chunk: 1, reservations: 1}, {bytes: 3, chunk: 1}}},
	} {
		t.Run(name, func(t *testing.T) {
			n, err := search(&tiny, c.confirm, c.left)
			require.NoError(t, err)
			require.Greater(t, n, 500, "the search visited too few states")
			t.Logf("%d states", n)
		})
	}
}

func TestSearchCatchesADeadlock(t *testing.T) {
	broken := tiny
	broken.Slots = 1
	_, err := search(&broken, false, [2]quota{{bytes: 1, chunk: 1}, {}})
	require.Error(t, err)
}

package sdpwire

import (
	"errors"
	"fmt"
)

// A model is two machines, the wire between them and the devices' queues. It is a
// comparable value. It keeps counters of its own, against which it checks the
// machines'.
type model struct {
	ends    [2]end
	confirm bool
	inline  int
}

type end struct {
	m Machine

	wire      fifo[packet] // posted, not yet at the peer's device
	arrived   fifo[packet] // in our receive buffers, completion not yet polled
	acks      fifo[uint32] // send completions not yet polled
	receives  fifo[Class]  // posted on the device and unfilled
	slots     int          // send requests that no polled completion has freed
	completed uint32

	occupied int // messages that still occupy a buffer because they are unread
	written  int // by the program
	sent     int
	got      int
	read     int
	gotFirst bool
	stopped  bool // the process is frozen; its device is not

	asked    uint32 // the message that asks for an answer, while asking
	asking   bool
	askedNow bool // it must be sent even with nothing else to say
}

type packet struct {
	h      Header
	offset int // stands for the bytes: where in the stream they start
	id     uint32
	signal bool
	probe  bool
}

// fifo is a comparable queue. It keeps its items in a string, by their index
// in a table of all the items seen.
type fifo[T comparable] struct{ ids string }

type table[T comparable] struct {
	index map[T]rune
	items []T
}

var (
	packets table[packet]
	numbers table[uint32]
	classes table[Class]
)

func (t *table[T]) push(f *fifo[T], v T) {
	id, ok := t.index[v]
	if !ok {
		if t.index == nil {
			t.index = map[T]rune{}
		}
		id = rune(len(t.items))
		t.index[v], t.items = id, append(t.items, v)
	}
	f.ids += string([]byte{byte(id), byte(id >> 8), byte(id >> 16)})
}

func (t *table[T]) pop(f *fifo[T]) T {
	id := int(f.ids[0]) | int(f.ids[1])<<8 | int(f.ids[2])<<16
	f.ids = f.ids[3:]
	return t.items[id]
}

func (f fifo[T]) len() int { return len(f.ids) / 3 }

func newModel(g *Geometry, confirm bool, inline int, features uint32) (model, error) {
	w := model{confirm: confirm, inline: inline}
	for i := range w.ends {
		w.ends[i].m = NewMachine(g)
		w.repost(i, true)
	}
	for i, kind := range []Kind{KindHello, KindHelloAck} {
		hello := w.ends[i].m.Hello(kind)
		hello.Features = features
		h, err := ParseHello(hello.Bytes(), kind)
		if err != nil {
			return w, err
		}
		w.ends[1-i].m.Start(h)
	}
	return w, w.postDue(0)
}

// repost posts as many receives as there are free buffers. If memory is false, it
// falls back on the smallest class.
func (w *model) repost(i int, memory bool) {
	e := &w.ends[i]
	for e.m.RecvsToPost() > e.occupied {
		c := e.m.RecvClass()
		if !memory {
			c = 0
		}
		e.m.Posted(c)
		classes.push(&e.receives, c)
	}
}

// postDue posts the messages that are due, as an owner does after every event.
func (w *model) postDue(i int) error {
	e := &w.ends[i]
	for p, last := (Post{}), e.m.Quiet(); e.m.Next(&p, w.inline); last = p.Last {
		if last {
			return errors.New("a message was due after the last, or from a quiet machine")
		}
		if i == 1 && !e.gotFirst {
			return errors.New("the acceptor sent first")
		}
		if unacked := ahead(p.Header.Seq, e.m.acked); max(unacked, int(p.Header.Bufs)) > e.m.f.bufs {
			return fmt.Errorf("%d messages are unacknowledged, and %d receives granted", unacked, p.Header.Bufs)
		}
		if err := w.post(i, packet{h: p.Header, offset: e.sent, id: p.ID, signal: p.Signal}); err != nil {
			return err
		}
		e.sent += int(p.Header.Len) - HeaderLen
	}
	if e.sent+e.m.Buffered() != e.written {
		return fmt.Errorf("%d bytes were written, %d sent and %d buffered", e.written, e.sent, e.m.Buffered())
	}
	if e.m.ending && !e.m.awaitingFirst && !e.m.endSent {
		return errors.New("the end of the stream has to wait")
	}
	return nil
}

func (w *model) post(i int, p packet) error {
	e := &w.ends[i]
	if e.slots++; e.slots > e.m.g.Slots {
		return errors.New("the send queue overflowed")
	}
	packets.push(&e.wire, p)
	return nil
}

// deliver moves the oldest packet from end i to the other device.
func (w *model) deliver(i int) error {
	e, peer := &w.ends[i], &w.ends[1-i]
	p := packets.pop(&e.wire)
	if p.signal {
		numbers.push(&e.acks, p.id)
	}
	if p.probe {
		return nil
	}
	if peer.receives.len() == 0 {
		return errors.New("a send found no posted receive")
	}
	if c := classes.pop(&peer.receives); int(p.h.Len)-HeaderLen > e.m.g.Payload[c] {
		return fmt.Errorf("%d bytes met a receive of class %d", p.h.Len, c)
	}
	p.id, p.signal = 0, false
	packets.push(&peer.arrived, p)
	return nil
}

func (w *model) pollReceive(i int) error {
	e := &w.ends[i]
	p := packets.pop(&e.arrived)
	if err := e.m.Receive(&p.h); err != nil {
		return err
	}
	e.gotFirst = true
	if e.asking && e.m.Acked(e.asked) {
		e.asked, e.asking, e.askedNow = 0, false, false
	}
	if p.offset != e.got {
		return fmt.Errorf("bytes from %d arrived at %d", p.offset, e.got)
	}
	if n := int(p.h.Len) - HeaderLen; n > 0 {
		e.got += n
		e.occupied++
	}
	if e.m.Unread() != e.got-e.read || e.m.Unread() > e.m.g.Capacity {
		return fmt.Errorf("%d bytes are unread", e.m.Unread())
	}
	if e.m.PeerEnded() && e.got != w.ends[1-i].written {
		return errors.New("the stream ended short")
	}
	return w.postDue(i)
}

func (w *model) pollSend(i int) error {
	e := &w.ends[i]
	id := numbers.pop(&e.acks)
	e.slots -= int(id - e.completed)
	e.completed = id
	e.m.Completed(id)
	return w.postDue(i)
}

// write offers n bytes, into the reservation if there is one.
func (w *model) write(i, n int) error {
	e := &w.ends[i]
	room := e.m.Available()
	if e.m.reserved > room {
		return errors.New("a reservation lost its space")
	}
	if e.m.reserved > 0 {
		room = e.m.reserved
	}
	if room == 0 {
		e.m.StartCoalescing()
		return nil
	}
	taken := min(n, room)
	joined := e.m
	e.m.Append(taken, n-taken, false)
	if joined.Buffered() > 0 && joined.Join(n) && (joined != e.m || joined.Next(new(Post), w.inline)) {
		return errors.New("joining bytes differs from appending them, or makes a message due")
	}
	e.written += taken
	return w.postDue(i)
}

func (w *model) readBytes(i, n int) error {
	e := &w.ends[i]
	n = min(n, e.got-e.read)
	e.read += n
	e.m.Consumed(n)
	if e.read == e.got {
		e.occupied = 0
	}
	return w.postDue(i)
}

// replenish does what a worker does when the peer is low on credit: it copies unread
// bytes out of their buffers and posts those again.
func (w *model) replenish(i int, memory bool) error {
	if e := &w.ends[i]; e.m.PeerLowOnCredit() {
		e.occupied = 0
		w.repost(i, memory)
	}
	return w.postDue(i)
}

func (w *model) probe(i int) error {
	if id, ok := w.ends[i].m.Probe(); ok {
		return w.post(i, packet{id: id, signal: true, probe: true})
	}
	return nil
}

func (w *model) ask(i int, now bool) error {
	e := &w.ends[i]
	e.askedNow = now || e.askedNow && e.asked == e.m.NextSeq()
	e.asked, e.asking = e.m.NextSeq(), true
	e.m.Ask(now)
	return w.postDue(i)
}

// A transition is a step that a device or a worker takes without the program.
type transition struct {
	can func(w *model, i int) bool
	do  func(w *model, i int) error
}

var transitions = []transition{
	{func(w *model, i int) bool { return w.ends[i].wire.len() > 0 }, (*model).deliver},
	{func(w *model, i int) bool { return !w.ends[i].stopped && w.ends[i].arrived.len() > 0 }, (*model).pollReceive},
	{func(w *model, i int) bool { return !w.ends[i].stopped && w.ends[i].acks.len() > 0 }, (*model).pollSend},
	{func(w *model, i int) bool {
		e := &w.ends[i]
		return !e.stopped && e.m.PeerLowOnCredit() && e.m.RecvsToPost() > 0
	}, func(w *model, i int) error { return w.replenish(i, true) }},
}

// runUntilIdle takes transitions until none is possible, and fails if they never end.
func (w *model) runUntilIdle() error {
	for range 1000 {
		moved := false
		for _, tr := range transitions {
			for i := range w.ends {
				if tr.can(w, i) {
					moved = true
					if err := tr.do(w, i); err != nil {
						return err
					}
				}
			}
		}
		if !moved {
			return nil
		}
	}
	return errors.New("the ends exchange updates for ever")
}

// checkIdle checks the invariants of a model in which no transition is possible.
func (w *model) checkIdle() error {
	if w.ends[0].m.reserved > 0 || w.ends[1].m.reserved > 0 {
		return nil
	}
	for i := range w.ends {
		e, peer := &w.ends[i], &w.ends[1-i]
		switch {
		case peer.got != e.written:
			return fmt.Errorf("end %d: only %d of %d bytes arrived", i, peer.got, e.written)
		case e.m.ending && (!e.m.Delivered() || !peer.m.PeerEnded()):
			return fmt.Errorf("end %d: the end of the stream was not delivered", i)
		case !e.m.ending && peer.read == peer.got && e.m.Available() == 0:
			return fmt.Errorf("end %d: deadlock, with no room although all is read", i)
		case e.m.credit()-e.m.keptForEnd() < dataCredits:
			return fmt.Errorf("end %d is idle with %d credits", i, e.m.credit())
		case e.asking && (e.askedNow || e.asked != e.m.NextSeq()):
			return fmt.Errorf("end %d asked for an answer, and got none", i)
		case e.m.f.anyAbove(e.m.postedSizes, e.m.recvClass):
			return fmt.Errorf("end %d is idle with receives above its class", i)
		}
	}
	return nil
}

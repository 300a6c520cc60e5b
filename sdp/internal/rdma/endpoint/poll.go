package endpoint

import (
	"net"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// polling records who is taking an endpoint's completions.
//
// An armed completion queue costs an interrupt and a wake-up for each message. So
// while the program polls, the queue is left unarmed, and the worker polls it on a
// timer in case the program stops. From the end of the handshake until it is down,
// an endpoint is always armed with its channel unmuted, or on that timer, or both.
type polling struct {
	armed, onTimer bool
	eventPending   bool    // Block has seen an event on the channel, and left it there
	woken          bool    // Block's last sleep has taken a Wake
	waiting        [2]bool // by side: a caller is in Wait or Block
	polled, read   bool    // the program has done so since the worker's last tick
	readBefore     bool    // it read in the interval before that
	discard        bool    // the handler has refused a completion, so it gets no more
	flushed        bool    // the queue pair failed before we did anything to it
	batch          [16]verbs.Completion
}

// NoteRead records that the program is keeping up with what arrives.
func (e *Endpoint) NoteRead() { e.polling.read, e.polling.polled = true, true }

// ReaderExpected reports whether the program is likely to read very soon. After it
// turns false, the handler's Advance is called again.
func (e *Endpoint) ReaderExpected() bool {
	return e.polling.read || e.polling.readBefore || e.polling.waiting[transport.In]
}

// Flushed reports whether the first sign of a failure was that requests were flushed. Except on
// iWARP the peer can't cause that, so the fault is this end's although Err can't say what it was.
func (e *Endpoint) Flushed() bool { return e.polling.flushed }

// Poll gives the handler the completions that are queued, and then advances.
func (e *Endpoint) Poll() {
	if e.state != connecting && e.state < down && !e.pollOnce() {
		e.Advance()
	}
}

// Drain is Poll for a caller that is about to call Advance itself.
func (e *Endpoint) Drain() {
	if e.state != connecting && e.state < down {
		if _, err := e.drain(false); err != nil {
			e.Fail(err)
		}
	}
}

// pollOnce is Poll, except that it advances only if there were completions, which it reports.
func (e *Endpoint) pollOnce() bool {
	n, err := e.drain(false)
	if err != nil {
		e.Fail(err)
	} else if n > 0 {
		e.Advance()
	}
	return n > 0
}

// drain empties the completion queue. It returns how many completions there were,
// and the failure among them that says most. With arm, it arms a queue that it finds empty.
func (e *Endpoint) drain(arm bool) (taken int, failure error) {
	for p := &e.polling; ; {
		var n int
		var err error
		if arm && taken == 0 {
			n, p.armed, err = e.cq.PollOrArm(p.batch[:])
		} else {
			n, err = e.cq.Poll(p.batch[:])
		}
		if err != nil {
			return taken, e.verbError(err)
		}
		taken += n
		for i := range p.batch[:n] {
			c := &p.batch[i]
			switch {
			case c.Status != verbs.StatusSuccess:
				// Flushes follow from a failure, but may be queued ahead of it.
				if failure == nil || failure == errFlushed && !p.discard {
					failure = completionError(c.Status)
					p.flushed = p.flushed || failure == errFlushed && e.state < down
				}
			case !p.discard:
				e.keepalive.unanswered = false
				if err := e.handler.Complete(c); err != nil {
					p.discard, failure = true, err
				}
			}
		}
		if n < len(p.batch) {
			return taken, failure
		}
	}
}

// Advance has the handler post what is due, and then acts on its conditions: it
// wakes the callers that can go on, and ends the states accepting and closing.
func (e *Endpoint) Advance() {
	if e.state >= down {
		return
	}
	if err := e.handler.Advance(); err != nil {
		e.Check(err)
		return
	}
	if e.polling.waiting != [2]bool{} {
		e.wakeWaiters()
	}
	switch {
	case e.state == open:
	case e.state == accepting && e.handler.Is(Confirmed):
		e.finishHandshake()
	case e.state == closing && e.handler.Is(Delivered):
		e.Fail(net.ErrClosed)
	}
}

func (e *Endpoint) wakeWaiters() {
	p := &e.polling
	for s, waiting := range p.waiting {
		if side := transport.Side(s); waiting && e.handler.Is(Condition(side)) {
			p.waiting[side], p.polled = false, true
			p.read = p.read || side == transport.In
			e.Wake(side)
		}
	}
}

// ArmIfUnsent arms the queue if accepted bytes are waiting for a completion, so that
// they go out whatever the program does next. It reports whether there were any.
func (e *Endpoint) ArmIfUnsent() bool {
	unsent := e.handler.Is(Unsent)
	if unsent {
		e.arm()
	}
	return unsent
}

// arm asks for a completion event, which the worker will take.
func (e *Endpoint) arm() {
	if e.state >= down {
		return
	}
	if e.worker.unmute(); e.requestEvent() {
		e.Poll()
	}
}

// requestEvent reports whether it has armed the queue. The caller must then poll, since no event
// comes for the completions that are queued already.
func (e *Endpoint) requestEvent() bool {
	if e.polling.armed {
		return false
	}
	e.Check(e.cq.Arm())
	e.polling.armed = true
	return e.state < down
}

// Ready polls, and reports whether a side can go on or has failed. It takes the lock.
func (e *Endpoint) Ready(s transport.Side) bool {
	if !e.mu.TryLock() {
		return false // whoever has the lock is doing the work, and the caller will ask again
	}
	e.polling.polled = true
	e.polling.read = e.polling.read || s == transport.In
	if e.state < down {
		e.pollOnce()
	}
	ready := e.ready(s)
	e.Unlock()
	return ready
}

func (e *Endpoint) ready(s transport.Side) bool { return e.state >= down || e.handler.Is(Condition(s)) }

// Wait parks until a side can go on or has failed, or until Wake. It may return
// early. It takes the lock.
func (e *Endpoint) Wait(s transport.Side) {
	e.Lock()
	if e.ready(s) {
		e.Unlock()
		return
	}
	e.polling.waiting[s] = true
	if s == transport.Out {
		e.startPersist()
	}
	e.arm()
	e.Unlock()

	<-e.wake[s]

	e.Lock()
	e.polling.waiting[s] = false
	e.Unlock()
}

// Wake makes the side's current Wait return, or else its next. It needs no lock.
func (e *Endpoint) Wake(s transport.Side) {
	select {
	case e.wake[s] <- struct{}{}:
	default:
	}
	if s == transport.In && e.blocked.Load() {
		e.worker.channel.Interrupt()
	}
}

// onCompletionEvent is the worker's call when the armed queue has had a completion.
func (e *Endpoint) onCompletionEvent() {
	e.Lock()
	defer e.Unlock()
	e.polling.armed, e.polling.eventPending = false, false
	if e.Poll(); e.rearm(e.polling.polled) {
		e.joinTimer()
	}
}

func (e *Endpoint) joinTimer() {
	if !e.polling.onTimer {
		e.polling.onTimer = true
		e.worker.pollOnTimer(e)
	}
}

// onTick is the worker's call on its timer. It reports whether the endpoint needs another.
func (e *Endpoint) onTick() bool {
	e.Lock()
	defer e.Unlock()
	p := &e.polling
	polled := p.polled
	p.polled, p.read, p.readBefore = false, false, p.read
	e.Poll()
	p.onTimer = e.rearm(polled)
	return p.onTimer
}

// rearm arms the queue, unless the program has been polling and nothing waits for a
// completion. It reports whether the endpoint needs the worker's timer, either because
// it is unarmed or so that ReaderExpected can turn false.
func (e *Endpoint) rearm(polled bool) (needsTimer bool) {
	if e.state >= down {
		return false
	}
	p := &e.polling
	readerTakesEvent := p.armed && e.blocked.Load()
	if !polled || e.needsWorker() || p.waiting[transport.In] && !readerTakesEvent {
		e.arm()
	}
	return e.state < down && (!p.armed || p.read || p.readBefore || e.worker.muted.Load())
}

// needsWorker reports whether anything but a reader waits for a completion.
func (e *Endpoint) needsWorker() bool {
	return e.state == closing || e.polling.waiting[transport.Out] || e.handler.Is(Unsent)
}

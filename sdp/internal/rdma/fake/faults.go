package fake

import "github.com/sdpnet/sdpnet/verbs"

// Cut takes the host's link down, even for connections to itself. Handshakes
// meet silence, and sends hang until they fail after [Timing.Send].
func (h *Host) Cut() { h.setCut(true, verbs.AsyncPortError) }

// Mend brings the link back. What has not yet timed out goes on.
func (h *Host) Mend() { h.setCut(false, verbs.AsyncPortActive) }

func (h *Host) setCut(cut bool, hint verbs.AsyncType) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if h.cut.Swap(cut) == cut {
		return
	}
	for w := range h.watchers {
		w.dev.raise(hint, 0)
	}
	for q := range h.qps {
		q.wire.Lock()
		q.advance()
		if q.peer != nil {
			q.peer.advance()
		}
		q.wire.Unlock()
	}
}

// Stop freezes the process. Its card still takes and acknowledges messages, but
// Next and Poll report nothing until Continue.
func (h *Host) Stop() { h.stopped.Store(true) }

// Continue undoes Stop.
func (h *Host) Continue() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.stopped.Store(false)
	for m := range h.managers {
		m.events.cond.Broadcast()
	}
	for w := range h.watchers {
		w.events.wake()
	}
	for c := range h.cqs {
		c.reveal()
	}
	for c := range h.channels {
		c.events.wake()
	}
}

// Kill ends the process for good: peers see Disconnected, and dials are refused.
// The dead process itself sees its devices removed, so that a test can unwind
// its goroutines and close what it had open.
func (h *Host) Kill() {
	defer h.Continue()
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.killed = true
	for _, c := range h.nics {
		if c.dev != nil {
			c.dev.remove()
		}
	}
	for i := range h.ids {
		i.abandon(removed)
	}
}

// FailOpen makes Open and NewID fail with err, until it is called with nil.
func (h *Host) FailOpen(err error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.openErr = err
}

// SetMaxPinned changes [Options.MaxPinned] for later registrations.
func (h *Host) SetMaxPinned(limit int64) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.maxPinned = limit
}

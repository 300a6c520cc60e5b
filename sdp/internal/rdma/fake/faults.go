package fake

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/verbs"
)

// LinkDown takes the host's link down, even for connections to itself. Handshakes get no
// answer, and sends hang until they fail after [Timing.Send].
func (h *Host) LinkDown() { h.setLinkDown(true, verbs.AsyncPortError) }

// LinkUp brings the link up again. Operations that have not yet timed out continue.
func (h *Host) LinkUp() { h.setLinkDown(false, verbs.AsyncPortActive) }

func (h *Host) setLinkDown(linkDown bool, hint verbs.AsyncType) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if h.linkDown.Swap(linkDown) == linkDown {
		return
	}
	for w := range h.watchers {
		w.dev.raise(hint, 0)
	}
	h.retrySends()
}

// retrySends looks again at the sends that wait to leave or reach the host. net.mu is held.
func (h *Host) retrySends() {
	for q := range h.qps {
		q.connMu.Lock()
		q.advance()
		if q.peer != nil {
			q.peer.advance()
		}
		q.connMu.Unlock()
	}
}

// Stop suspends the process, as SIGSTOP does. Its device still receives and
// acknowledges messages, but Next and Poll report nothing until Continue.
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
		c.notifySuppressed()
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
		i.destroy(removed)
	}
}

// FailOpen makes Open and NewID fail with err, until it is called with nil.
func (h *Host) FailOpen(err error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.openErr = err
}

// CheckBinds has each Bind fail with check's error, if it has one. check may call the host.
func (h *Host) CheckBinds(check func(netip.AddrPort) error) { h.checkBind.Store(&check) }

// FailARP says whether the host's searches for a peer's link-layer address time out, which they do at once.
func (h *Host) FailARP(fail bool) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.failARP = fail
}

// HoldRoutes makes ResolveRoute block until release is called, as an ibacm that is stuck does.
func (h *Host) HoldRoutes() (release func()) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	held := make(chan struct{})
	h.routesHeld = held
	return func() { close(held) }
}

func (h *Host) awaitRoutes() {
	h.net.mu.Lock()
	held := h.routesHeld
	h.net.mu.Unlock()
	if held != nil {
		<-held
	}
}

// BeNotReady has the device answer the next message with "receiver not ready" that many times,
// although a receive is posted, as a card may when it is short of its own resources.
func (h *Host) BeNotReady(times int) { h.notReady.Store(int64(times)) }

// SetMaxPinned changes [Options.MaxPinned] for later registrations.
func (h *Host) SetMaxPinned(limit int64) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.maxPinned = limit
}

// BreakQPs puts the host's connected queue pairs in the error state, as a fault of the
// device's firmware would. Their peers hear nothing.
func (h *Host) BreakQPs() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	for q := range h.qps {
		q.connMu.Lock()
		if q.state == ready {
			q.failAsync(verbs.AsyncQPFatal)
		}
		q.connMu.Unlock()
	}
}

// ChangeUser does what setuid does to a process: its ids are destroyed, and its event
// channels, like any later Open, fail with [verbs.ErrPermission].
func (h *Host) ChangeUser() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.openErr = failure("the process has changed its user", verbs.ErrPermission)
	for i := range h.ids {
		i.destroy(removed)
	}
	for m := range h.managers {
		m.events.broken = h.openErr
		m.events.cond.Broadcast()
	}
}

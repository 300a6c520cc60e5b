package sdpwire

// sender is the half of a machine that spends credit and send slots.
type sender struct {
	seq, acked    uint32
	limit         uint32 // the last sequence number for which the peer has a receive
	sizes         uint64 // the classes of those receives, next lowest
	offset        uint32 // stream bytes accepted
	window        uint32 // the offset that the peer allows
	peerKeep      Class
	awaitingFirst bool

	// The open message: accepted bytes that have a credit and a slot, unposted.
	buffered   int
	reserved   int  // room promised to a loan
	flushDue   bool // it goes without waiting for more bytes
	want       Class
	coalescing bool // writes have outrun the fabric, so they coalesce

	// Requests on the send queue, counted from 1. Keepalive probes count too.
	posts, signalled, done uint32

	ending  bool
	endKind Kind
	confirm bool
	endSent bool
	endSeq  uint32
}

// A Post is a message that the owner must now send.
type Post struct {
	Header Header // followed by every held byte
	ID     uint32 // for Completed
	Inline bool
	Signal bool
}

func (m *Machine) credit() int { return ahead(m.limit, m.seq) }

func (m *Machine) freeSlots() int { return m.g.Slots - ahead(m.posts, m.done) }

// keptForEnd is the credit, and the slot, kept for the end of the stream.
func (m *Machine) keptForEnd() int {
	if m.endSent {
		return 0
	}
	return 1
}

// Started reports whether this end may send.
func (m *Machine) Started() bool { return !m.awaitingFirst }

// NextClass returns the class of the receive that our next message will fill.
func (m *Machine) NextClass() Class { return Class(m.sizes & 3) }

// Available returns how many more bytes the open message, or a new one, can take.
func (m *Machine) Available() int {
	if m.awaitingFirst || m.ending || m.credit() < dataCredits || m.freeSlots() < 2 {
		return 0
	}
	return min(m.g.Payload[m.NextClass()]-m.buffered, ahead(m.window, m.offset))
}

// Buffered returns the number of bytes in the open message.
func (m *Machine) Buffered() int { return m.buffered }

// Coalescing reports whether bytes accepted now may wait for more.
func (m *Machine) Coalescing() bool {
	return m.coalescing || m.credit() <= m.g.CoalesceCredits || m.freeSlots() <= m.g.CoalesceSlots
}

// StartCoalescing starts coalescing, because a write has had to wait.
func (m *Machine) StartCoalescing() { m.coalescing = true }

// Accept adds n bytes, at most Room, to the open message. The writer had
// offered more if there is a backlog; full says that the buffer is.
func (m *Machine) Accept(n, backlog int, full bool) {
	m.coalescing = m.Coalescing()
	m.buffered += n
	m.offset += uint32(n)
	m.reserved = 0
	m.want = max(m.want, m.g.ClassFor(m.buffered+backlog))
	m.flushDue = m.flushDue || full || m.Available() == 0
}

// Flush stops coalescing, because the program now waits for the peer.
func (m *Machine) Flush() { m.coalescing, m.flushDue = false, m.buffered > 0 }

// Reserve keeps n bytes of Room for a later Accept. No bytes may be held.
func (m *Machine) Reserve(n int) { m.reserved = n }

// End queues the end of the stream, KindDisConn or KindAbort. With
// confirm, only the peer's acknowledgement shows that it was delivered.
func (m *Machine) End(kind Kind, confirm bool) {
	// A reset may follow the end of the stream, if there happens to be room.
	again := m.endSent && m.endKind == KindDisConn && kind == KindAbort && m.credit() > 0 && m.freeSlots() > 0
	if !m.ending || again {
		m.ending, m.endSent, m.endKind, m.confirm, m.reserved = true, false, kind, confirm, 0
	}
}

// Delivered reports whether the whole stream and its end have reached the peer.
func (m *Machine) Delivered() bool {
	return m.endSent && !m.InFlight() && (!m.confirm || m.Acked(m.endSeq))
}

// Acked reports whether the peer's software has seen message seq.
func (m *Machine) Acked(seq uint32) bool { return ahead(m.acked, seq) >= 0 }

// InFlight reports whether a send completion is on its way.
func (m *Machine) InFlight() bool { return ahead(m.signalled, m.done) > 0 }

// Completed records the completion of a request, and so of all before it.
func (m *Machine) Completed(id uint32) {
	m.done = id
	m.stopCoalescingIfIdle()
}

// stopCoalescingIfIdle stops coalescing once the fabric has caught up.
func (m *Machine) stopCoalescingIfIdle() {
	if m.buffered == 0 && !m.InFlight() && m.credit() > m.g.CoalesceCredits {
		m.coalescing = false
	}
}

// Probe takes a slot for a keepalive probe, which is signalled and needs no
// credit. It declines if a completion is due anyway, or would use a kept slot.
func (m *Machine) Probe() (id uint32, ok bool) {
	if m.awaitingFirst || m.InFlight() || m.freeSlots() < 3 {
		return 0, false
	}
	m.posts++
	m.signalled = m.posts
	return m.posts, true
}

// Next fills in p with the message that is due, if one is. Messages of up to
// inline bytes need no buffer.
func (m *Machine) Next(p *Post, inline int) bool {
	kind := KindData
	switch {
	case m.awaitingFirst:
		return false
	case m.buffered > 0:
		if m.mayCoalesce() {
			return false
		}
	case m.ending && !m.endSent:
		kind = m.endKind
	case !m.shouldSendUpdate():
		return false
	}

	m.seq++
	m.sizes >>= 2
	m.posts++
	p.Header = Header{Kind: kind, Len: uint32(HeaderLen + m.buffered), Seq: m.seq, Want: m.want}
	m.grant(&p.Header)
	if kind != KindData {
		m.endSent, m.endSeq = true, m.seq
		if m.confirm {
			p.Header.Flags = flagConfirm
		}
	}
	p.ID, p.Inline = m.posts, HeaderLen+m.buffered <= inline
	p.Signal = kind != KindData || m.buffered > 0 && (m.coalescing || !p.Inline) ||
		ahead(m.posts, m.signalled) >= m.g.SignalEvery || m.freeSlots() < 3
	if p.Signal {
		m.signalled = m.posts
	}
	m.buffered, m.flushDue, m.want = 0, false, 0
	return true
}

// mayCoalesce reports whether the open message should stay open. It does so only
// while a completion or an update is certain to come and flush it.
func (m *Machine) mayCoalesce() bool {
	return m.coalescing && !m.flushDue && !m.ending &&
		(m.InFlight() || m.credit() <= m.g.CoalesceCredits) && !m.updateDue()
}

// shouldSendUpdate reports whether a message without stream bytes should and can go.
func (m *Machine) shouldSendUpdate() bool {
	spare := m.credit() - m.keptForEnd()
	drain := spare > 1 && anyAbove(m.sizes, m.peerKeep)
	if !drain && !m.updateDue() {
		return false
	}
	if m.reserved > 0 {
		// The loan moves on to the next receive, which must serve as well.
		return m.credit() > dataCredits && m.freeSlots() > 2 && m.g.Payload[m.sizes>>2&3] >= m.reserved
	}
	// The last spare credit must buy the peer one, or both ends could run dry.
	return m.freeSlots() > m.keptForEnd() && (spare > 1 || spare == 1 && m.newCredit())
}

func (m *Machine) checkGrant(h *Header) error {
	unseen := ahead(m.seq, h.Ack)
	switch {
	case unseen < 0 || ahead(h.Ack, m.acked) < 0 || unseen > MaxBufs:
		return violation("acknowledgement %d is outside %d to %d", h.Ack, m.acked, m.seq)
	case int(h.Bufs)-unseen < m.credit():
		return violation("credit count %d takes back what was granted", h.Bufs)
	case h.Sizes>>(2*uint(unseen))&sizeMask(m.credit()) != m.sizes:
		return violation("posted receives have changed size")
	case ahead(h.Window, m.window) < 0 || h.Window-m.offset > MaxWindow:
		return violation("the window moves from %d to %d", m.window, h.Window)
	}
	return nil
}

func (m *Machine) applyGrant(h *Header) {
	m.acked, m.limit = h.Ack, h.Ack+uint32(h.Bufs)
	m.sizes = h.Sizes >> (2 * uint(m.seq-h.Ack)) & sizeMask(m.credit())
	m.window, m.peerKeep, m.awaitingFirst = h.Window, h.Keep, false
	m.stopCoalescingIfIdle()
}

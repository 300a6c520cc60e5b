package sdpwire

// sender is the half of a machine that spends credit and send slots.
type sender struct {
	seq, acked    uint32 // the last sequence numbers sent and acknowledged
	limit         uint32 // the last sequence number for which the peer has a receive
	sizes         uint64 // the classes of those receives, with the next in the lowest bits
	offset        uint32 // stream offset up to which bytes have been accepted
	window        uint32 // stream offset up to which the peer allows them
	peerKeep      Class
	awaitingFirst bool // this is the acceptor, and the dialler has sent nothing yet

	// The pending message holds bytes that are accepted but not yet posted. A
	// credit and a slot are always free for it.
	buffered   int
	reserved   int  // bytes promised by Reserve
	flushDue   bool // it must not wait for more bytes
	want       Class
	coalescing bool // writes have outrun the network, so they share messages

	// These number the requests on the send queue from 1, keepalive probes
	// included: the last posted, the last signalled and the last completed.
	posts, signalled, done uint32

	ask    bool // the next message asks for an answer
	askDue bool // and must be sent even if it has nothing else to say

	ending  bool // End has been called
	endKind Kind
	confirm bool
	endSent bool
	endSeq  uint32
}

// A Post is a message that the owner must now send.
type Post struct {
	Header Header // all the buffered bytes follow it
	ID     uint32 // the value to pass to Completed
	Inline bool
	Signal bool
	Last   bool // no other message is due after it, so Next need not be asked
}

func (m *Machine) credit() int { return ahead(m.limit, m.seq) }

func (m *Machine) freeSlots() int { return m.g.Slots - ahead(m.posts, m.done) }

// keptForEnd returns how many credits, and how many slots, are set aside so that the
// end of the stream never has to wait.
func (m *Machine) keptForEnd() int {
	if m.endSent {
		return 0
	}
	return 1
}

// Started reports whether this end may send.
func (m *Machine) Started() bool { return !m.awaitingFirst }

// NextClass returns the class of the receive that our next message will fill.
func (m *Machine) NextClass() Class { return m.f.first(m.sizes) }

// Available returns how many more bytes the pending message, or a new one, can take.
func (m *Machine) Available() int {
	if m.awaitingFirst || m.ending || m.credit() < dataCredits || m.freeSlots() < 2 {
		return 0
	}
	return min(m.g.Payload[m.NextClass()]-m.buffered, ahead(m.window, m.offset))
}

// Buffered returns the number of bytes in the pending message.
func (m *Machine) Buffered() int { return m.buffered }

// Coalescing reports whether bytes accepted now may wait for more.
func (m *Machine) Coalescing() bool {
	return m.coalescing || m.credit() <= m.g.CoalesceCredits || m.freeSlots() <= m.g.CoalesceSlots
}

// StartCoalescing lets later writes share messages. The owner calls it when a write
// has had to wait.
func (m *Machine) StartCoalescing() { m.coalescing = true }

// Append adds n bytes, at most Available, to the pending message. remaining is how many
// more the writer has to send, which decides the class that we ask the peer for. full
// says that the owner's buffer can take no more.
func (m *Machine) Append(n, remaining int, full bool) {
	m.coalescing = m.Coalescing()
	m.buffered += n
	m.offset += uint32(n)
	m.reserved = 0
	m.want = max(m.want, min(m.g.ClassFor(m.buffered+remaining), m.f.top))
	m.flushDue = m.flushDue || full || m.coalescing && m.Available() == 0
}

// Join is Append for n bytes that follow some which are waiting for more. It declines unless
// they leave room for as many again. The message then has the same reason to wait as before, so nothing falls due.
func (m *Machine) Join(n int) bool {
	if m.ending || 2*n > min(m.g.Payload[m.NextClass()]-m.buffered, ahead(m.window, m.offset)) {
		return false
	}
	m.buffered += n
	m.offset += uint32(n)
	if m.buffered > m.g.Payload[m.want] {
		m.want = min(m.g.ClassFor(m.buffered), m.f.top)
	}
	return true
}

// Flush stops coalescing and makes the pending message due. The owner calls it when
// the program starts to wait for the peer.
func (m *Machine) Flush() { m.coalescing, m.flushDue = false, m.buffered > 0 }

// Reserve sets aside n of the Available bytes for a later Append, or cancels the
// reservation if n is 0. No bytes may be buffered.
func (m *Machine) Reserve(n int) { m.reserved = n }

// End queues the end of the stream, KindDisConn or KindAbort. With
// confirm, only the peer's acknowledgement shows that it was delivered.
func (m *Machine) End(kind Kind, confirm bool) {
	// A reset may follow the end of the stream, if a credit and a slot happen to be free.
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

// EndAcked reports whether the peer's software has seen the end of the stream.
func (m *Machine) EndAcked() bool { return m.endSent && m.Acked(m.endSeq) }

// Settled reports whether everything that was posted is known to have arrived.
func (m *Machine) Settled() bool { return !m.InFlight() && (m.done == m.posts || m.acked == m.seq) }

// IsCompleted reports whether a completion has covered request id.
func (m *Machine) IsCompleted(id uint32) bool { return ahead(m.done, id) >= 0 }

// NextSeq returns the sequence number that the next message will have.
func (m *Machine) NextSeq() uint32 { return m.seq + 1 }

// DataCredit returns how many more messages with stream bytes the credit allows.
func (m *Machine) DataCredit() int { return m.credit() - dataCredits + 1 }

// Ask has the next message ask the peer to acknowledge it. With now, an update is sent for that
// purpose if there is nothing else to send.
func (m *Machine) Ask(now bool) { m.ask, m.askDue = true, m.askDue || now }

// InFlight reports whether a send completion is on its way.
func (m *Machine) InFlight() bool { return ahead(m.signalled, m.done) > 0 }

// Completed records the completion of a request, and so of all before it.
func (m *Machine) Completed(id uint32) {
	m.done = id
	m.stopCoalescingIfIdle()
}

// stopCoalescingIfIdle stops coalescing once the network has caught up with the
// writer.
func (m *Machine) stopCoalescingIfIdle() {
	if m.buffered == 0 && !m.InFlight() && m.credit() > m.g.CoalesceCredits {
		m.coalescing = false
	}
}

// Probe takes a slot for a keepalive probe, which is signalled and needs no credit. It
// declines if a completion is due anyway, or if the probe would use a slot that the
// pending message or the end of the stream needs.
func (m *Machine) Probe() (id uint32, ok bool) {
	if m.awaitingFirst || m.InFlight() || m.freeSlots() < 3 {
		return 0, false
	}
	m.posts++
	m.signalled = m.posts
	return m.posts, true
}

// Next fills in p with the message that is due, and reports whether there is one. A
// message of up to inline bytes is sent inline, and needs no registered buffer.
func (m *Machine) Next(p *Post, inline int) bool {
	kind := KindData
	switch {
	case m.awaitingFirst:
		return false
	case m.buffered > 0:
		if m.coalescing && m.mayCoalesce() {
			return false
		}
	case m.ending && !m.endSent:
		kind = m.endKind
	case !m.shouldSendUpdate():
		return false
	}

	m.seq++
	m.sizes = m.f.skip(m.sizes, 1)
	m.posts++
	h := &p.Header
	h.Kind, h.Flags, h.Len, h.Seq, h.Want = kind, 0, uint32(HeaderLen+m.buffered), m.seq, m.want
	m.grant(h)
	if kind != KindData {
		m.endSent, m.endSeq = true, m.seq
	}
	if m.ask || kind != KindData && m.confirm {
		h.Flags, m.ask, m.askDue = flagConfirm, false, false
	}
	p.ID, p.Inline = m.posts, HeaderLen+m.buffered <= inline
	// Ask for a completion if something waits for it: Close, a send buffer, bytes
	// that are being coalesced, or a send queue that is filling up.
	p.Signal = kind != KindData || m.buffered > 0 && (m.coalescing || !p.Inline) ||
		ahead(m.posts, m.signalled) >= m.g.SignalEvery || m.freeSlots() < 3
	if p.Signal {
		m.signalled = m.posts
	}
	m.buffered, m.flushDue, m.want = 0, false, 0
	// The header has granted all that there is, so no update is due for the peer's sake.
	p.Last = !m.ending && !m.f.anyAbove(m.sizes, m.peerKeep)
	return true
}

// mayCoalesce reports whether the pending message, while writes share messages, should wait for more
// bytes. It waits only while a completion or an update is certain to come and flush it.
func (m *Machine) mayCoalesce() bool {
	return !m.flushDue && !m.ending && (m.InFlight() || m.credit() <= m.g.CoalesceCredits) && !m.updateDue()
}

// shouldSendUpdate reports whether a message without stream bytes is both needed and
// possible.
func (m *Machine) shouldSendUpdate() bool {
	spare := m.credit() - m.keptForEnd()
	// The peer gets a large receive back only when a message fills it.
	drain := spare > 1 && m.f.anyAbove(m.sizes, m.peerKeep)
	asking := spare > 1 && m.askDue
	if !drain && !asking && !m.updateDue() {
		return false
	}
	if m.reserved > 0 {
		// An update uses up the receive that the reservation counted on, so the
		// one after it must be large enough too.
		return m.credit() > dataCredits && m.freeSlots() > 2 && m.g.Payload[m.f.first(m.f.skip(m.sizes, 1))] >= m.reserved
	}
	// The last spare credit may be spent only on an update that gives the peer
	// credit. Otherwise both ends could be left with none.
	return m.freeSlots() > m.keptForEnd() && (spare > 1 || spare == 1 && m.newCredit())
}

func (m *Machine) checkGrant(h *Header) error {
	unseen := ahead(m.seq, h.Ack)
	switch {
	case unseen < 0 || ahead(h.Ack, m.acked) < 0 || unseen > MaxBufs:
		return violation("acknowledgement %d is outside %d to %d", h.Ack, m.acked, m.seq)
	case int(h.Bufs)-unseen < m.credit():
		return violation("credit count %d takes back what was granted", h.Bufs)
	case int(h.Bufs) > m.f.bufs:
		return violation("credit count %d is over %d", h.Bufs, m.f.bufs)
	case max(h.Keep, h.Want) > m.f.top || m.f.anyAbove(h.Sizes&m.f.mask(int(h.Bufs)), m.f.top):
		return violation("unknown buffer class above %d", m.f.top)
	case m.f.skip(h.Sizes, unseen)&m.f.mask(m.credit()) != m.sizes:
		return violation("posted receives have changed size")
	case ahead(h.Window, m.window) < 0 || h.Window-m.offset > MaxWindow:
		return violation("the window moves from %d to %d", m.window, h.Window)
	}
	return nil
}

func (m *Machine) applyGrant(h *Header) {
	m.acked, m.limit = h.Ack, h.Ack+uint32(h.Bufs)
	m.sizes = m.f.skip(h.Sizes, int(m.seq-h.Ack)) & m.f.mask(m.credit())
	m.window, m.peerKeep, m.awaitingFirst = h.Window, h.Keep, false
	m.stopCoalescingIfIdle()
}

package sdpwire

// receiver is the half of a machine that grants credit and takes messages.
type receiver struct {
	peerSeq     uint32
	posted      int    // receives posted and not yet seen filled
	postedSizes uint64 // their classes, oldest lowest
	received    uint32 // stream offsets
	consumed    uint32
	readBuffer  int // the program's choice of window, or 0
	windowLimit int // the largest window that memory allows, or 0
	peerEnded   bool
	peerAborted bool

	// What our last header told the peer.
	toldLimit  uint32
	toldWindow uint32
	toldKeep   Class
	owed       bool // a message is due whatever it says

	level   Class // the class of receive that we post
	ceiling Class // the highest level that memory allows
	asked   Class // the largest class that the peer had a use for since Tick
	used    Class // the same, as far as the program has gone on to read
}

// Vacancies returns how many more receives should be posted.
func (m *Machine) Vacancies() int { return m.g.Depth[m.level] - m.posted }

// Level returns the largest class of receive that may be posted now.
func (m *Machine) Level() Class { return m.level }

// Posted records a new receive.
func (m *Machine) Posted(c Class) {
	m.postedSizes |= uint64(c) << (2 * uint(m.posted))
	m.posted++
	m.toldKeep = max(m.toldKeep, c) // so that the peer hears if the level falls again
}

// PeerShort reports whether the peer is running out of credit. The owner must
// then fill the vacancies before long, if need be by moving unread bytes aside.
func (m *Machine) PeerShort() bool { return ahead(m.toldLimit, m.peerSeq) <= m.lowMark() }

func (m *Machine) lowMark() int { return max(m.g.Depth[m.level]/2, m.g.FewCredits) }

// Unread returns how many bytes have arrived that the program has not read.
func (m *Machine) Unread() int { return ahead(m.received, m.consumed) }

// PeerEnded reports whether the peer's stream has ended in good order.
func (m *Machine) PeerEnded() bool { return m.peerEnded }

// PeerAborted reports whether the peer has reset the connection.
func (m *Machine) PeerAborted() bool { return m.peerAborted }

// Consumed records that the program read n bytes. Only this raises the level,
// so a stalled reader pins nothing extra.
func (m *Machine) Consumed(n int) {
	m.consumed += uint32(n)
	m.used = max(m.used, m.asked)
	m.level = max(m.level, min(m.used, m.ceiling))
}

// Hungry reports whether traffic since the last Tick called for larger receives
// than a new connection's.
func (m *Machine) Hungry() bool { return m.used > 0 }

// Tick lowers the level to what traffic has needed since the last Tick.
func (m *Machine) Tick() {
	m.level = min(m.level, m.used)
	m.asked, m.used = 0, 0
}

// SetCeiling bounds the level.
func (m *Machine) SetCeiling(c Class) { m.ceiling, m.level = c, min(m.level, c) }

// SetReadBuffer fixes the window at n bytes, or with 0 lets it follow the
// level. Room that was already granted stays granted.
func (m *Machine) SetReadBuffer(n int) { m.readBuffer = min(n, MaxWindow) }

// SetWindowLimit bounds the window at n bytes, or with 0 lifts the bound. Room that
// was already granted stays granted.
func (m *Machine) SetWindowLimit(n int) { m.windowLimit = n }

// Granted returns how many unread bytes there can be with no further grant.
func (m *Machine) Granted() int {
	if m.peerEnded {
		return m.Unread()
	}
	return ahead(m.toldWindow, m.consumed)
}

func (m *Machine) windowSize() int {
	if m.windowLimit > 0 {
		return min(m.FullWindow(), m.windowLimit)
	}
	return m.FullWindow()
}

// FullWindow returns the window as it is without a limit.
func (m *Machine) FullWindow() int {
	if m.readBuffer > 0 {
		return m.readBuffer
	}
	return m.g.Window[m.level]
}

// newRoom returns how many bytes of window we could grant and have not.
func (m *Machine) newRoom() int { return ahead(m.consumed+uint32(m.windowSize()), m.toldWindow) }

// newCredit reports whether a header would raise the peer's credit.
func (m *Machine) newCredit() bool { return ahead(m.peerSeq+uint32(m.posted), m.toldLimit) > 0 }

// updateDue reports whether the peer needs a header from us. An update leaves
// the peer two credits above the low mark, so it takes two of the peer's
// messages to call for another, and an exchange of updates dies out.
func (m *Machine) updateDue() bool {
	switch {
	case m.owed:
		return true
	case m.PeerShort() && m.posted >= m.lowMark()+2:
		return true
	case m.toldKeep > m.level && anyAbove(m.postedSizes, m.level):
		return true
	case m.windowLimit > 0 && m.toldWindow == m.received && !m.peerEnded && m.newRoom() >= m.g.Payload[0]:
		return true // a limit rises in small steps, and the peer has used up the last
	}
	return !m.peerEnded && m.newRoom() >= (m.windowSize()+3)/4
}

// grant fills in the receiver's part of a header.
func (m *Machine) grant(h *Header) {
	m.toldWindow += uint32(max(m.newRoom(), 0))
	m.toldLimit, m.toldKeep, m.owed = m.peerSeq+uint32(m.posted), m.level, false
	h.Bufs, h.Ack, h.Sizes = uint16(m.posted), m.peerSeq, m.postedSizes
	h.Window, h.Keep = m.toldWindow, m.level
}

func (m *Machine) checkMessage(h *Header) error {
	n := int(h.Len) - HeaderLen
	switch {
	case h.Seq != m.peerSeq+1:
		return violation("sequence number %d in place of %d", h.Seq, m.peerSeq+1)
	case ahead(h.Seq, m.toldLimit) > 0:
		return violation("message %d was sent without credit", h.Seq)
	case h.Kind != KindData && h.Kind != KindDisConn && h.Kind != KindAbort:
		return violation("unknown message id %#x", uint8(h.Kind))
	case h.Kind != KindData && n > 0:
		return violation("the end of the stream carries %d bytes", n)
	case m.peerAborted || m.peerEnded && (n > 0 || h.Kind == KindDisConn):
		return violation("the stream goes on after its end")
	case n > ahead(m.toldWindow, m.received):
		return violation("%d bytes overrun a window of %d", n, ahead(m.toldWindow, m.received))
	}
	return nil
}

func (m *Machine) takeMessage(h *Header) {
	m.peerSeq = h.Seq
	m.posted--
	m.postedSizes >>= 2
	m.received += h.Len - HeaderLen
	m.asked = max(m.asked, h.Want)
	m.peerEnded = m.peerEnded || h.Kind == KindDisConn
	m.peerAborted = h.Kind == KindAbort
	m.owed = m.owed || h.Flags&flagConfirm != 0
}

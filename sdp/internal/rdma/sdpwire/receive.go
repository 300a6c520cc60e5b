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
	advertisedLimit  uint32
	advertisedWindow uint32
	advertisedKeep   Class
	ackDue           bool // a message is due whatever it says

	recvClass    Class // the class of receive that we post
	maxRecvClass Class // the highest level that memory allows
	peerWant     Class // the largest class that the peer had a use for since Tick
	neededClass  Class // the same, as far as the program has gone on to read
}

// RecvsToPost returns how many more receives should be posted.
func (m *Machine) RecvsToPost() int { return m.g.Depth[m.recvClass] - m.posted }

// RecvClass returns the largest class of receive that may be posted now.
func (m *Machine) RecvClass() Class { return m.recvClass }

// Posted records a new receive.
func (m *Machine) Posted(c Class) {
	m.postedSizes |= uint64(c) << (2 * uint(m.posted))
	m.posted++
	m.advertisedKeep = max(m.advertisedKeep, c) // so that the peer hears if the level falls again
}

// PeerLowOnCredit reports whether the peer is running out of credit. The owner must
// then fill the vacancies before long, if need be by moving unread bytes aside.
func (m *Machine) PeerLowOnCredit() bool { return ahead(m.advertisedLimit, m.peerSeq) <= m.lowWater() }

func (m *Machine) lowWater() int { return max(m.g.Depth[m.recvClass]/2, m.g.CoalesceCredits) }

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
	m.neededClass = max(m.neededClass, m.peerWant)
	m.recvClass = max(m.recvClass, min(m.neededClass, m.maxRecvClass))
}

// NeedsLargeRecvs reports whether traffic since the last Tick called for larger receives
// than a new connection's.
func (m *Machine) NeedsLargeRecvs() bool { return m.neededClass > 0 }

// Tick lowers the level to what traffic has needed since the last Tick.
func (m *Machine) Tick() {
	m.recvClass = min(m.recvClass, m.neededClass)
	m.peerWant, m.neededClass = 0, 0
}

// SetMaxRecvClass bounds the level.
func (m *Machine) SetMaxRecvClass(c Class) { m.maxRecvClass, m.recvClass = c, min(m.recvClass, c) }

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
	return ahead(m.advertisedWindow, m.consumed)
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
	return m.g.Window[m.recvClass]
}

// windowIncrement returns how many bytes of window we could grant and have not.
func (m *Machine) windowIncrement() int {
	return ahead(m.consumed+uint32(m.windowSize()), m.advertisedWindow)
}

// newCredit reports whether a header would raise the peer's credit.
func (m *Machine) newCredit() bool { return ahead(m.peerSeq+uint32(m.posted), m.advertisedLimit) > 0 }

// updateDue reports whether the peer needs a header from us. An update leaves
// the peer two credits above the low mark, so it takes two of the peer's
// messages to call for another, and an exchange of updates dies out.
func (m *Machine) updateDue() bool {
	switch {
	case m.ackDue:
		return true
	case m.PeerLowOnCredit() && m.posted >= m.lowWater()+2:
		return true
	case m.advertisedKeep > m.recvClass && anyAbove(m.postedSizes, m.recvClass):
		return true
	case m.windowLimit > 0 && m.advertisedWindow == m.received && !m.peerEnded && m.windowIncrement() >= m.g.Payload[0]:
		return true // a limit rises in small steps, and the peer has used up the last
	}
	return !m.peerEnded && m.windowIncrement() >= (m.windowSize()+3)/4
}

// grant fills in the receiver's part of a header.
func (m *Machine) grant(h *Header) {
	m.advertisedWindow += uint32(max(m.windowIncrement(), 0))
	m.advertisedLimit, m.advertisedKeep, m.ackDue = m.peerSeq+uint32(m.posted), m.recvClass, false
	h.Bufs, h.Ack, h.Sizes = uint16(m.posted), m.peerSeq, m.postedSizes
	h.Window, h.Keep = m.advertisedWindow, m.recvClass
}

func (m *Machine) checkMessage(h *Header) error {
	n := int(h.Len) - HeaderLen
	switch {
	case h.Seq != m.peerSeq+1:
		return violation("sequence number %d in place of %d", h.Seq, m.peerSeq+1)
	case ahead(h.Seq, m.advertisedLimit) > 0:
		return violation("message %d was sent without credit", h.Seq)
	case h.Kind != KindData && h.Kind != KindDisConn && h.Kind != KindAbort:
		return violation("unknown message id %#x", uint8(h.Kind))
	case h.Kind != KindData && n > 0:
		return violation("the end of the stream carries %d bytes", n)
	case m.peerAborted || m.peerEnded && (n > 0 || h.Kind == KindDisConn):
		return violation("the stream goes on after its end")
	case n > ahead(m.advertisedWindow, m.received):
		return violation("%d bytes overrun a window of %d", n, ahead(m.advertisedWindow, m.received))
	}
	return nil
}

func (m *Machine) applyMessage(h *Header) {
	m.peerSeq = h.Seq
	m.posted--
	m.postedSizes >>= 2
	m.received += h.Len - HeaderLen
	m.peerWant = max(m.peerWant, h.Want)
	m.peerEnded = m.peerEnded || h.Kind == KindDisConn
	m.peerAborted = h.Kind == KindAbort
	m.ackDue = m.ackDue || h.Flags&flagConfirm != 0
}

package sdpwire

// receiver is the half of a machine that grants credit and receives messages.
type receiver struct {
	peerSeq     uint32 // sequence number of the last message received
	posted      int    // receives posted and not yet completed
	postedSizes uint64 // their classes, with the oldest in the lowest bits
	received    uint32 // stream offset up to which bytes have arrived
	consumed    uint32 // stream offset up to which the program has read
	readBuffer  int    // the window that the program chose, or 0
	ownerWindow int    // the window that the owner chose, or 0
	peerEnded   bool
	peerAborted bool

	// These are what our last header told the peer.
	advertisedLimit  uint32
	advertisedWindow uint32
	advertisedFull   bool // the owner had raised the window to Capacity
	advertisedKeep   Class
	ackDue           bool // a message must be sent even if it grants nothing new

	recvClass    Class // the class of the receives that we post
	maxRecvClass Class // the largest class that memory allows
	peerWant     Class // the largest class that the peer has asked for since Tick
	neededClass  Class // what peerWant was at the last GrowRecvs
}

// RecvsToPost returns how many more receives should be posted.
func (m *Machine) RecvsToPost() int { return m.g.Depth[m.recvClass] - m.posted }

// RecvClass returns the largest class of receive that may be posted now.
func (m *Machine) RecvClass() Class { return m.recvClass }

// Posted records a new receive.
func (m *Machine) Posted(c Class) {
	m.postedSizes |= uint64(c) << (m.f.bits * uint(m.posted))
	m.posted++
	m.advertisedKeep = max(m.advertisedKeep, c) // so that an update is due if the class falls again
}

// PeerLowOnCredit reports whether the peer is running out of credit. The owner must
// then post receives soon, even if it has to copy unread bytes out of their buffers to
// do so.
func (m *Machine) PeerLowOnCredit() bool { return ahead(m.advertisedLimit, m.peerSeq) <= m.lowWater() }

// lowWater returns the credit at or below which the peer needs an update. At half the
// depth, the peer can keep sending while the update is on its way.
func (m *Machine) lowWater() int { return max(m.g.Depth[m.recvClass]/2, m.g.CoalesceCredits) }

// Unread returns how many bytes have arrived that the program has not read.
func (m *Machine) Unread() int { return ahead(m.received, m.consumed) }

// PeerEnded reports whether the peer's stream has ended in good order.
func (m *Machine) PeerEnded() bool { return m.peerEnded }

// PeerAborted reports whether the peer has reset the connection.
func (m *Machine) PeerAborted() bool { return m.peerAborted }

// Consumed records that the program read n bytes, and lets the receives grow.
func (m *Machine) Consumed(n int) {
	m.consumed += uint32(n)
	m.GrowRecvs(Classes - 1)
}

// GrowRecvs raises the receive class to what the peer has asked for, but not above most.
func (m *Machine) GrowRecvs(most Class) {
	m.neededClass = max(m.neededClass, min(m.peerWant, most))
	m.recvClass = max(m.recvClass, min(m.neededClass, m.maxRecvClass))
}

// NeedsLargeRecvs reports whether traffic since the last Tick has called for receives
// above the smallest class.
func (m *Machine) NeedsLargeRecvs() bool { return m.neededClass > 0 }

// Tick lowers the receive class to what traffic has needed since the last Tick. The
// owner calls it periodically.
func (m *Machine) Tick() {
	m.recvClass = min(m.recvClass, m.neededClass)
	m.peerWant, m.neededClass = 0, 0
}

// SetMaxRecvClass limits the receive class to c, and lowers it now if necessary.
func (m *Machine) SetMaxRecvClass(c Class) { m.maxRecvClass, m.recvClass = c, min(m.recvClass, c) }

// SetReadBuffer fixes the window at n bytes. If n is 0, the window follows the receive
// class. A window that was already advertised is never taken back.
func (m *Machine) SetReadBuffer(n int) {
	was := m.Capacity()
	m.readBuffer = min(n, MaxWindow)
	// A peer that is out of room must hear of more, however little it is.
	m.ackDue = m.ackDue || m.Capacity() > was && m.advertisedWindow == m.received
}

// SetWindow makes the window n bytes, but at most Capacity, or UsualWindow if n is 0. A
// window that was already advertised is never taken back.
func (m *Machine) SetWindow(n int) { m.ownerWindow = n }

// Granted returns how many unread bytes there can be with no further grant.
func (m *Machine) Granted() int {
	if m.peerEnded {
		return m.Unread()
	}
	return ahead(m.advertisedWindow, m.consumed)
}

func (m *Machine) windowSize() int {
	if m.ownerWindow > 0 {
		return min(m.Capacity(), m.ownerWindow)
	}
	return m.UsualWindow()
}

// Capacity returns the largest window that SetWindow can give.
func (m *Machine) Capacity() int {
	if m.readBuffer > 0 {
		return m.readBuffer
	}
	return m.g.Capacity
}

func (m *Machine) atCapacity() bool { return m.ownerWindow >= m.Capacity() }

// UsualWindow returns the size that the window would have without SetWindow.
func (m *Machine) UsualWindow() int {
	if m.readBuffer > 0 {
		return m.readBuffer
	}
	return m.g.Window[m.recvClass]
}

// windowIncrement returns how far a header sent now would advance the window.
func (m *Machine) windowIncrement() int {
	return ahead(m.consumed+uint32(m.windowSize()), m.advertisedWindow)
}

// newCredit reports whether a header would raise the peer's credit.
func (m *Machine) newCredit() bool { return ahead(m.peerSeq+uint32(m.posted), m.advertisedLimit) > 0 }

// updateDue reports whether the peer needs a header from us. An update for credit
// leaves the peer two credits above the low-water mark. It then takes two of the
// peer's messages to call for another, so an exchange of updates dies out. An update
// for the window waits for a quarter of it, which avoids what TCP calls silly window
// syndrome.
func (m *Machine) updateDue() bool {
	size := m.windowSize()
	increment := ahead(m.consumed+uint32(size), m.advertisedWindow)
	switch {
	case m.ackDue:
		return true
	case m.PeerLowOnCredit() && m.posted >= m.lowWater()+2:
		return true
	case m.advertisedKeep > m.recvClass && m.f.anyAbove(m.postedSizes, m.recvClass):
		return true
	case m.ownerWindow > 0 && m.advertisedWindow == m.received && !m.peerEnded && increment >= m.g.Payload[0]:
		// The owner moves its window in steps that are too small for the rule below, so
		// send each one as soon as the peer has used up its room. While the window stays
		// at its capacity, small reads share an update again.
		return !m.advertisedFull || !m.atCapacity() || increment >= size/32
	}
	return !m.peerEnded && 4*int64(increment) >= int64(size)
}

// grant fills in the receiver's part of a header, and records what it advertised.
func (m *Machine) grant(h *Header) {
	m.advertisedWindow += uint32(max(m.windowIncrement(), 0))
	m.advertisedLimit, m.advertisedKeep, m.ackDue = m.peerSeq+uint32(m.posted), m.recvClass, false
	m.advertisedFull = m.atCapacity()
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
	m.postedSizes = m.f.skip(m.postedSizes, 1)
	m.received += h.Len - HeaderLen
	m.peerWant = max(m.peerWant, h.Want)
	m.peerEnded = m.peerEnded || h.Kind == KindDisConn
	m.peerAborted = h.Kind == KindAbort
	m.ackDue = m.ackDue || h.Flags&flagConfirm != 0
}

package sdpwire

// receiver is the half of a machine that grants credit and receives messages.
type receiver struct {
	peerSeq     uint32 // sequence number of the last message received
	posted      int    // receives posted and not yet completed
	postedSizes uint64 // their classes, with the oldest in the lowest bits
	received    uint32 // stream offset up to which bytes have arrived
	consumed    uint32 // stream offset up to which the program has read
	readBuffer  int    // the window that the program chose, or 0
	windowLimit int    // the largest window that memory allows, or 0
	peerEnded   bool
	peerAborted bool

	// These are what our last header told the peer.
	advertisedLimit  uint32
	advertisedWindow uint32
	advertisedKeep   Class
	ackDue           bool // a message must be sent even if it grants nothing new

	recvClass    Class // the class of the receives that we post
	maxRecvClass Class // the largest class that memory allows
	peerWant     Class // the largest class that the peer has asked for since Tick
	neededClass  Class // what peerWant was when the program last read
}

// RecvsToPost returns how many more receives should be posted.
func (m *Machine) RecvsToPost() int { return m.g.Depth[m.recvClass] - m.posted }

// RecvClass returns the largest class of receive that may be posted now.
func (m *Machine) RecvClass() Class { return m.recvClass }

// Posted records a new receive.
func (m *Machine) Posted(c Class) {
	m.postedSizes |= uint64(c) << (2 * uint(m.posted))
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

// Consumed records that the program read n bytes. Nothing else raises the receive
// class, so a stalled reader pins no extra memory.
func (m *Machine) Consumed(n int) {
	m.consumed += uint32(n)
	m.neededClass = max(m.neededClass, m.peerWant)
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
func (m *Machine) SetReadBuffer(n int) { m.readBuffer = min(n, MaxWindow) }

// SetWindowLimit limits the window to n bytes, or removes the limit if n is 0. A
// window that was already advertised is never taken back.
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

// FullWindow returns the size that the window would have without SetWindowLimit.
func (m *Machine) FullWindow() int {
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
	switch {
	case m.ackDue:
		return true
	case m.PeerLowOnCredit() && m.posted >= m.lowWater()+2:
		return true
	case m.advertisedKeep > m.recvClass && anyAbove(m.postedSizes, m.recvClass):
		return true
	case m.windowLimit > 0 && m.advertisedWindow == m.received && !m.peerEnded && m.windowIncrement() >= m.g.Payload[0]:
		// A limit rises in steps that are too small for the rule below, so send
		// each one as soon as the peer has used up its window.
		return true
	}
	return !m.peerEnded && m.windowIncrement() >= (m.windowSize()+3)/4
}

// grant fills in the receiver's part of a header, and records what it advertised.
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

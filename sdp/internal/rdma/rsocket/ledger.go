package rsocket

const (
	// The ring is advertised a half at a time, since librdmacm has room for only
	// two advertisements.
	halfSize   = 64 << 10
	ringSize   = 2 * halfSize
	tableSlots = 2
	ourCredits = 128
)

// A ledger keeps what each end has granted the other, and checks the peer's
// messages against that. It does no I/O.
type ledger struct {
	peer hello

	// What we granted. The byte counts run from the start of the stream.
	advertised, received, read uint64
	taken, granted             uint16 // data messages that came, and their limit
	peerSlot                   uint32 // of the peer's table, for our next entry

	// What the peer granted. Entries are copied here and checked when they come,
	// since the peer can change the table at any time.
	targets     [tableSlots]entry // by slot; a length of 0 is none
	current     int               // the slot that is being filled
	vacant      int               // the slot of the peer's next entry
	sent, limit uint16

	peerEnded  bool // its stream is complete
	peerClosed bool // and it takes no more
}

func newLedger(peer hello) ledger {
	return ledger{
		peer: peer, advertised: halfSize, granted: ourCredits, peerSlot: 1,
		targets: [tableSlots]entry{peer.first}, vacant: 1, limit: peer.credits,
	}
}

// receive takes a message that came with a write of n bytes.
func (l *ledger) receive(m message, n uint32, table []byte) error {
	switch op := m &^ payloadMask; {
	case l.peerClosed:
	case op == opData:
		return l.receiveData(uint32(m), n)
	case op == opGrant:
		return l.receiveGrant(uint16(m), n, table)
	case m == msgDisconnect:
		l.peerEnded, l.peerClosed = true, true
	case m == msgShutdown:
		l.peerEnded = true
	case op != opControl && op != opInternal:
		return violation("sent message %#08x, of a kind that we did not offer", uint32(m))
	}
	return nil
}

func (l *ledger) receiveData(count, written uint32) error {
	room := min(l.advertised-l.received, halfSize-l.received%halfSize)
	switch {
	case l.peerEnded:
		return violation("sent data after the end of its stream")
	case l.taken == l.granted:
		return violation("sent data without a credit")
	case count != written:
		return violation("announced %d bytes and wrote %d", count, written)
	case uint64(count) > room:
		return violation("sent %d bytes to a buffer with room for %d", count, room)
	}
	l.taken++
	l.received += uint64(count)
	return nil
}

func (l *ledger) receiveGrant(limit uint16, written uint32, table []byte) error {
	if left := limit - l.sent; left < l.limit-l.sent || left > l.peer.credits {
		return violation("moved its credit limit from %d to %d, with %d sent and a queue of %d", l.limit, limit, l.sent, l.peer.credits)
	}
	l.limit = limit
	// Going by the length of the write, and not by what is in the slot, keeps us
	// from reading a later entry that is only half there.
	switch {
	case written == 0:
		return nil
	case written != entryLen:
		return violation("wrote an advertisement of %d bytes", written)
	case l.targets[l.vacant].length > 0:
		return violation("advertised more than the %d buffers that we have slots for", tableSlots)
	}
	slot := table[l.vacant*entryLen:][:entryLen]
	e := parseEntry(slot, byteOrder(bigEndianHost))
	clear(slot)
	if err := e.checkBuffer(); err != nil {
		return err
	}
	l.targets[l.vacant], l.vacant = e, (l.vacant+1)%tableSlots
	return nil
}

func (l *ledger) Unread() int { return int(l.received - l.read) }

func (l *ledger) halfFree() bool { return l.advertised-l.read <= halfSize }

// grantDue reports whether the peer should hear of new room or credit. Credit
// comes back as messages arrive, not as they are read, so only bytes fill us up.
func (l *ledger) grantDue() bool {
	return !l.peerEnded && (l.halfFree() || l.granted-l.taken <= ourCredits/2)
}

// grant renews the peer's credit, and returns the message that says so.
func (l *ledger) grant() message {
	l.granted = l.taken + ourCredits
	return opGrant | message(l.granted)
}

// advertise gives up the free half. It returns its offset in the ring, and the
// address of the peer's slot for it.
func (l *ledger) advertise() (offset, slot uint64) {
	offset, slot = l.advertised%ringSize, l.peer.table.addr+uint64(l.peerSlot)*entryLen
	l.advertised += halfSize
	l.peerSlot = (l.peerSlot + 1) % l.peer.table.length
	return offset, slot
}

// credits returns how many data messages may be sent. librdmacm keeps no
// receives for other messages and reposts only inside its program's calls, so a
// few credits are left unused: our grants and closing messages then never wait for it.
func (l *ledger) credits() int { return int(l.limit-l.sent) - min(int(l.peer.credits)/4, 8) }

// room returns the most bytes that the next data message may carry.
func (l *ledger) room() int {
	if l.credits() <= 0 {
		return 0
	}
	return int(min(l.targets[l.current].length, maxMessage))
}

// spend takes a credit and n bytes of room, and returns where the bytes go.
func (l *ledger) spend(n int) (addr uint64, rkey uint32) {
	t := &l.targets[l.current]
	addr = t.addr
	t.addr += uint64(n)
	if t.length -= uint32(n); t.length == 0 {
		l.current = (l.current + 1) % tableSlots
	}
	l.sent++
	return addr, t.rkey
}

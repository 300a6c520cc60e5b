package companion

// moves is the state machine of one end of a connection that can change its path. It keeps
// only counters, and its owner holds the bytes and does the I/O. It must stay comparable,
// because the exhaustive search uses it as a map key.
//
// The counts of bytes leave out those of the latest path until we have left it, so that
// Read and Write need not touch them.
type moves struct {
	number uint32 // of the latest path
	up     bool   // we have not left that path

	// Our direction.
	mayMove  bool // the peer is certain to keep what arrives on the path
	sending  bool // our bytes go on the path
	leaveDue bool // the peer may be using the path, and has not been told that we have left
	sent     uint64
	peerHas  uint64 // how many of them the peer has said that it has

	// The peer's direction.
	moveCame bool // its Move for the path has come
	received uint64
	early    pathBytes // what the path brought, if we left it before that Move
	ended    bool
	length   uint64 // of the whole stream, if it has ended
	// payload is how many bytes of a Data frame are yet to come. We have the first repeated of them.
	payload, repeated int

	peerClosed, peerReset bool
}

// pathBytes says what arrived on a path.
type pathBytes struct {
	count uint64
	ended bool
}

// newMoves returns the state after the proof, with both directions on path 0.
func newMoves() moves { return moves{up: true, mayMove: true, sending: true, moveCame: true} }

// following reports whether the peer's next bytes come on the path.
func (m *moves) following() bool { return m.up && m.moveCame }

// complete reports whether the peer's whole stream has arrived.
func (m *moves) complete() bool { return m.ended && m.received == m.length }

// mayAdopt reports whether a path of that number may take the place of the one that we have
// left. Until the peer's Move has come, we don't know where the old one's bytes belong.
func (m *moves) mayAdopt(number uint32) bool {
	return !m.up && number > m.number && m.early == pathBytes{} && !m.peerClosed
}

// adopt takes a new path. The acceptor has done so before the dialler can. The peer has left
// the old path by now, so it need not be told that we have.
func (m *moves) adopt(number uint32, dialler bool) {
	m.number, m.up, m.mayMove, m.moveCame, m.leaveDue = number, true, dialler, false, false
}

// move starts to send on the path if that is possible, and returns the frame that says so.
func (m *moves) move() (_ frame, ok bool) {
	if !m.up || !m.mayMove || m.sending {
		return frame{}, false
	}
	m.sending = true
	return frame{kind: frameMove, count: m.number, offset: m.sent}, true
}

// leave records that the path is down, with what it accepted from us and what it brought.
func (m *moves) leave(accepted uint64, brought pathBytes) error {
	m.up, m.leaveDue, m.sending = false, m.sending || m.moveCame, false
	m.sent += accepted
	if !m.moveCame {
		m.early = brought
		return nil
	}
	return m.take(brought)
}

func (m *moves) take(brought pathBytes) error {
	if m.ended && brought.count > 0 {
		return violation("the stream goes on after its end")
	}
	if m.received += brought.count; brought.ended && !m.ended {
		m.ended, m.length = true, m.received
	}
	return nil
}

// announce returns the Leave that must come before we send anything on the companion, if
// that has not been sent yet.
func (m *moves) announce() (_ frame, ok bool) {
	ok, m.leaveDue = m.leaveDue, false
	return frame{kind: frameLeave, count: m.number, offset: m.received}, ok
}

// close returns the frame that says that the program has closed, which stands for a Leave too.
func (m *moves) close(reset bool) frame {
	m.leaveDue = false
	return frame{kind: frameClose, reset: reset, count: m.number, offset: m.received}
}

// lacking returns how many of the last n bytes that we sent the peer may not have.
func (m *moves) lacking(n int) int { return int(min(uint64(n), m.sent-m.peerHas)) }

// data returns the header for n bytes, the first of which lies back bytes before the
// end of what we have sent. With back 0 they are new.
func (m *moves) data(back, n int) frame {
	return frame{kind: frameData, count: uint32(n), offset: m.sent - uint64(back)}
}

// end returns the frame that ends our direction.
func (m *moves) end() frame { return frame{kind: frameEnd, offset: m.sent} }

// endsPath reports whether the owner must leave the path before it applies the frame.
func (m *moves) endsPath(f frame) bool {
	return m.up && (f.kind == frameClose || f.kind == frameLeave && f.count == m.number)
}

// apply takes a frame from the peer. After an error the connection must end.
func (m *moves) apply(f frame) error {
	switch {
	case f.kind == framePing:
		return nil
	case f.kind == frameLeave || f.kind == frameClose:
		return m.applyLeave(f)
	case m.following():
		return violation("a frame of kind %d came before the Leave for path %d", f.kind, m.number)
	case f.kind == frameMove:
		return m.applyMove(f)
	case f.kind == frameEnd:
		if f.offset < m.received || m.ended && f.offset != m.length {
			return violation("the stream can't end at offset %d", f.offset)
		}
		m.ended, m.length = true, f.offset
	case f.offset > m.received:
		return violation("bytes at offset %d leave a gap after %d", f.offset, m.received)
	case m.ended && f.offset+uint64(f.count) > m.length:
		return violation("the stream goes on after its end")
	default:
		m.payload, m.repeated = int(f.count), int(min(m.received-f.offset, uint64(f.count)))
	}
	return nil
}

func (m *moves) applyLeave(f frame) error {
	switch {
	case f.offset > m.sent:
		return violation("it has %d bytes, of %d that were sent", f.offset, m.sent)
	case m.peerClosed:
		return violation("a frame of kind %d came after Close", f.kind)
	case f.kind == frameLeave && f.count > m.number: // a Close may name one that only the acceptor got
		return violation("it leaves path %d, and the latest is %d", f.count, m.number)
	}
	m.peerHas = max(m.peerHas, f.offset)
	m.peerClosed, m.peerReset = f.kind == frameClose, f.reset
	return nil
}

func (m *moves) applyMove(f frame) error {
	switch {
	case f.offset != m.received || m.ended && !m.complete():
		return violation("it moves at offset %d, after %d bytes", f.offset, m.received)
	case f.count > m.number || m.moveCame:
		return violation("it moves to path %d, which is not on offer", f.count)
	case f.count < m.number:
		return nil // That path brought nothing, or we would not have taken another.
	}
	if err := m.take(m.early); err != nil {
		return err
	}
	m.moveCame, m.mayMove, m.early = true, true, pathBytes{}
	m.leaveDue = m.leaveDue || !m.up
	return nil
}

// arrived takes the next n bytes of a Data frame, and returns how many of the first we have already.
func (m *moves) arrived(n int) (repeated int) {
	repeated = min(n, m.repeated)
	m.payload, m.repeated, m.received = m.payload-n, m.repeated-repeated, m.received+uint64(n-repeated)
	return repeated
}

package sdpwire

// A Geometry holds the sizes of a machine's buffers and queues. The exhaustive search
// uses a small one to bound the number of states.
type Geometry struct {
	// Payload is how many stream bytes fit in a receive of each class. The wire
	// format fixes it.
	Payload [Classes]int
	// Depth is how many receives are kept posted, and Window how many unread bytes
	// are usually allowed, while the machine posts receives of that class.
	Depth, Window [Classes]int
	// Capacity is how far the owner may raise the window when unread bytes pile up.
	Capacity int
	// Slots is the depth of the send queue.
	Slots int
	// SignalEvery is the longest run of sends that asks for no completion. Only a
	// completion frees slots, so it must be under Slots - CoalesceSlots.
	SignalEvery int
	// Writes start to share messages when only CoalesceSlots slots are free or
	// only CoalesceCredits credits are left, so that the last ones carry full
	// messages.
	CoalesceSlots, CoalesceCredits int
}

// Standard is the geometry of real connections. The receives of the smallest class
// take 6 KiB, which is what an idle connection keeps registered. Those of class 3
// hold over 1 MiB, so that a bulk sender need not wait for credit. Those of the last class,
// with their window, keep in flight the 2.5 MB that 200 Gb/s hold at a round trip of 100 us.
var Standard = Geometry{
	Payload:         [Classes]int{480, 4<<10 + 32, 16<<10 + 32, 64<<10 + 32, 256<<10 + 32},
	Depth:           [Classes]int{12, 16, 16, 20, 20},
	Window:          [Classes]int{256 << 10, 256 << 10, 512 << 10, 2 << 20, 4 << 20},
	Capacity:        4 << 20,
	Slots:           16,
	SignalEvery:     10,
	CoalesceSlots:   4,
	CoalesceCredits: 5,
}

// ClassFor returns the smallest class that holds n bytes, or else the largest.
func (g *Geometry) ClassFor(n int) Class {
	c := Class(0)
	for c < Classes-1 && g.Payload[c] < n {
		c++
	}
	return c
}

const (
	// dataCredits is the credit that a message with stream bytes needs: one for
	// itself, one for a later update, and one for the end of the stream.
	dataCredits = 3
	// minBufs is the least credit that a hello may grant. It is two above the lowest
	// low-water mark, as updateDue requires.
	minBufs = dataCredits + 2
)

// A Machine is the protocol state of one end of a connection. It keeps only counters,
// and its owner holds the bytes. The owner reports each event to the machine, and then
// posts whatever messages Next returns. A Machine must stay comparable, because the
// exhaustive search uses it as a map key.
type Machine struct {
	g *Geometry
	f *sizeFormat
	sender
	receiver
}

// NewMachine returns a machine with no receive posted yet.
func NewMachine(g *Geometry) Machine {
	return Machine{g: g, f: &twoBits, receiver: receiver{maxRecvClass: Classes - 1}}
}

// Hello returns our hello or reply, which grants the receives posted so far.
func (m *Machine) Hello(kind Kind) Hello {
	h := Hello{Header: Header{Kind: kind}, Newest: Version, Oldest: Version}
	m.grant(&h.Header)
	return h
}

// Start applies the peer's hello or reply. The dialler must then send the first
// message. The acceptor sends nothing until that arrives, as iWARP requires. The owner
// always offers FeatureLarge, and until now has posted only class 0.
func (m *Machine) Start(peer Hello) {
	if peer.Features&FeatureLarge != 0 {
		m.f = &threeBits
	}
	m.limit, m.sizes = uint32(peer.Bufs), peer.Sizes&m.f.mask(int(peer.Bufs))
	m.window, m.peerKeep = peer.Window, peer.Keep
	m.awaitingFirst = peer.Kind == KindHello
	// With an answer to go on from, the dialler's next step in the proof serves as that message.
	m.ackDue = !m.awaitingFirst && peer.Answer == ""
}

// Receive applies the header of the message that filled our oldest receive. After an
// error the machine is unchanged, and the connection must end.
func (m *Machine) Receive(h *Header) error {
	if err := m.checkMessage(h); err != nil {
		return err
	}
	if err := m.checkGrant(h); err != nil {
		return err
	}
	m.applyMessage(h)
	m.applyGrant(h)
	return nil
}

// Quiet is a quick test for the usual state between small messages: no bytes are unread, the peer has
// enough credit, and Next would return false.
func (m *Machine) Quiet() bool {
	size := m.UsualWindow()
	return m.buffered|m.Unread()|m.ownerWindow == 0 && m.sizes == 0 && m.advertisedKeep == 0 &&
		!m.ending && !m.ackDue && !m.askDue && !m.PeerLowOnCredit() &&
		4*int64(ahead(m.consumed+uint32(size), m.advertisedWindow)) < int64(size)
}

// ahead returns how far a is past b, for counters that wrap.
func ahead(a, b uint32) int { return int(int32(a - b)) }

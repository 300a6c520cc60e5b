package sdpwire

// A Geometry holds a machine's sizes. Tests shrink them.
type Geometry struct {
	Payload         [Classes]int // stream bytes in a receive; fixed by the wire format
	Depth           [Classes]int // receives kept posted at each level
	Window          [Classes]int // unread bytes allowed at each level
	Slots           int          // depth of the send queue
	SignalEvery     int          // longest run of sends without a completion
	CoalesceSlots   int          // free slots at which writes start to coalesce
	CoalesceCredits int          // credit at which they do, so that the last receives go out full
}

// Standard is the geometry of real connections.
var Standard = Geometry{
	Payload:         [Classes]int{480, 4<<10 + 32, 16<<10 + 32, 64<<10 + 32},
	Depth:           [Classes]int{12, 16, 16, 20},
	Window:          [Classes]int{256 << 10, 256 << 10, 512 << 10, 2 << 20},
	Slots:           16,
	SignalEvery:     6,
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
	// dataCredits is what stream bytes need: one credit for themselves, one for
	// a later update and one for the end of the stream.
	dataCredits = 3
	// minBufs lets an update lift the peer clear of the mark that calls for one.
	minBufs = dataCredits + 2
)

// A Machine is one end of a connection. It counts, and its owner holds the
// bytes: the owner reports what happened and posts what Next returns.
// Machines are comparable, which the exhaustive search relies on.
type Machine struct {
	g *Geometry
	sender
	receiver
}

// NewMachine returns a machine with no receive posted yet.
func NewMachine(g *Geometry) Machine {
	return Machine{g: g, receiver: receiver{maxRecvClass: Classes - 1}}
}

// Hello returns our hello or reply, which grants the receives posted so far.
func (m *Machine) Hello(kind Kind) Hello {
	h := Hello{Header: Header{Kind: kind}, Newest: Version, Oldest: Version}
	m.grant(&h.Header)
	return h
}

// Start takes the peer's hello or reply. The dialler then owes the first
// message, and the acceptor is mute until it arrives, as iWARP requires.
func (m *Machine) Start(peer Hello) {
	m.limit, m.sizes = uint32(peer.Bufs), peer.Sizes&sizeMask(int(peer.Bufs))
	m.window, m.peerKeep = peer.Window, peer.Keep
	m.awaitingFirst = peer.Kind == KindHello
	m.ackDue = !m.awaitingFirst
}

// Receive takes the header of the message that filled our oldest receive.
// After an error the machine is unchanged, and the connection must end.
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

// sizeMask covers the classes of n receives.
func sizeMask(n int) uint64 { return 1<<(2*uint(n)) - 1 }

// anyAbove reports whether sizes holds a class larger than keep.
func anyAbove(sizes uint64, keep Class) bool {
	const low, high = 0x5555555555555555, 0xaaaaaaaaaaaaaaaa
	switch keep {
	case 0:
		return sizes != 0
	case 1:
		return sizes&high != 0
	case 2:
		return sizes&(sizes>>1)&low != 0
	}
	return false
}

// ahead returns how far a is past b, for counters that wrap.
func ahead(a, b uint32) int { return int(int32(a - b)) }

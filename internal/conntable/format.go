// Package conntable is the table in which a process shows its listeners and connections to
// sdpctl conns. The table is a memfd that the process maps, and that another process opens through
// /proc. So looking needs nothing from the program, and works even while that is stopped.
//
// This package has the format and the writer. Package inspect is the reader.
package conntable

import (
	"bytes"
	"net/netip"
	"strings"
	"sync/atomic"
)

// The file is a Header and then Rows, in the host's byte order. A change that an earlier reader
// would misread needs a new Version.
const (
	FileName = "sdpnet-conns"
	Magic    = "sdpconns"
	Version  = 1

	HeaderSize = 4096
	RowSize    = 384
	MaxRows    = 1 << 18
)

// A Header starts the file.
type Header struct {
	Magic   [len(Magic)]byte
	Version uint32
	// PID is the writer's, in its own namespace. A child has its parent's table until it calls exec.
	PID uint32
	// Unlisted counts the listeners and connections for which there was no row.
	Unlisted Counter
	_        [40]byte
	Totals   [63]NamedTotal
}

// A NamedTotal is one of the process's counters. An unused one has no name.
type NamedTotal struct {
	Name  [32]byte
	Label [24]byte
	Value Counter
}

// The names of the totals. The comments say what the label is.
const (
	TotalDialed       = "dialed"        // the transport
	TotalAccepted     = "accepted"      // the transport
	TotalMissed       = "missed"        // the transport
	TotalFallbacks    = "fallbacks"     // the reason
	TotalFailedProofs = "failed_proofs" // the reason
	TotalMoves        = "moves"         // the reason
	TotalDialWaits    = "dial_waits"
	TotalDialWaitTime = "dial_wait_ns"
)

// TrafficTotals names the totals that hold, by transport, the Traffic of the process's earlier
// tables. The rows have the rest.
var TrafficTotals = [len(Traffic{})]string{"bytes_read", "bytes_written", "credit_stalls", "memory_stalls"}

// Traffic holds the counts that are summed over all connections, open and closed.
type Traffic [4]uint64

// The indexes of Traffic.
const (
	BytesRead = iota
	BytesWritten
	CreditStalls
	MemoryStalls
)

// A Counter is a number that one goroutine at a time changes, and that anyone may load.
type Counter struct{ n atomic.Uint64 }

func (c *Counter) Load() uint64 { return c.n.Load() }

// A Kind says what a row stands for.
type Kind uint8

// The kinds of row.
const (
	Free     Kind = iota
	Dialed        // a connection
	Accepted      // a connection
	Listener      // one transport of a listener, whose rows have the same Serial
)

// A State has bits for what has happened to a connection that is not plain TCP.
type State uint32

// The bits of a State.
const (
	ReadEnded State = 1 << iota
	WriteEnded
	Failed
	Closing
)

// A Row describes a connection, or one transport of a listener. A row keeps its Transport when it is
// used again, and its Traffic goes on from where it was. So the sum over all rows never falls,
// however a reader races with connections that close.
type Row struct {
	// Seq is odd while any field that is not atomic is changing.
	Seq       atomic.Uint32
	Kind      Kind
	Transport uint8 // a settings.Transport
	OnTCP     bool8 // the connection has moved there
	_         byte
	Serial    uint64 // tells the row from all others that the process has had
	Local     Address
	Zone      [16]byte // of whichever address has one

	// The rest of a listener's row is its Note.

	Remote Address
	// PeerPort is the port that a shared-memory peer has for itself, which Remote may not show.
	PeerPort uint16
	FD       int32    // of a plain TCP connection
	Reason   [16]byte // why it is on TCP
	Device   [64]byte
	_        [4]byte // which a 32-bit processor would not add by itself
	Start    Traffic // the row's, when the connection began

	// Reading and writing may run on different processors, so they have separate pairs of cache lines.
	Read  Counter
	State atomic.Uint32
	Moves uint32
	_     [48]byte

	Written   Counter
	Companion Gauges
	_         [16]byte
	Stream    Gauges
	_         [24]byte
}

// A bool8 is true unless it is 0. A bool would be invalid if a file gave it any other value than 0 or 1.
type bool8 = uint8

// Gauges are what one layer of a connection knows about its buffers. A reader adds those of the layers up.
// Their methods do nothing to a nil pointer, which is what a layer has while it is not listed.
type Gauges struct {
	Arrived      Counter // bytes for the program, in all
	Unsent       Counter // bytes that are waiting to be sent
	Pinned       Counter
	CreditStalls Counter
	MemoryStalls Counter
}

func (g *Gauges) AddArrived(n int) {
	if g != nil {
		g.Arrived.Add(n)
	}
}

func (g *Gauges) SetUnsent(n int) {
	if g != nil {
		g.Unsent.Set(n)
	}
}

func (g *Gauges) AddPinned(n int) {
	if g != nil {
		g.Pinned.Add(n)
	}
}

func (g *Gauges) AddStalls(credit, memory uint64) {
	if g != nil {
		g.CreditStalls.Add(int(credit))
		g.MemoryStalls.Add(int(memory))
	}
}

// Leave clears what a layer takes with it when it stops reporting.
func (g *Gauges) Leave() {
	if g != nil {
		g.Unsent.Set(0)
		g.Pinned.Set(0)
	}
}

// Traffic returns the counts of all the connections that have had the row.
func (r *Row) Traffic() Traffic {
	return Traffic{
		BytesRead: r.Read.Load(), BytesWritten: r.Written.Load(),
		CreditStalls: r.Stream.CreditStalls.Load() + r.Companion.CreditStalls.Load(),
		MemoryStalls: r.Stream.MemoryStalls.Load() + r.Companion.MemoryStalls.Load(),
	}
}

// Update brackets a change to the fields that are not atomic. One goroutine at a time may call it.
func (r *Row) Update(change func()) {
	r.Seq.Add(1)
	change()
	r.Seq.Add(1)
}

// An Address is an IP address and a port. IPv4 is mapped into IPv6.
type Address struct {
	IP   [16]byte
	Port uint16
}

func addressOf(a netip.AddrPort) Address { return Address{a.Addr().As16(), a.Port()} }

// SetText fills a field with as much of text as fits.
func SetText(field []byte, text string) { clear(field[copy(field, text):]) }

// Text returns a field's text, with a question mark for anything but printable ASCII. The field
// may have come from any program, and the text goes to a terminal.
func Text(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, string(field))
}

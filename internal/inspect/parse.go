package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
)

const (
	// batch is how many rows are read at a time.
	batch = 256
	// rereads is how often a row that is changing is read again. A change takes well under a
	// microsecond, but a stopped process may never finish one.
	rereads = 3
)

// An origin is what a connection's row says beyond what is shown.
type origin struct {
	index     int
	kind      conntable.Kind
	transport settings.Transport
	state     conntable.State
	fd        int
	peerPort  uint16
	inode     uint64 // of the socket that fd is now, or 0
}

// Parse reads a table, which may be changing. It reads by copying, so a file that shrinks can't
// crash it. The process's PID is the one in its own namespace. The counts and states that only the
// kernel or the peer knows are left out, and TCP connections that have closed are left in.
func Parse(file io.ReaderAt) (Process, error) {
	h, err := readHeader(file)
	if err != nil {
		return Process{}, err
	}
	p := Process{PID: int(h.PID), Listeners: []Listener{}, Conns: []Conn{}, Totals: totalsOf(h)}
	listeners := map[uint64]*Listener{}
	rows := newRowReader(file, batch)
	again := newRowReader(file, 1)
	for first := 0; first < conntable.MaxRows; first += batch {
		n, err := rows.read(first)
		if err != nil {
			return Process{}, err
		}
		for i := range n {
			row, steady := rows.row(i)
			for try := 0; !steady && try < rereads; try++ {
				if n, _ := again.read(first + i); n == 1 {
					row, steady = again.row(0)
				}
			}
			transport := settings.Transport(row.Transport)
			if row.Kind != conntable.Listener && transport != settings.TCP && settings.AllTransports.Has(transport) {
				p.Totals.addTraffic(transport.String(), row.Traffic())
			}
			switch {
			case !steady:
			case row.Kind == conntable.Listener:
				addListener(listeners, row)
			case row.Kind == conntable.Dialed, row.Kind == conntable.Accepted:
				p.Conns = append(p.Conns, connOf(row, first+i))
			}
		}
		if n < batch {
			break
		}
	}
	for _, serial := range slices.Sorted(maps.Keys(listeners)) {
		p.Listeners = append(p.Listeners, *listeners[serial])
	}
	slices.SortFunc(p.Conns, func(a, b Conn) int { return cmp.Compare(a.ID, b.ID) })
	return p, nil
}

func readHeader(file io.ReaderAt) (*conntable.Header, error) {
	h := new(conntable.Header)
	switch _, err := file.ReadAt(h.Bytes(), 0); {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, fmt.Errorf("reading its table: %w", err)
	case h.Magic == [len(h.Magic)]byte{}:
		return nil, ErrNoTable // It is being made.
	case string(h.Magic[:]) != conntable.Magic:
		return nil, errors.New("its table is damaged: it does not start with " + conntable.Magic)
	case h.Version != conntable.Version:
		return nil, fmt.Errorf("its table has format %d, and this sdpctl reads format %d: use the sdpctl of the program's release", h.Version, conntable.Version)
	case err != nil:
		return nil, errors.New("its table is damaged: the header is cut short")
	}
	return h, nil
}

// A rowReader copies rows three times over. A copy takes its bytes in no fixed order, so the middle
// one is known to be whole only if the other two show that nothing changed around it.
type rowReader struct {
	file   io.ReaderAt
	copies [3][]conntable.Row
}

func newRowReader(file io.ReaderAt, size int) *rowReader {
	r := &rowReader{file: file}
	for i := range r.copies {
		r.copies[i] = make([]conntable.Row, size)
	}
	return r
}

// read returns how many rows there were from first on, up to the reader's size.
func (r *rowReader) read(first int) (int, error) {
	rows := len(r.copies[0])
	for _, into := range r.copies {
		n, err := r.file.ReadAt(conntable.RowBytes(into), conntable.HeaderSize+int64(first)*conntable.RowSize)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, fmt.Errorf("reading its table: %w", err)
		}
		rows = min(rows, n/conntable.RowSize)
	}
	return rows, nil
}

func (r *rowReader) row(i int) (_ *conntable.Row, steady bool) {
	seq := r.copies[0][i].Seq.Load()
	return &r.copies[1][i], seq%2 == 0 && seq == r.copies[2][i].Seq.Load()
}

func totalsOf(h *conntable.Header) Totals {
	t := Totals{
		Dialed: Counts{}, Accepted: Counts{}, Missed: Counts{}, Fallbacks: Counts{}, FailedProofs: Counts{}, Moves: Counts{},
		BytesRead: Counts{}, BytesWritten: Counts{}, CreditStalls: Counts{}, MemoryStalls: Counts{}, Unlisted: h.Unlisted.Load(),
	}
	byName := map[string]Counts{
		conntable.TotalDialed: t.Dialed, conntable.TotalAccepted: t.Accepted, conntable.TotalMissed: t.Missed,
		conntable.TotalFallbacks: t.Fallbacks, conntable.TotalFailedProofs: t.FailedProofs, conntable.TotalMoves: t.Moves,
	}
	for i, counts := range t.traffic() {
		byName[conntable.TrafficTotals[i]] = counts
	}
	for i := range h.Totals {
		total := &h.Totals[i]
		switch name, n := conntable.Text(total.Name[:]), total.Value.Load(); {
		case name == conntable.TotalDialWaits:
			t.DialWaits = n
		case name == conntable.TotalDialWaitTime:
			t.DialWaitTime = n
		case byName[name] != nil: // Any other is from a later release.
			byName[name][conntable.Text(total.Label[:])] += n
		}
	}
	return t
}

func (t *Totals) traffic() [len(conntable.Traffic{})]Counts {
	return [...]Counts{
		conntable.BytesRead: t.BytesRead, conntable.BytesWritten: t.BytesWritten,
		conntable.CreditStalls: t.CreditStalls, conntable.MemoryStalls: t.MemoryStalls,
	}
}

func (t *Totals) addTraffic(transport string, traffic conntable.Traffic) {
	for i, counts := range t.traffic() {
		counts[transport] += traffic[i]
	}
}

func addListener(listeners map[uint64]*Listener, row *conntable.Row) {
	l := listeners[row.Serial]
	if l == nil {
		l = &Listener{Address: addressOf(row.Local, row), Transports: []string{}, Lacks: map[string]string{}}
		listeners[row.Serial] = l
	}
	transport := settings.Transport(row.Transport).String()
	if why := conntable.Text(row.Note()); why != "" {
		l.Lacks[transport] = why
	} else if i, found := slices.BinarySearch(l.Transports, transport); !found {
		l.Transports = slices.Insert(l.Transports, i, transport)
	}
}

func addressOf(a conntable.Address, row *conntable.Row) netip.AddrPort {
	ip := netip.AddrFrom16(a.IP).Unmap()
	if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(conntable.Text(row.Zone[:]))
	}
	return netip.AddrPortFrom(ip, a.Port)
}

// ownTraffic returns the counts of the connection that has the row now.
func ownTraffic(row *conntable.Row) conntable.Traffic {
	traffic := row.Traffic()
	for i := range traffic {
		traffic[i] = less(traffic[i], row.Start[i])
	}
	return traffic
}

func connOf(row *conntable.Row, index int) Conn {
	o := origin{
		index: index, kind: row.Kind, transport: settings.Transport(row.Transport),
		state: conntable.State(row.State.Load()), fd: int(row.FD), peerPort: row.PeerPort,
	}
	c := Conn{
		ID: row.Serial, Role: "dialed", Local: addressOf(row.Local, row), Remote: addressOf(row.Remote, row), State: stateName(o.state),
		Transport: o.transport.String(), OriginalTransport: o.transport.String(),
		Reason: conntable.Text(row.Reason[:]), Device: conntable.Text(row.Device[:]), Moves: row.Moves, origin: o,
	}
	if row.Kind == conntable.Accepted {
		c.Role = "accepted"
	}
	if row.OnTCP != 0 {
		c.Transport, c.Device = settings.TCP.String(), ""
	}
	if o.transport == settings.TCP {
		return c
	}
	traffic := ownTraffic(row)
	c.BytesRead, c.BytesWritten = &traffic[conntable.BytesRead], &traffic[conntable.BytesWritten]
	c.CreditStalls, c.MemoryStalls = traffic[conntable.CreditStalls], traffic[conntable.MemoryStalls]
	if o.transport != settings.SharedMemory {
		c.ReceiveQueue = new(less(row.Stream.Arrived.Load()+row.Companion.Arrived.Load(), *c.BytesRead))
		c.SendQueue = new(row.Stream.Unsent.Load() + row.Companion.Unsent.Load())
		c.PinnedBytes = row.Stream.Pinned.Load()
	}
	return c
}

func stateName(s conntable.State) string {
	const both = conntable.ReadEnded | conntable.WriteEnded
	switch {
	case s&conntable.Closing != 0:
		return "closing"
	case s&conntable.Failed != 0:
		return "failed"
	case s&both == both:
		return "ended"
	case s&conntable.ReadEnded != 0:
		return "read-ended"
	case s&conntable.WriteEnded != 0:
		return "write-ended"
	}
	return "established"
}

package conntable

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/settings"
)

// A Table is the writer of a process's table. Its zero value is ready, and holds nothing until it has a row.
//
// It has no goroutine or timer to close its file with. A program that dials in a loop must not pay for
// a new file each time, and package net does not tell us when a TCP connection closes. So unless the
// last to go is a listener, the table looks after each garbage collection whether it is still needed.
type Table struct {
	// Totals returns the counters that the header shows. It is called for each new file.
	Totals func() []Total

	mu       sync.Mutex
	file     *file // nil while there is none
	hopeless bool  // the kernel will never give us one
	header   *Header
	rows     []Row // those that have ever been in use
	totals   []Total

	free     [settings.MaxTransport + 1][]*Row // by transport; those of listeners are at 0
	held     int                               // rows that will be removed, which those of TCP never are
	tcp      map[int]*Row                      // by descriptor
	serial   uint64
	unlisted int
	past     [settings.MaxTransport + 1]Traffic // of earlier files
	watching bool                               // afterCollection is due
}

// A Total is a counter of the process, which the table copies whenever a row is added and in Sync.
type Total struct {
	Name, Label string
	Value       *atomic.Uint64
}

// A Conn is what is known about a connection from its start.
type Conn struct {
	Kind          Kind
	Transport     settings.Transport
	Local, Remote netip.AddrPort
	PeerPort      uint16
	Reason        string
}

// Add returns a row for a connection that is not plain TCP, or nil if there is none to be had.
func (t *Table) Add(c Conn) *Row {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.take(c.Transport)
	if r != nil {
		t.held++
		t.describe(r, c, -1)
	}
	return r
}

// AddTCP lists a plain TCP connection. The row holds nothing of the connection, and outlasts it: a reader
// passes over one whose descriptor is no longer that socket. The next connection with the descriptor takes it over.
func (t *Table) AddTCP(c Conn, fd int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.tcp[fd]
	if r == nil {
		if r = t.take(settings.TCP); r == nil {
			return
		}
		t.tcp[fd] = r
	}
	t.describe(r, c, fd)
	t.watchIfIdle()
}

func (t *Table) describe(r *Row, c Conn, fd int) {
	t.serial++
	r.Update(func() {
		r.Kind, r.Transport, r.Serial, r.FD = c.Kind, uint8(c.Transport), t.serial, int32(fd)
		r.Local, r.Remote, r.PeerPort = addressOf(c.Local), addressOf(c.Remote), c.PeerPort
		r.OnTCP, r.Moves, r.Start = 0, 0, r.Traffic()
		SetText(r.Zone[:], cmp.Or(c.Local.Addr().Zone(), c.Remote.Addr().Zone()))
		SetText(r.Reason[:], c.Reason)
		clear(r.Device[:])
		r.State.Store(0)
		r.Stream.Arrived.Set(0)
		r.Companion.Arrived.Set(0)
	})
	t.copyTotals()
}

// Remove frees a row of Add's. Nothing may use it afterwards, since its memory may be unmapped.
func (t *Table) Remove(r *Row) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.put(r)
	t.held--
	t.watchIfIdle()
}

// AddListener returns a row for each of the transports, in their order, or nil if there are not enough.
// notes has the first Note of each.
func (t *Table) AddListener(addr netip.AddrPort, transports settings.TransportSet, notes []string) (rows []*Row) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.serial++
	for transport := range transports.All() {
		r := t.take(0)
		if r == nil {
			t.removeListener(rows)
			return nil
		}
		r.Update(func() {
			r.Kind, r.Transport, r.Serial, r.Local = Listener, uint8(transport), t.serial, addressOf(addr)
			SetText(r.Zone[:], addr.Addr().Zone())
			SetText(r.Note(), notes[len(rows)])
		})
		t.held++
		rows = append(rows, r)
	}
	t.copyTotals()
	return rows
}

// RemoveListener is Remove for the rows of AddListener.
func (t *Table) RemoveListener(rows []*Row) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.removeListener(rows)
}

func (t *Table) removeListener(rows []*Row) {
	for _, r := range rows {
		r.Update(func() {
			r.Kind, r.Transport = Free, 0
			clear(r.Note()) // which would otherwise be taken for Traffic
		})
		t.free[0] = append(t.free[0], r)
		t.held--
	}
	t.closeIfUnused()
}

// Sync copies the totals, after a change that comes with no new row.
func (t *Table) Sync() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.copyTotals()
}

func (t *Table) copyTotals() {
	for i, total := range t.totals {
		if n, shown := total.Value.Load(), &t.header.Totals[i].Value; n != shown.Load() {
			shown.n.Store(n)
		}
	}
}

// take returns a free row of the class, which is a transport or 0.
func (t *Table) take(class settings.Transport) *Row {
	if free := t.free[class]; len(free) > 0 {
		t.free[class] = free[:len(free)-1]
		return free[len(free)-1]
	}
	if t.file == nil && !t.hopeless {
		t.open()
	}
	if t.file == nil || len(t.rows) == cap(t.rows) || t.file.ensure(HeaderSize+(len(t.rows)+1)*RowSize) != nil {
		if t.unlisted++; t.file != nil {
			t.header.Unlisted.Set(t.unlisted)
			t.watchIfIdle()
		}
		return nil
	}
	t.rows = t.rows[:len(t.rows)+1]
	return &t.rows[len(t.rows)-1]
}

func (t *Table) put(r *Row) {
	r.Update(func() { r.Kind = Free })
	t.free[r.Transport] = append(t.free[r.Transport], r)
}

func (t *Table) open() {
	f, err := newFile()
	if err != nil {
		t.hopeless = errors.Is(err, errors.ErrUnsupported) || errors.Is(err, os.ErrPermission)
		return
	}
	h, rows := view(f.mapping)
	t.file, t.header, t.rows, t.tcp = f, h, rows[:0], map[int]*Row{}
	if t.Totals != nil {
		t.totals = t.Totals()
	}
	unused := h.Totals[:]
	show := func(name, label string, n uint64) {
		if len(unused) > 0 {
			SetText(unused[0].Name[:], name)
			SetText(unused[0].Label[:], label)
			unused[0].Value.n.Store(n)
			unused = unused[1:]
		}
	}
	t.totals = t.totals[:min(len(t.totals), len(unused))]
	for _, total := range t.totals {
		show(total.Name, total.Label, total.Value.Load())
	}
	for transport := range (settings.AllTransports &^ settings.TCP.Only()).All() {
		for i, name := range TrafficTotals {
			show(name, transport.String(), t.past[transport][i])
		}
	}
	h.Version, h.PID = Version, uint32(os.Getpid())
	h.Unlisted.Set(t.unlisted)
	copy(h.Magic[:], Magic)
}

// watchIfIdle has afterCollection called, unless a later Remove will see to that.
func (t *Table) watchIfIdle() {
	if t.held == 0 && t.file != nil && !t.watching {
		t.watching = true
		// The object holds a pointer so that it shares its allocation with no other.
		runtime.AddCleanup(new(*byte), (*Table).afterCollection, t)
	}
}

func (t *Table) afterCollection() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.watching = false
	t.closeIfUnused()
}

// closeIfUnused frees the rows of closed TCP connections, until it meets one that is open. If it meets none, it closes the file.
func (t *Table) closeIfUnused() {
	if t.held > 0 || t.file == nil {
		return
	}
	for fd, r := range t.tcp {
		if isConnected(fd, r.Local.Port, r.Remote.Port) {
			t.watchIfIdle()
			return
		}
		delete(t.tcp, fd)
		t.put(r)
	}
	for class, free := range t.free {
		for _, r := range free {
			for i, n := range r.Traffic() {
				t.past[class][i] += n
			}
		}
	}
	t.file.close()
	clear(t.free[:])
	t.file, t.header, t.rows, t.totals, t.tcp = nil, nil, nil, nil, nil
}

// Descriptor returns that of the file, or -1 while there is none.
func (t *Table) Descriptor() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.file == nil {
		return -1
	}
	return t.file.fd
}

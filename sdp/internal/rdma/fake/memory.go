package fake

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

type pd struct {
	dev *device

	// Guarded by net.mu.
	mrs, qps int
	closed   bool
}

func (d *device) NewPD() (provider.PD, error) {
	d.host.command("NewPD")
	d.host.net.mu.Lock()
	defer d.host.net.mu.Unlock()
	if err := d.addObject("NewPD"); err != nil {
		return nil, err
	}
	d.host.pds++
	return &pd{dev: d}, nil
}

func (p *pd) Close() error {
	p.dev.host.command("PD.Close")
	h := p.dev.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	switch {
	case p.closed:
		return os.ErrClosed
	case p.mrs+p.qps > 0:
		return h.violate(syscall.EBUSY, "PD closed before its %d MRs and %d QPs", p.mrs, p.qps)
	}
	p.closed = true
	p.dev.objects--
	h.pds--
	return nil
}

type mr struct {
	pd     *pd
	mem    []byte
	addr   uint64
	key    uint32
	access verbs.Access
	pinned int64

	posted atomic.Int64 // requests that name it and still hold their slots
	closed atomic.Bool
	writes sync.Mutex // keeps Close, and so munmap, from overtaking a peer's write
}

func (p *pd) Register(mem []byte, access verbs.Access) (provider.MR, error) {
	p.dev.host.command("Register")
	h := p.dev.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	page := os.Getpagesize()
	offset := int(addressOf(mem) % uint64(page))
	pinned := int64((offset + len(mem) + page - 1) / page * page)
	switch {
	case p.closed:
		return nil, os.ErrClosed
	case p.dev.gone.Load():
		return nil, errGone
	case len(mem) == 0:
		return nil, h.violate(syscall.EINVAL, "Register of no memory")
	}
	if err := h.pin(pinned); err != nil {
		return nil, err
	}
	m := &mr{pd: p, mem: mem, addr: addressOf(mem), access: access, pinned: pinned}
	h.keys.add(m)
	p.mrs++
	h.mrs++
	h.made.MRs++
	if access == verbs.AccessLocalRelaxed {
		h.made.RelaxedMRs++
	}
	return m, nil
}

func (m *mr) Addr() uint64 { return m.addr }
func (m *mr) LKey() uint32 { return m.key }
func (m *mr) RKey() uint32 { return m.key ^ remoteBit }

// Close takes effect even if it is a violation, because the caller is about to
// unmap the memory.
func (m *mr) Close() error {
	m.pd.dev.host.command("MR.Close")
	h := m.pd.dev.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	m.writes.Lock()
	again := m.closed.Swap(true)
	m.writes.Unlock()
	if again {
		return os.ErrClosed
	}
	h.keys.remove(m)
	m.pd.mrs--
	h.mrs--
	h.pinned -= m.pinned
	posted := m.posted.Load()
	if posted == 0 {
		return nil
	}
	for q := range h.qps {
		q.connMu.Lock()
		q.connMu.Unlock() //nolint:staticcheck,gocritic // waits for a copy in progress
	}
	return h.violate(syscall.EBUSY, "MR closed while a live QP has %d requests posted in it", posted)
}

func (m *mr) contains(addr uint64, n int) bool {
	size := uint64(len(m.mem))
	return addr >= m.addr && addr-m.addr <= size && uint64(n) <= size-(addr-m.addr)
}

// deregistered reports whether m has been closed. m may be nil.
func (m *mr) deregistered() bool { return m != nil && m.closed.Load() }

// release undoes claim. m may be nil.
func (m *mr) release() {
	if m != nil {
		m.posted.Add(-1)
	}
}

// claim finds the MR of a local buffer and counts one more request in it. An
// empty buffer needs none.
func (p *pd) claim(data []byte, lkey uint32) (*mr, error) {
	if len(data) == 0 {
		return nil, nil
	}
	h := p.dev.host
	m := h.keys.find(lkey)
	switch {
	case m == nil:
		return nil, h.violate(syscall.EINVAL, "lkey %#x names no MR", lkey)
	case m.pd != p:
		return nil, h.violate(syscall.EINVAL, "lkey %#x belongs to another PD", lkey)
	case !m.contains(addressOf(data), len(data)):
		return nil, h.violate(syscall.EINVAL, "a buffer of %d bytes lies outside the MR of lkey %#x", len(data), lkey)
	}
	m.posted.Add(1)
	return m, nil
}

// write carries out a peer's write, if it is allowed. No device checks an empty one.
func (p *pd) write(r *verbs.SendRequest) bool {
	if len(r.Data) == 0 {
		return true
	}
	m := p.dev.host.keys.find(r.RKey ^ remoteBit)
	if m == nil || m.pd != p || m.access != verbs.AccessRemoteWrite || !m.contains(r.RemoteAddr, len(r.Data)) {
		return false
	}
	m.writes.Lock()
	defer m.writes.Unlock()
	if m.closed.Load() {
		return false
	}
	copy(m.mem[r.RemoteAddr-m.addr:], r.Data)
	return true
}

const (
	// A key is a serial number above a table index, so a stale key matches nothing. An
	// rkey differs from its lkey by remoteBit, so using one for the other fails too.
	indexBits = 20
	indexMask = 1<<indexBits - 1
	serials   = 1<<11 - 1
	remoteBit = 1 << 31
)

// A keyTable is changed under net.mu and read without a lock.
type keyTable struct {
	slots        atomic.Pointer[[]atomic.Pointer[mr]]
	spare        []uint32
	used, serial uint32
}

func (t *keyTable) add(m *mr) {
	index := t.used
	if last := len(t.spare) - 1; last >= 0 {
		index, t.spare = t.spare[last], t.spare[:last]
	} else {
		t.used++
	}
	if old := t.slots.Load(); old == nil || int(index) == len(*old) {
		slots := make([]atomic.Pointer[mr], 2*index+16)
		for i := range index {
			slots[i].Store((*old)[i].Load())
		}
		t.slots.Store(&slots)
	}
	t.serial = t.serial%serials + 1
	m.key = t.serial<<indexBits | index
	(*t.slots.Load())[index].Store(m)
}

func (t *keyTable) remove(m *mr) {
	(*t.slots.Load())[m.key&indexMask].Store(nil)
	t.spare = append(t.spare, m.key&indexMask)
}

func (t *keyTable) find(key uint32) *mr {
	if slots := t.slots.Load(); slots != nil && int(key&indexMask) < len(*slots) {
		if m := (*slots)[key&indexMask].Load(); m != nil && m.key == key {
			return m
		}
	}
	return nil
}

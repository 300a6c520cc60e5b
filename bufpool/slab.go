package bufpool

import (
	"math/bits"
	"sync/atomic"
)

// A Buffer is a loan from a [Pool]. It is a small value; its copies are all the
// same loan.
type Buffer struct {
	slot *slot
	loan uint64
}

// Bytes returns the memory, which is valid until Put. It is nil for the zero Buffer.
func (b Buffer) Bytes() []byte {
	if b.slot == nil {
		return nil
	}
	return b.slot.data
}

// LKey returns the key of the registration that covers the buffer. It is 0 for
// the zero Buffer.
func (b Buffer) LKey() uint32 {
	if b.slot == nil {
		return 0
	}
	return b.slot.lkey
}

// A slot is the record of one buffer. It is on the Go heap, so a stale Buffer
// can be recognised even after its slab is gone.
type slot struct {
	data []byte
	lkey uint32
	slab *slab
	next *slot         // in the slab's free list
	loan atomic.Uint64 // counts Puts
}

// A slab is one region, cut into buffers.
type slab struct {
	pool       *Pool
	region     *Region
	free       *slot
	out        int
	prev, next *slab // on its shelf
}

func newSlab(p *Pool, r *Region) *slab {
	s := &slab{pool: p, region: r}
	slots := make([]slot, len(r.pages)/p.stride)
	lkey := r.reg.LKey()
	for i := len(slots) - 1; i >= 0; i-- {
		start := i * p.stride
		slots[i] = slot{data: r.pages[start : start+p.size : start+p.size], lkey: lkey, slab: s, next: s.free}
		s.free = &slots[i]
	}
	return s
}

// shelves holds the slabs that have a free buffer, by how many buffers are out,
// so that finding the fullest does not depend on the number of slabs.
type shelves struct {
	heads   []*slab
	stocked []uint64 // a bit for each head that is not nil
}

// fit makes room for slabs of n buffers.
func (v *shelves) fit(n int) {
	for len(v.heads) < n {
		v.heads = append(v.heads, make([]*slab, 64)...)
		v.stocked = append(v.stocked, 0)
	}
}

func (v *shelves) add(s *slab) {
	s.prev, s.next = nil, v.heads[s.out]
	if s.next != nil {
		s.next.prev = s
	}
	v.heads[s.out] = s
	v.stocked[s.out/64] |= 1 << (s.out % 64)
}

func (v *shelves) remove(s *slab) {
	if s.next != nil {
		s.next.prev = s.prev
	}
	if s.prev != nil {
		s.prev.next = s.next
	} else if v.heads[s.out] = s.next; s.next == nil {
		v.stocked[s.out/64] &^= 1 << (s.out % 64)
	}
	s.prev, s.next = nil, nil
}

func (v *shelves) fullest() *slab {
	for i := len(v.stocked) - 1; i >= 0; i-- {
		if w := v.stocked[i]; w != 0 {
			return v.heads[i*64+bits.Len64(w)-1]
		}
	}
	return nil
}

// takeEmpty removes and returns a slab that has no buffer out, or nil.
func (v *shelves) takeEmpty() *slab {
	if len(v.heads) == 0 || v.heads[0] == nil {
		return nil
	}
	s := v.heads[0]
	v.remove(s)
	return s
}

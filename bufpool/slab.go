package bufpool

import (
	"math/bits"
	"sync/atomic"
)

// A Buffer is memory borrowed from a [Pool]. It is a small value, and all its copies
// refer to the same memory, so only one of them may be passed to Put.
type Buffer struct {
	slot       *slot
	generation uint64
}

// Bytes returns the memory, which is valid until Put. It is nil for the zero Buffer.
func (b Buffer) Bytes() []byte {
	if b.slot == nil {
		return nil
	}
	return b.slot.data
}

// LKey returns the key of the registration that contains the buffer. It is 0 for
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
	data       []byte
	lkey       uint32
	slab       *slab
	next       *slot         // in the slab's free list
	generation atomic.Uint64 // counts Puts, so that a second Put of one Buffer is caught
}

// A slab is one region, cut into buffers.
type slab struct {
	pool       *Pool
	region     *Region
	free       *slot
	inUse      int
	age        int   // the calls of Expire since it was last used
	prev, next *slab // in the pool's slabLists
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

// slabLists keeps the slabs that have a free buffer in lists, indexed by the number of
// buffers in use. Finding the fullest slab then takes a time that does not depend on
// the number of slabs.
type slabLists struct {
	heads    []*slab
	nonEmpty []uint64 // a bit for each head that is not nil
}

// grow makes room for slabs of n buffers.
func (v *slabLists) grow(n int) {
	for len(v.heads) < n {
		v.heads = append(v.heads, make([]*slab, 64)...)
		v.nonEmpty = append(v.nonEmpty, 0)
	}
}

func (v *slabLists) add(s *slab) {
	s.prev, s.next = nil, v.heads[s.inUse]
	if s.next != nil {
		s.next.prev = s
	}
	v.heads[s.inUse] = s
	v.nonEmpty[s.inUse/64] |= 1 << (s.inUse % 64)
}

func (v *slabLists) remove(s *slab) {
	if s.next != nil {
		s.next.prev = s.prev
	}
	if s.prev != nil {
		s.prev.next = s.next
	} else if v.heads[s.inUse] = s.next; s.next == nil {
		v.nonEmpty[s.inUse/64] &^= 1 << (s.inUse % 64)
	}
	s.prev, s.next = nil, nil
}

func (v *slabLists) fullest() *slab {
	for i := len(v.nonEmpty) - 1; i >= 0; i-- {
		if w := v.nonEmpty[i]; w != 0 {
			return v.heads[i*64+bits.Len64(w)-1]
		}
	}
	return nil
}

// takeEmpty removes and returns the slabs with no buffer in use that have reached the age. It
// ages the other empty ones, and reports whether there are any.
func (v *slabLists) takeEmpty(age int) (taken []*slab, left bool) {
	if len(v.heads) == 0 {
		return nil, false
	}
	for s := v.heads[0]; s != nil; s = s.next {
		if s.age++; s.age > age {
			taken = append(taken, s)
		}
	}
	for _, s := range taken {
		v.remove(s)
	}
	return taken, v.heads[0] != nil
}

package bufpool

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
)

// alignment is the usual size of a cache line, so that no two buffers share one.
const alignment = 64

var errClosed = fmt.Errorf("bufpool: the pool is closed: %w", os.ErrClosed)

// A Pool lends buffers of one size. Get and Put do not allocate, except when Get
// adds a slab.
type Pool struct {
	budget                *Budget
	register              RegisterFunc
	size, stride, perSlab int
	invalid               error

	// resize is held while slabs are made or trimmed, which is slow and must not
	// hold up other buffers' Get and Put. It is taken before mu.
	resize sync.Mutex

	mu        sync.Mutex
	slabLists slabLists
	inUse     int
	closed    bool
	freeErr   error // the first failure to free a slab
}

// NewPool returns a pool of 64-byte aligned buffers of size bytes. It registers
// nothing yet. A slab is the whole pages that perSlab buffers need, and holds
// more if they fit. If an argument is invalid, Get says so.
func NewPool(b *Budget, register RegisterFunc, size, perSlab int) *Pool {
	p := &Pool{budget: b, register: register, size: size, perSlab: perSlab}
	if p.invalid = checkArgs(b, size, register); p.invalid != nil {
		return p
	}
	p.stride = roundUp(size, alignment)
	if perSlab <= 0 || perSlab > maxBytes/p.stride {
		p.invalid = fmt.Errorf("bufpool: %d buffers to a slab is out of range", perSlab)
	}
	return p
}

// Get returns a zeroed buffer, from the fullest slab so that the others empty
// out. If none is free it registers a slab, and if the budget or the kernel has
// no room for a whole one it tries smaller ones, down to one buffer. The error
// is then [ErrBudget], or wraps that of the RegisterFunc. After Close it wraps
// os.ErrClosed.
func (p *Pool) Get() (Buffer, error) {
	if b, err := p.tryGet(nil); b.slot != nil || err != nil {
		return b, err
	}
	p.resize.Lock()
	defer p.resize.Unlock()
	// Whoever held the lock may have added a slab.
	if b, err := p.tryGet(nil); b.slot != nil || err != nil {
		return b, err
	}
	r, err := p.largestRegion()
	if err != nil {
		return Buffer{}, err
	}
	return p.tryGet(newSlab(p, r))
}

// TryGet is Get for a caller that can't wait for a registration. It reports false if no buffer is free.
func (p *Pool) TryGet() (Buffer, bool) {
	b, _ := p.tryGet(nil) // A closed pool has none.
	return b, b.slot != nil
}

// tryGet adds fresh to the pool if it is not nil, and then takes a free buffer. It
// returns the zero Buffer if there is none.
func (p *Pool) tryGet(fresh *slab) (Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return Buffer{}, errClosed
	}
	if fresh != nil {
		p.slabLists.grow(len(fresh.region.pages) / p.stride)
		p.slabLists.add(fresh)
	}
	s := p.slabLists.fullest()
	if s == nil {
		return Buffer{}, nil
	}
	p.slabLists.remove(s)
	slot := s.free
	s.free = slot.next
	s.inUse++
	s.age = 0
	p.inUse++
	if s.free != nil {
		p.slabLists.add(s)
	}
	return Buffer{slot: slot, generation: slot.generation.Load()}, nil
}

// largestRegion registers the memory for a slab, halving its size until it fits.
func (p *Pool) largestRegion() (*Region, error) {
	if p.invalid != nil {
		return nil, p.invalid
	}
	for n := p.perSlab; ; n /= 2 {
		r, err := NewRegion(p.budget, p.register, n*p.stride)
		noRoom := errors.Is(err, ErrBudget) || errors.Is(err, syscall.ENOMEM)
		if !noRoom || n == 1 || n*p.stride <= os.Getpagesize() {
			return r, err
		}
	}
}

// Put clears a buffer and takes it back. No posted work request may still refer to it.
// Put panics if b has been put already, even if its memory has since been lent again,
// or if it did not come from p.
func (p *Pool) Put(b Buffer) {
	slot := b.slot
	switch {
	case slot == nil:
		panic("bufpool: Put of the zero Buffer")
	case slot.slab.pool != p:
		panic("bufpool: Put of a buffer from another pool")
	case !slot.generation.CompareAndSwap(b.generation, b.generation+1):
		panic("bufpool: Put of a buffer that was already put back")
	}
	clear(slot.data)

	s := slot.slab
	p.mu.Lock()
	if s.free != nil {
		p.slabLists.remove(s)
	}
	slot.next, s.free = s.free, slot
	s.inUse--
	p.inUse--
	last := p.closed && s.inUse == 0
	if !last {
		p.slabLists.add(s)
	}
	p.mu.Unlock()
	if last {
		p.free(s)
	}
}

// Trim deregisters and unmaps every empty slab, and returns the bytes that the
// budget got back. Close reports any failure to deregister.
func (p *Pool) Trim() int64 {
	freed, _ := p.trim(0)
	return freed
}

// Expire is Trim for the slabs that have stayed empty since n calls ago. Called at intervals,
// it keeps what bursts less than n intervals apart need. It reports whether it kept any empty slab.
func (p *Pool) Expire(n int) (kept bool) {
	_, kept = p.trim(n)
	return kept
}

func (p *Pool) trim(age int) (freed int64, kept bool) {
	p.resize.Lock()
	defer p.resize.Unlock()
	p.mu.Lock()
	expired, kept := p.slabLists.takeEmpty(age)
	p.mu.Unlock()
	for _, s := range expired {
		p.free(s)
		freed += int64(len(s.region.pages))
	}
	return freed, kept
}

func (p *Pool) free(s *slab) {
	err := s.region.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.freeErr = cmp.Or(p.freeErr, err)
}

// Close frees the empty slabs and makes Get fail. It returns an error if any slab
// could not be deregistered or if buffers are still in use. Those stay valid, and each
// slab is freed when its last buffer is Put. Close may be called again.
func (p *Pool) Close() error {
	p.resize.Lock() // wait for a Get that is adding a slab, so that Trim sees it
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.resize.Unlock()
	p.Trim()

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.inUse > 0 {
		return errors.Join(fmt.Errorf("bufpool: closed with %d buffers still out", p.inUse), p.freeErr)
	}
	return p.freeErr
}

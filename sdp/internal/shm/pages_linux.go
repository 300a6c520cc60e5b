package shm

import "github.com/sdpnet/sdpnet/sdp/internal/limits"

// A writer populates its rings, which means that it has the kernel allocate their pages,
// before it writes there. It charges the large ring's pages to the process's account in
// package limits. The sweep frees the pages again. The methods here need the writer's lock.

// assumedBuffer is as much as programs assume that a connection will buffer. The last quarter
// of the account is kept for writers that hold less, so that a few stalled readers can't leave
// all the others with nothing.
const assumedBuffer = 64 << 10

// pages records which parts of a writer's rings have memory.
type pages struct {
	smallPopulated bool     // the whole of the small ring has memory
	populated      blockSet // the blocks that have any memory
	firstPopulated uint32   // how many bytes of block 0 have memory; other blocks get all or none
	held           int64    // the blocks' total, as charged to the account

	// These are set when memory is refused for the large ring or the small one. The sweep
	// clears them when it is worth asking again.
	refused, smallRefused bool

	chosen blockTable // our copy of the table, which the peer can't change
	recent blockSet   // the blocks started since the last sweep
}

func (p *pages) populatedBytes(i uint8) uint32 {
	switch {
	case i == 0:
		return p.firstPopulated
	case p.populated.has(i):
		return blockSize
	}
	return 0
}

// hasMemoryFor reports whether the account has n more bytes for a writer that already holds
// held bytes.
func hasMemoryFor(held, n int64) bool {
	limit := limits.Memory.Limit()
	if held >= assumedBuffer {
		limit -= limit / 4
	}
	return limits.Memory.Taken()+n <= limit
}

// populateBlock tries to give memory to the first end bytes of block i. It returns how many of
// the block's bytes have memory afterwards.
func (c *conn) populateBlock(i uint8, end uint32) uint32 {
	w := &c.out
	c.watch()
	had, want := w.populatedBytes(i), uint32(blockSize)
	if i == 0 {
		// Traffic that barely spills out of the small ring should cost a page or two.
		want = (end + pageSize - 1) &^ (pageSize - 1)
	}
	n := int64(want - had)
	if !hasMemoryFor(w.held, n) || !limits.Memory.Take(n) {
		if w.refuse(&w.refused) {
			sweeper.scheduleSoon()
		}
		return had
	}
	if i >= baseBlocks && (w.overflow.view == nil && mappingsShort() || w.overflow.mapIn() != nil) || populate(w.block(i)[had:want]) != nil {
		limits.Memory.Return(n)
		w.refuse(&w.refused)
		return had
	}
	if w.populated.add(i); i == 0 {
		w.firstPopulated = want
	}
	w.held, w.refused = w.held+n, false
	return want
}

// populateSmall reports whether the small ring's next n bytes have memory, or could be given it.
func (c *conn) populateSmall(n int) bool {
	w := &c.out
	if w.tail.small == 0 && n <= firstBytes || n <= len(w.restOfPage(w.tail.small)) {
		return true
	}
	c.watch()
	if populate(w.small) != nil {
		w.refuse(&w.smallRefused)
		return false
	}
	w.smallPopulated, w.smallRefused = true, false
	return true
}

// refuse sets one of the two refusal flags. If it was clear, refuse counts a stall and reports
// true.
func (w *writer) refuse(flag *bool) bool {
	if *flag {
		return false
	}
	*flag = true
	w.memoryStalls.Add(1)
	w.gauges.AddStalls(0, 1)
	return true
}

// freeBlocks frees the memory of blocks that hold no unread byte.
func (w *writer) freeBlocks(set blockSet) {
	set = set.and(w.populated)
	for rest := set; !rest.empty(); rest.remove(rest.lowest()) {
		i := rest.lowest()
		w.held -= int64(w.populatedBytes(i))
		limits.Memory.Return(int64(w.populatedBytes(i)))
		if w.populated.remove(i); i == 0 {
			w.firstPopulated = 0
		}
		w.open = nil
	}
	// Each run of blocks without memory is punched whole. That saves flushing the TLBs of
	// both processes again and again, and frees pages that are larger than a block.
	for free := w.populated.complement(); !set.empty(); {
		first := set.lowest()
		for first != 0 && first != baseBlocks && free.has(first-1) {
			first--
		}
		end := first
		for ; free.has(end) && (end == first || end != baseBlocks); end++ {
			set.remove(end)
		}
		_ = punch(w.block(first)[:int(end-first)*blockSize]) // If this fails, Close frees the pages.
	}
	if w.populated.without(baseSet).empty() {
		w.overflow.unmap()
	}
}

// freeSmall frees an empty small ring's pages, except the one with the headers. Under strict
// overcommit it also keeps the page with the last byte, which the writer, and a released
// peer's reader, touch without populating it (see restOfPage).
func (w *writer) freeSmall(mem memory) {
	last := w.smallOffset + (w.tail.small-1+w.start)%smallSize
	for page := w.smallOffset / pageSize; page*pageSize < w.smallOffset+smallSize; page++ {
		if page != headerOffset/pageSize && (page != last/pageSize || !strictOvercommit()) {
			_ = punch(mem[page*pageSize:][:pageSize]) // If this fails, Close frees the page.
		}
	}
	w.smallPopulated, w.open = false, nil
}

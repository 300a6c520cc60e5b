package shm

import (
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// A writer gives its rings memory before it writes there, and takes that of the
// large ring from the process's account. The sweep gives both back. The
// methods here need the writer's lock.

// assumedBuffer is as much as programs assume that a connection will buffer. The last
// quarter of the account is kept for writers that hold less, so that a few stalled
// readers can't leave all the others with nothing.
const assumedBuffer = 64 << 10

// pages records which parts of a writer's rings have memory.
type pages struct {
	smallPopulated bool     // all of the small ring has
	populated      blockSet // the blocks that have any
	firstPopulated uint32   // how much of block 0 has; the others get theirs all at once
	held           int64    // the sum, as charged to the account

	// Memory was refused for the large ring, or the small. The sweep says when to try again.
	refused, smallRefused bool

	chosen blockTable // our copy of the table, which the peer can't change
	recent blockSet   // those started since the last sweep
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

// hasMemoryFor reports whether the account has n more bytes for a writer that holds so much.
func hasMemoryFor(held, n int64) bool {
	limit := limits.MemoryLimit()
	if held >= assumedBuffer {
		limit -= limit / 4
	}
	return limits.MemoryTaken()+n <= limit
}

// back tries to give memory to a block as far as end, and returns how much of it has some.
func (c *conn) populateBlock(i uint8, end uint32) uint32 {
	w := &c.out
	c.watch()
	had, want := w.populatedBytes(i), uint32(blockSize)
	if i == 0 {
		// Traffic that barely spills out of the small ring should cost a page or two.
		want = (end + pageSize - 1) &^ (pageSize - 1)
	}
	n := int64(want - had)
	if !hasMemoryFor(w.held, n) || !limits.TakeMemory(n) {
		if w.refuse(&w.refused) {
			sweeper.scheduleSoon()
		}
		return had
	}
	if i >= baseBlocks && (w.overflow.view == nil && mappingsShort() || w.overflow.mapIn() != nil) || populate(w.block(i)[had:want]) != nil {
		limits.ReturnMemory(n)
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

// refuse sets a flag, and reports whether that is news.
func (w *writer) refuse(flag *bool) bool {
	if *flag {
		return false
	}
	*flag = true
	w.memoryStalls.Add(1)
	return true
}

// freeBlocks frees the memory of blocks that hold no unread byte.
func (w *writer) freeBlocks(set blockSet) {
	set = set.and(w.populated)
	for rest := set; !rest.empty(); rest.remove(rest.lowest()) {
		i := rest.lowest()
		w.held -= int64(w.populatedBytes(i))
		limits.ReturnMemory(int64(w.populatedBytes(i)))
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
		_ = punch(w.block(first)[:int(end-first)*blockSize]) // checkKernel saw it work, and the pages go at Close in any case
	}
	if w.populated.without(baseSet).empty() {
		w.overflow.unmap()
	}
}

// freeSmall frees an empty small ring's pages, but for the header's. Under strict
// overcommit it also keeps the one with the last byte, which both ends touch without asking.
func (w *writer) freeSmall(mem memory) {
	last := w.smallOffset + (w.tail.small-1+w.start)%smallSize
	for page := w.smallOffset / pageSize; page*pageSize < w.smallOffset+smallSize; page++ {
		if page != headerOffset/pageSize && (page != last/pageSize || !strictOvercommit()) {
			_ = punch(mem[page*pageSize:][:pageSize]) // as above
		}
	}
	w.smallPopulated, w.open = false, nil
}

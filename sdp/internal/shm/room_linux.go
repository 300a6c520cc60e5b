package shm

// This file decides where a writer's next bytes go.

const (
	// overflowGrant is how many blocks of the overflow a writer may start each time that it
	// would have gone to sleep. Until then it keeps to the base blocks, which stay in the
	// processor's cache, and it returns to them when the reader catches up. With this size a
	// reader's short pause uses little of the overflow, and a writer whose reader has stalled
	// fills all of it after only eight waits.
	overflowGrant = 2 * baseBlocks

	// minWindow is the least to which SetReadBuffer and SetWriteBuffer can shrink the window.
	// It is Linux's default receive buffer, which a TCP peer has however small the buffers
	// that a program asks for at one end.
	minWindow = 128 << 10
)

// window returns the most bytes that may be unread in the large ring.
func (c *conn) window() uint32 {
	asked := uint64(c.out.writeBuffer.Load())
	if c.version != version1 {
		asked += uint64(c.peer.readBuffer.Load())
	}
	if asked == 0 {
		return c.version.capacity()
	}
	return uint32(min(max(2*asked, minWindow), uint64(c.version.capacity()))) // Linux also doubles the sizes that a program asks for.
}

// allowOverflow lets a writer that is about to sleep use more of the overflow instead.
func (c *conn) allowOverflow() { c.out.overflowLeft = overflowGrant }

// findRoom sets the writer's open room, which is empty if there is none. It may be
// more or less than want. The caller holds the writer's lock.
func (c *conn) findRoom(want uint32) {
	w := &c.out
	w.open = nil
	used := w.tail.minus(w.head)
	// The peer's head costs a cache miss. Look at it only when out of room, or
	// when the alternative is to touch another page of the large ring.
	if used.large > 0 || used.small+want > smallSize {
		if !c.loadHead() {
			return
		}
		used = w.tail.minus(w.head)
	}
	if used.large > 0 || used.small+want > smallSize {
		if w.open, w.openLarge = c.largeRoom(want), true; len(w.open) > 0 {
			return
		}
	}
	// Without memory for the large ring, the small one keeps the connection moving.
	if used.large == 0 && used.small < smallSize {
		w.open, w.openLarge = c.smallRoom(want, smallSize-used.small), false
	} else if !w.refused {
		w.creditStalls.Add(1)
		w.gauges.AddStalls(1, 0)
	}
}

// smallRoom returns up to free bytes of room in the small ring, or nil if memory is refused.
func (c *conn) smallRoom(want, free uint32) []byte {
	w := &c.out
	if w.smallPopulated {
		return w.smallSpan(w.tail.small, free)
	}
	if b := w.smallSpan(w.tail.small, min(want, free)); c.populateSmall(len(b)) {
		return b
	}
	return nil
}

// largeRoom returns room up to the end of the page in which want bytes would end. While the reader
// is behind, it adds a base block's further pages that have memory, which spares a stream most loads of the
// head. Overflow blocks get no such room: later small writes would stay in them, and keep them mapped at the reader.
func (c *conn) largeRoom(want uint32) []byte {
	w := &c.out
	used, window := w.tail.large-w.head.large, c.window()
	if used >= window {
		return nil
	}
	i, at, ok := c.nextBlock()
	if !ok {
		return nil
	}
	end := min(at+min(want, window-used), blockSize)
	if end > w.populatedBytes(i) {
		populated := c.populateBlock(i, end)
		// The small ring can't be written while the large one has unread bytes. So when memory
		// is short, fill the small ring first.
		if populated <= at || populated < end && used == 0 && w.tail.small-w.head.small < smallSize {
			return nil
		}
		end = min(end, populated)
	}
	if used == 0 {
		// The ring is empty, so move the base up to the tail. The next bytes then go to the
		// start of the table's first slot, and a burst that the reader drains touches the same
		// pages as the one before. While any bytes stay unread, the writer moves on through
		// the base blocks in turn.
		w.base = w.tail.large
		c.own.base.Store(w.base)
	} else if i < baseBlocks {
		end = max(end, w.populatedBytes(i))
	}
	if at == 0 {
		c.startBlock(i)
	}
	return w.block(i)[at:min((end+pageSize-1)&^(pageSize-1), at+window-used)]
}

// nextBlock returns the block, and the offset in it, for the next byte of the large ring. It
// reports false if no block is free.
func (c *conn) nextBlock() (i uint8, at uint32, ok bool) {
	w := &c.out
	if w.tail.large != w.head.large {
		at = w.tail.large - w.base
	}
	if at%blockSize != 0 || c.version == version1 {
		return w.chosen[slot(at)], at % blockSize, true
	}
	free := w.blocksBetween(w.head.large, w.tail.large).complement()
	// Using the base blocks in turn leaves the table unchanged, and keeps the writer off
	// cache lines that the reader has only just had.
	if i = inTurn[slot(at)]; free.has(i) && (!w.refused || w.populated.has(i)) {
		return i, 0, true
	}
	if w.overflowLeft == 0 {
		free = free.and(baseSet)
	}
	if populated := free.and(w.populated); !populated.empty() {
		free = populated
	}
	return free.lowest(), 0, !free.empty()
}

// startBlock records that the bytes at the tail go to block i.
func (c *conn) startBlock(i uint8) {
	w := &c.out
	w.recent.add(i)
	if c.version == version1 {
		return
	}
	if i >= baseBlocks {
		w.overflowLeft--
	}
	// A store would take the table's cache line from the reader even if it changed nothing.
	if s := slot(w.tail.large - w.base); w.table[s] != i || w.chosen[s] != i {
		w.table[s], w.chosen[s] = i, i
	}
}

// blocksBetween returns the blocks that hold the bytes from one large count to another.
func (w *writer) blocksBetween(from, to uint32) (set blockSet) {
	if from == to {
		return set
	}
	first := (from - w.base) &^ (blockSize - 1)
	for n := uint32(0); n < to-w.base-first; n += blockSize {
		set.add(w.chosen[slot(first+n)])
	}
	return set
}

func (c *conn) writable() bool {
	w := &c.out
	if c.writeErr() != nil || !c.loadHead() {
		return w.err != nil // It is nil during a pause.
	}
	used := w.tail.minus(w.head)
	if used.large >= c.window() {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if used.large == 0 && used.small < smallSize {
		return !w.smallRefused
	}
	i, at, ok := c.nextBlock()
	return ok && (!w.refused || w.populatedBytes(i) > at)
}

package shm

import (
	"sync/atomic"
	"unsafe"
)

// Each direction has a small ring, which light traffic never leaves, and a large one. The two
// ends' headers lie between the small rings. The dialler's small ring starts near its own end,
// next to the headers, so that a short connection touches a single page.
//
// The large ring is a queue of blocks. In version 1 it has only the base blocks, which are
// used in turn. In version 2 the writer chooses each block and publishes its choice in a
// table, so that it can keep to as few blocks as the unread bytes need. The further blocks,
// called the overflow, lie past the end of version 1's memory and are mapped only while they
// are in use.
//
// All of these sizes and offsets are part of the wire format.
const (
	pageSize  = 4 << 10
	smallSize = 8 << 10

	blockSize    = 32 << 10
	baseBlocks   = 8
	maxBlocks    = 128
	largeSize    = baseBlocks * blockSize
	overflowSize = (maxBlocks - baseBlocks) * blockSize

	firstBytes = 1536 // how much of each small ring shares the headers' page
	headerSize = 512

	diallerSmall  = firstBytes
	headerOffset  = diallerSmall + smallSize
	acceptorSmall = headerOffset + 2*headerSize
	diallerLarge  = 5 * pageSize
	acceptorLarge = diallerLarge + largeSize
	memorySize    = acceptorLarge + largeSize
)

// fileSize returns the size of the memfd, which ends with the overflow of each direction.
func (v version) fileSize() int64 { return memorySize + 2*int64(v.capacity()-largeSize) }

// capacity returns the most bytes that can be unread in a large ring.
func (v version) capacity() uint32 {
	if v == version1 {
		return largeSize
	}
	return maxBlocks * blockSize
}

// Bits of header.state. Others are ignored.
const (
	stateAccepted = 1 << iota // the listener has taken the connection
	stateEnded                // no bytes follow those in the rings
	stateClosed               // this end reads no more
	stateReset                // this end gave up, or closed with bytes unread
	stateWriting              // this end has closed, but a call may still be filling a block
)

// A header is the state that one end publishes. Its four groups of fields change at different
// times, and are 128 bytes apart because processors fetch cache lines in pairs.
type header struct {
	tail atomic.Uint64 // the position written
	base atomic.Uint32 // the large count that lies at the large ring's start
	_    [116]byte

	head atomic.Uint64 // the position read, in the other end's rings
	_    [120]byte

	state  atomic.Uint32
	asleep [2]atomic.Uint32 // by transport.Side; the other end clears it as it rings the doorbell
	// The fields from here on belong to version 2.
	wakeAt     atomic.Uint32 // the sleeping writer wants waking when no more than this is unread
	readBuffer atomic.Uint32 // from SetReadBuffer, or 0
	_          [4]byte
	ticket     atomic.Uint64 // set by an acceptor that has closed and keeps the memory: see reuse_linux.go
	_          [96]byte

	table blockTable
}

// A blockTable has the block for each successive blockSize bytes of a large ring.
type blockTable [maxBlocks]uint8

// inTurn is the table that uses the base blocks in turn, as version 1 always does.
var inTurn = func() (t blockTable) {
	for i := range t {
		t[i] = uint8(i % baseBlocks)
	}
	return t
}()

// slot returns the place in the table for a distance from the base.
func slot(at uint32) uint32 { return at / blockSize % maxBlocks }

// A position counts the bytes that have gone through each ring, modulo 2^32.
// It is published as one word, so that the two counts are always consistent.
type position struct{ small, large uint32 }

func unpack(w uint64) position  { return position{uint32(w), uint32(w >> 32)} }
func (p position) pack() uint64 { return uint64(p.small) | uint64(p.large)<<32 }

func (p position) minus(q position) position { return position{p.small - q.small, p.large - q.large} }
func (p position) within(q position) bool    { return p.small <= q.small && p.large <= q.large }

func (p *position) advance(n int, large bool) {
	if large {
		p.large += uint32(n)
	} else {
		p.small += uint32(n)
	}
}

// rings is one direction's bytes. The small ring is written only while the
// large one is empty, so its unread bytes are always the older.
type rings struct {
	small, large []byte
	overflow     overflow
	table        *blockTable // in the mapping, unless it is inTurn
	smallOffset  uint32      // of small, in the mapping
	start        uint32      // where the small ring's first byte lies
	base         uint32      // our copy of header.base
}

// smallSpan returns at most n contiguous bytes, from the given count on.
func (r *rings) smallSpan(count, n uint32) []byte {
	at := (count + r.start) % smallSize
	return r.small[at:min(at+n, smallSize)]
}

// restOfPage returns the small ring's bytes, from count on, that share a page with the byte
// before count. That page and the headers' are known to have memory. Touching any other could
// raise SIGBUS under strict overcommit.
func (r *rings) restOfPage(count uint32) []byte {
	at := (count + r.start) % smallSize
	if at == 0 {
		return nil
	}
	return r.smallSpan(count, -(r.smallOffset+at)%pageSize)
}

// block returns a block's bytes. The overflow must be mapped if it lies there.
func (r *rings) block(i uint8) []byte {
	if i < baseBlocks {
		return r.large[int(i)*blockSize:][:blockSize]
	}
	return r.overflow.blocks()[int(i-baseBlocks)*blockSize:][:blockSize]
}

// A role is an end of a connection.
type role uint8

const (
	dialler role = iota
	acceptor
)

func (r role) other() role { return r ^ 1 }

// memory is a connection's mapping. It and the rings are slices because the nil
// check on a pointer to an array would touch the first page.
type memory []byte

func (m memory) header(r role) *header {
	return (*header)(unsafe.Pointer(&m[headerOffset+int(r)*headerSize]))
}

// rings returns the rings that r writes.
func (m memory) rings(r role, v version) rings {
	all := rings{smallOffset: acceptorSmall, table: &inTurn, overflow: overflow{of: m, offset: memorySize + int(r)*overflowSize}}
	if r == dialler {
		all.smallOffset, all.start = diallerSmall, smallSize-firstBytes
	}
	all.small, all.large = m[all.smallOffset:][:smallSize], m[diallerLarge+int(r)*largeSize:][:largeSize]
	if v != version1 {
		all.table = &m.header(r).table
	}
	return all
}

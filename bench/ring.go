package main

import (
	"sync/atomic"
	"unsafe"
)

const (
	ringSize = 256 * kib

	// linePair keeps two values apart even where cache lines are fetched in twos.
	linePair = 128
)

// A ring is the limit of what shared memory can do for a byte stream: one copy
// in and one out, pure spinning, and no locks, checks, deadlines or closing.
type ring struct {
	data    [ringSize]byte
	written atomic.Uint64
	_       [linePair - 8]byte
	read    atomic.Uint64
	_       [4*kib - linePair - 8]byte
}

const ringPairSize = int(unsafe.Sizeof([2]ring{}))

// A ringEnd is one process's end of two rings. It looks at the peer's positions
// only when those that it saw last are used up.
type ringEnd struct {
	in, out          *ring
	read, readable   uint64
	written, roomEnd uint64
}

// newRingEnd returns end 0 or 1 of the rings in mapped memory.
func newRingEnd(memory []byte, end int) *ringEnd {
	rings := (*[2]ring)(unsafe.Pointer(unsafe.SliceData(memory[:ringPairSize])))
	return &ringEnd{in: &rings[end], out: &rings[1-end]}
}

func (e *ringEnd) Read(p []byte) (int, error) {
	for e.readable == e.read {
		e.readable = e.in.written.Load()
	}
	at := e.read % ringSize
	n := copy(p, e.in.data[at:min(at+e.readable-e.read, ringSize)])
	e.read += uint64(n)
	e.in.read.Store(e.read)
	return n, nil
}

func (e *ringEnd) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		for e.roomEnd == e.written {
			e.roomEnd = e.out.read.Load() + ringSize
		}
		at := e.written % ringSize
		n := copy(e.out.data[at:min(at+e.roomEnd-e.written, ringSize)], rest)
		e.written += uint64(n)
		e.out.written.Store(e.written)
		rest = rest[n:]
	}
	return len(p), nil
}

func (e *ringEnd) Close() error { return nil }

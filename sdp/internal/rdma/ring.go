package rdma

import "sync"

// A ring is a queue with room for every receive of a connection. Its size is a power
// of two, so that the counters may wrap.
type ring[T any] struct {
	items      [32]T
	head, tail uint32
}

func (r *ring[T]) len() int { return int(r.tail - r.head) }

func (r *ring[T]) first() *T { return &r.items[r.head%uint32(len(r.items))] }

func (r *ring[T]) push(v T) {
	r.items[r.tail%uint32(len(r.items))] = v
	r.tail++
}

func (r *ring[T]) pop() T {
	v := *r.first()
	r.head++
	return v
}

// A chunkQueue holds unread bytes in ordinary memory. It frees each chunk as soon as
// that has been read.
type chunkQueue struct {
	chunks     *sync.Pool
	head, tail *chunk
}

type chunk struct {
	data       []byte
	start, end int
	next       *chunk
}

// Large chunks are faster. Small ones keep a small window's worth of bytes from
// taking several times its size.
var (
	largeChunks = sync.Pool{New: func() any { return &chunk{data: make([]byte, 16<<10)} }}
	smallChunks = sync.Pool{New: func() any { return &chunk{data: make([]byte, windowStep)} }}
)

func (b *chunkQueue) write(p []byte) {
	for len(p) > 0 {
		if b.tail == nil || b.tail.end == len(b.tail.data) {
			c := b.chunks.Get().(*chunk)
			if b.tail == nil {
				b.head = c
			} else {
				b.tail.next = c
			}
			b.tail = c
		}
		n := copy(b.tail.data[b.tail.end:], p)
		b.tail.end += n
		p = p[n:]
	}
}

// peek returns the first bytes of a queue that is not empty. They stay put until they are skipped.
func (b *chunkQueue) peek() []byte { return b.head.data[b.head.start:b.head.end] }

// skip drops n bytes, at most those that peek gave.
func (b *chunkQueue) skip(n int) {
	c := b.head
	if c.start += n; c.start < c.end {
		return
	}
	if b.head = c.next; b.head == nil {
		b.tail = nil
	}
	c.start, c.end, c.next = 0, 0, nil
	b.chunks.Put(c)
}

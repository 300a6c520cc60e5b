// Package chunks has a queue of bytes in ordinary memory, for those that a program has
// yet to read. It frees each chunk as soon as that has been read.
package chunks

import "sync"

// The sizes of chunk. Large ones are faster. Small ones keep a few bytes from taking
// several times their size.
const (
	largeSize = 16 << 10
	smallSize = 4 << 10
)

var (
	large = sync.Pool{New: func() any { return &chunk{data: make([]byte, largeSize)} }}
	small = sync.Pool{New: func() any { return &chunk{data: make([]byte, smallSize)} }}
)

type chunk struct {
	data       []byte
	start, end int
	next       *chunk
}

// A Queue holds bytes in order. The zero value is empty.
type Queue struct {
	// Small selects the small chunks. It may be changed only while the queue is empty.
	Small      bool
	head, tail *chunk
	size       int
}

func (q *Queue) pool() *sync.Pool {
	if q.Small {
		return &small
	}
	return &large
}

// Len returns the number of bytes in the queue.
func (q *Queue) Len() int { return q.size }

// Write adds a copy of p.
func (q *Queue) Write(p []byte) {
	q.size += len(p)
	for len(p) > 0 {
		if q.tail == nil || q.tail.end == len(q.tail.data) {
			c := q.pool().Get().(*chunk)
			if q.tail == nil {
				q.head = c
			} else {
				q.tail.next = c
			}
			q.tail = c
		}
		n := copy(q.tail.data[q.tail.end:], p)
		q.tail.end += n
		p = p[n:]
	}
}

// Peek returns the first bytes of a queue that is not empty. They stay put until they are skipped.
func (q *Queue) Peek() []byte { return q.head.data[q.head.start:q.head.end] }

// Skip drops n bytes, at most those that Peek gave.
func (q *Queue) Skip(n int) {
	q.size -= n
	c := q.head
	if c.start += n; c.start < c.end {
		return
	}
	if q.head = c.next; q.head == nil {
		q.tail = nil
	}
	c.start, c.end, c.next = 0, 0, nil
	q.pool().Put(c)
}

// Clear drops all the bytes. Those that Peek gave stay valid.
func (q *Queue) Clear() { *q = Queue{Small: q.Small} }

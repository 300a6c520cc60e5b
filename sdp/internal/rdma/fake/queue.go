package fake

import (
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
)

// ringSize is the least power of two that holds n, so that indexing is a mask.
func ringSize(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

// A fifo allocates only when it outgrows its ring.
type fifo[T any] struct {
	ring    []T
	head, n int
}

func (f *fifo[T]) push(v T) {
	if f.n == len(f.ring) {
		ring := make([]T, max(2*f.n, 16))
		copy(ring[copy(ring, f.ring[f.head:]):], f.ring[:f.head])
		f.ring, f.head = ring, 0
	}
	f.ring[(f.head+f.n)&(len(f.ring)-1)] = v
	f.n++
}

func (f *fifo[T]) first() T { return f.ring[f.head] }

func (f *fifo[T]) pop() T {
	var zero T
	v := f.ring[f.head]
	f.ring[f.head] = zero
	f.head = (f.head + 1) & (len(f.ring) - 1)
	f.n--
	return v
}

func (f *fifo[T]) drop(unwanted func(T) bool) {
	for range f.n {
		if v := f.pop(); !unwanted(v) {
			f.push(v)
		}
	}
}

// An eventQueue is a queue on which a reader can block. The caller holds cond.L,
// except where a method says otherwise.
type eventQueue[T any] struct {
	fifo[T]
	cond    sync.Cond
	stopped *atomic.Bool
	closed  bool
	broken  error // reported once the queue is empty
}

func (m *eventQueue[T]) init(h *Host, l sync.Locker) { m.cond.L, m.stopped = l, &h.stopped }

func (m *eventQueue[T]) post(v T) {
	m.push(v)
	m.cond.Broadcast()
}

// wait returns nil once there is something to pop.
func (m *eventQueue[T]) wait() error {
	for {
		switch {
		case m.closed:
			return os.ErrClosed
		case m.stopped.Load():
		case m.n > 0:
			return nil
		case m.broken != nil:
			return m.broken
		}
		m.cond.Wait()
	}
}

func (m *eventQueue[T]) close() error {
	if m.closed {
		return os.ErrClosed
	}
	m.closed = true
	m.cond.Broadcast()
	return nil
}

// wake makes blocked readers check the queue again. It takes the lock itself.
func (m *eventQueue[T]) wake() {
	m.cond.L.Lock()
	defer m.cond.L.Unlock()
	m.cond.Broadcast()
}

// fail makes wait return err once the queue is empty. It takes the lock itself.
func (m *eventQueue[T]) fail(err error) {
	m.cond.L.Lock()
	defer m.cond.L.Unlock()
	m.broken = err
	m.cond.Broadcast()
}

// A workQueue is a send or receive queue. Its counters only grow: requests below
// done have been carried out, and the slots of those below freed may be reused.
type workQueue[T any] struct {
	slots               []T
	depth               int
	freed, done, posted int
}

func newWorkQueue[T any](depth int) workQueue[T] {
	return workQueue[T]{slots: make([]T, ringSize(depth)), depth: depth}
}

func (w *workQueue[T]) index(seq int) int { return seq & (len(w.slots) - 1) }
func (w *workQueue[T]) at(seq int) *T     { return &w.slots[w.index(seq)] }
func (w *workQueue[T]) full() bool        { return w.posted-w.freed == w.depth }
func (w *workQueue[T]) pending() bool     { return w.done < w.posted }

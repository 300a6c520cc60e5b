package rdma

import "iter"

// A ring is a queue with room for every receive of a connection, or every message that it has
// not had acknowledged. Its size is a power
// of two, so that the counters may wrap.
type ring[T any] struct {
	items      [32]T
	head, tail uint32
}

func (r *ring[T]) len() int { return int(r.tail - r.head) }

func (r *ring[T]) first() *T { return &r.items[r.head%uint32(len(r.items))] }

// push adds an item, for the caller to fill in. On the data path that is much quicker than
// building a struct and copying it, which stalls the processor's loads behind its stores.
func (r *ring[T]) push() *T {
	r.tail++
	return &r.items[(r.tail-1)%uint32(len(r.items))]
}

func (r *ring[T]) pop() T {
	v := *r.first()
	r.head++
	return v
}

func (r *ring[T]) all() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for i := r.head; i != r.tail && yield(&r.items[i%uint32(len(r.items))]); i++ {
		}
	}
}

package rdma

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

package bufpool

import (
	"errors"
	"sync"
	"sync/atomic"
)

// ErrBudget means that the budget has no room. Get returns it unwrapped and without
// allocating, so it can serve as back-pressure.
var ErrBudget = errors.New("bufpool: the budget for registered memory is spent")

// A Budget limits the bytes that pools and regions hold. Like the kernel, it
// charges whole pages. The zero Budget allows nothing.
type Budget struct {
	parent *Budget
	limit  int64

	mu   sync.Mutex // taken before the parent's; only writers need it
	used atomic.Int64
}

// NewBudget returns a budget of limit bytes.
func NewBudget(limit int64) *Budget { return &Budget{limit: limit} }

// Share returns a child of b: what it takes counts against both. It reserves
// nothing, so the shares of a budget may add up to more than its limit.
func (b *Budget) Share(limit int64) *Budget { return &Budget{parent: b, limit: limit} }

// Used returns the bytes held under b and its shares. It takes no lock.
func (b *Budget) Used() int64 { return b.used.Load() }

// Limit returns the limit that b was made with.
func (b *Budget) Limit() int64 { return b.limit }

// charge adds n bytes to b and all its ancestors. If any of them has no room, it
// changes none and returns false.
func (b *Budget) charge(n int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n > b.limit-b.used.Load() || b.parent != nil && !b.parent.charge(n) {
		return false
	}
	b.used.Add(n)
	return true
}

func (b *Budget) refund(n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used.Add(-n)
	if b.parent != nil {
		b.parent.refund(n)
	}
}

package bufpool

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync/atomic"
)

// maxBytes keeps rounding from overflowing.
const maxBytes = math.MaxInt / 2

// A Registration is memory registered with a device, such as a *verbs.MR.
type Registration interface {
	// LKey is the key by which local work requests refer to the memory.
	LKey() uint32
	// Close deregisters the memory.
	Close() error
}

// A RegisterFunc registers mem, which is whole pages. If it fails for lack of
// lockable memory, its error should wrap syscall.ENOMEM. It must not call the
// pool that called it.
type RegisterFunc func(mem []byte) (Registration, error)

// A Region is memory with a registration of its own, for instance in another
// protection domain or with other access rights than a pool's.
type Region struct {
	budget *Budget
	pages  []byte
	size   int
	reg    Registration
	closed atomic.Bool
}

// NewRegion returns size zeroed, page-aligned bytes. It registers whole pages
// and charges them to b, or returns [ErrBudget].
func NewRegion(b *Budget, register RegisterFunc, size int) (*Region, error) {
	if err := checkArgs(b, size, register); err != nil {
		return nil, err
	}
	n := roundUp(size, os.Getpagesize())
	if !b.charge(int64(n)) {
		return nil, ErrBudget
	}
	pages, err := mapPages(n)
	if err != nil {
		b.refund(int64(n))
		return nil, fmt.Errorf("bufpool: map %d bytes: %w", n, err)
	}
	reg, err := register(pages)
	if err != nil {
		err = errors.Join(err, unmapPages(pages))
		b.refund(int64(n))
		return nil, fmt.Errorf("bufpool: %w", err)
	}
	return &Region{budget: b, pages: pages, size: size, reg: reg}, nil
}

// Bytes returns the memory, which is valid until Close. After that it is nil.
func (r *Region) Bytes() []byte {
	if r.closed.Load() {
		return nil
	}
	return r.pages[:r.size:r.size]
}

// Close deregisters the memory, unmaps it and gives it back to the budget. No
// posted work request may still refer to it. Further calls do nothing.
func (r *Region) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	// Deregistering fails once the device is gone. Unmapping is safe even so: a
	// device holds the physical pages, never our addresses.
	err := errors.Join(r.reg.Close(), unmapPages(r.pages))
	r.budget.refund(int64(len(r.pages)))
	if err != nil {
		return fmt.Errorf("bufpool: free %d bytes: %w", len(r.pages), err)
	}
	return nil
}

func checkArgs(b *Budget, size int, register RegisterFunc) error {
	switch {
	case b == nil:
		return errors.New("bufpool: the budget is nil")
	case register == nil:
		return errors.New("bufpool: the register function is nil")
	case size <= 0 || size > maxBytes:
		return fmt.Errorf("bufpool: size %d is out of range", size)
	}
	return nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

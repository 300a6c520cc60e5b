package stream

import "sync/atomic"

// A Gate is a listener's limit on open connections, shared by its transports.
// The nil Gate has no limit.
type Gate struct {
	free atomic.Int64
}

// NewGate returns a gate for limit connections, or nil if limit is not positive.
func NewGate(limit int) *Gate {
	if limit <= 0 {
		return nil
	}
	g := &Gate{}
	g.free.Store(int64(limit))
	return g
}

// Enter takes a place if there is one.
func (g *Gate) Enter() bool {
	if g == nil {
		return true
	}
	for {
		n := g.free.Load()
		if n == 0 {
			return false
		}
		if g.free.CompareAndSwap(n, n-1) {
			return true
		}
	}
}

// Leave gives a place back.
func (g *Gate) Leave() {
	if g != nil {
		g.free.Add(1)
	}
}

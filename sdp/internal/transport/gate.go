package transport

import "sync/atomic"

// A Gate is a listener's limit on open connections, shared by its transports.
// The nil Gate has no limit.
type Gate struct {
	free  atomic.Int64
	sweep func()
}

// NewGate returns a gate for limit connections, or nil if limit is not positive.
// When it is full it calls sweep, to find connections that closed unannounced.
func NewGate(limit int, sweep func()) *Gate {
	if limit <= 0 {
		return nil
	}
	g := &Gate{sweep: sweep}
	g.free.Store(int64(limit))
	return g
}

// Enter takes a place if there is one.
func (g *Gate) Enter() bool {
	if g == nil || g.take() {
		return true
	}
	g.sweep()
	return g.take()
}

func (g *Gate) take() bool {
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

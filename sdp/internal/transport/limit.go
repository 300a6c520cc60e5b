package transport

import "sync/atomic"

// A ConnLimit is a listener's limit on open connections, which all its transports
// share. The nil ConnLimit has no limit.
type ConnLimit struct {
	free    atomic.Int64
	recount func()
}

// NewConnLimit returns a limit of n connections, or nil if n is not positive. When
// no slot is free it calls recount, which releases those of any connections that
// have closed without saying so.
func NewConnLimit(n int, recount func()) *ConnLimit {
	if n <= 0 {
		return nil
	}
	l := &ConnLimit{recount: recount}
	l.free.Store(int64(n))
	return l
}

// Acquire takes a slot, and reports whether there was one.
func (l *ConnLimit) Acquire() bool {
	if l == nil || l.take() {
		return true
	}
	l.recount()
	return l.take()
}

func (l *ConnLimit) take() bool {
	for n := l.free.Load(); n > 0; n = l.free.Load() {
		if l.free.CompareAndSwap(n, n-1) {
			return true
		}
	}
	return false
}

// Release gives a slot back.
func (l *ConnLimit) Release() {
	if l != nil {
		l.free.Add(1)
	}
}

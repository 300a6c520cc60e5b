package verbs

import (
	"errors"
	"sync/atomic"
	"syscall"
)

const (
	// With its headers, a request of this size just fills the 256 bytes that a
	// Mellanox card takes in one write to its doorbell.
	wantInline = 236
	inlineStep = 16

	vendorMellanox = 0x02c9
	vendorIntel    = 0x8086
	vendorAlibaba  = 0x1ded
)

// An inlineLadder finds one device's inline size. No query gives it: asking for
// too much just fails to make the queue pair.
type inlineLadder struct {
	vendor uint32
	start  atomic.Int32 // the request that last worked
}

func newInlineLadder(vendor uint32) *inlineLadder {
	l := &inlineLadder{vendor: vendor}
	l.start.Store(wantInline)
	if known := l.knownLimits(); len(known) > 0 {
		l.start.Store(int32(min(wantInline, known[0])))
	}
	return l
}

// knownLimits are those of the vendor's cards, largest first.
func (l *inlineLadder) knownLimits() []int {
	switch l.vendor {
	case vendorIntel:
		return []int{216, 101, 48}
	case vendorAlibaba:
		return []int{96}
	}
	return nil
}

func (l *inlineLadder) below(request int) int {
	for _, limit := range l.knownLimits() {
		if limit < request {
			return limit
		}
	}
	return max(0, request-inlineStep)
}

// negotiate calls create with ever smaller requests until it makes a queue pair,
// and returns the size that this queue pair should use.
func (l *inlineLadder) negotiate(create func(request int) (grant int, err error)) (int, error) {
	for request := int(l.start.Load()); ; request = l.below(request) {
		grant, err := create(request)
		if errors.Is(err, syscall.EINVAL) && request > 0 {
			continue
		}
		if err != nil {
			return 0, err
		}
		l.start.Store(int32(request))
		if l.vendor == vendorMellanox {
			grant = min(grant, wantInline)
		}
		return grant, nil
	}
}

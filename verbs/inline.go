package verbs

import (
	"errors"
	"sync/atomic"
	"syscall"
)

const (
	// With its headers, a request of this size just fills the 256 bytes that a
	// Mellanox NIC takes in one write to its doorbell.
	wantInline = 236
	// inlineStep is the size of a segment of a work request on common devices.
	inlineStep = 16

	vendorMellanox = 0x02c9
	vendorIntel    = 0x8086
	vendorAlibaba  = 0x1ded
)

// knownInlineLimits has the limits of each vendor's devices, largest first. They
// are tried first, because steps of inlineStep would skip over them.
var knownInlineLimits = map[uint32][]int{
	vendorIntel:   {216, 101, 48},
	vendorAlibaba: {96},
}

// An inlineSizer finds the most bytes that one device can send inline. No query gives
// that number, so it asks for less and less until a queue pair can be made.
type inlineSizer struct {
	vendor uint32
	start  atomic.Int32 // the request that last worked
}

func newInlineSizer(vendor uint32) *inlineSizer {
	l := &inlineSizer{vendor: vendor}
	l.start.Store(wantInline)
	if known := knownInlineLimits[l.vendor]; len(known) > 0 {
		l.start.Store(int32(min(wantInline, known[0])))
	}
	return l
}

// below returns the size to ask for after request was refused.
func (l *inlineSizer) below(request int) int {
	for _, limit := range knownInlineLimits[l.vendor] {
		if limit < request {
			return limit
		}
	}
	return max(0, request-inlineStep)
}

// negotiate calls create with ever smaller requests until it makes a queue pair,
// and returns the size that this queue pair should use.
func (l *inlineSizer) negotiate(create func(request int) (grant int, err error)) (int, error) {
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

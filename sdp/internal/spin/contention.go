package spin

import (
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// A spin takes time from others only if no processor that we may use is ever idle.
// Even then it may be just this process and its peer that fill them, and the peer
// should use about as much as we do. So the processors are contended if none idles
// and others use more than twice our time.
//
// Offering the processor with sched_yield would tell as well, but Linux 6.6 and
// later charge each offer a whole time slice.
const (
	othersFactor = 2

	// The kernel counts idle time in steps of 10 ms, so a sample spans several.
	shortestSample = 50 * time.Millisecond
	// On a host with many processors a sample is dear. They are at least this many
	// times their cost apart.
	sampleFactor  = 200
	longestSample = 250 * time.Millisecond // in case we were preempted while we took it
)

// A usageSample has the time used so far by the processors, and by this process.
type usageSample struct {
	limits.Usage
	own time.Duration
}

// contendedSince reports whether the processors were contended between two samples.
func (s usageSample) contendedSince(was usageSample) bool {
	own := s.own - was.own
	return was.Busy > 0 && s.Idle == was.Idle && s.Busy-was.Busy-own > othersFactor*own
}

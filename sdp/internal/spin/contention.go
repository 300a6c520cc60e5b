package spin

import (
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// A spin takes time from others only if no processor that we may use is ever idle.
// Even then it may be just this process and its peer that fill them, and the peer
// should use about as much as we do. So the processors are contended if none idles
// and other programs use more than twice our time. The kernel's own time is left out,
// since a software RDMA device spends it on our behalf.
const (
	othersFactor = 2

	// The kernel counts idle time in steps of 10 ms, so a sample spans several.
	shortestSample = 40 * time.Millisecond
	// On a host with many processors a sample is expensive. Samples are at least this
	// many times their measured cost apart, which keeps them to half a percent.
	sampleFactor  = 200
	longestSample = time.Second // in case we were preempted while we took it

	// A process that has not tried to spin for this long was asleep or is parking anyway,
	// and what others did meanwhile means nothing.
	asleepAfter = 20 * time.Millisecond
	// It takes no sample until it has been trying again for this long, so that sparse traffic pays
	// for none. Until the second sample it spins as if the host were quiet, so this is short.
	awakeAfter = checkInterval
)

// A usageSample has the time used so far by the processors, and by this process.
type usageSample struct {
	limits.Usage
	own processUsage
}

type processUsage struct{ user, total time.Duration }

// contendedSince reports whether the processors were contended between two samples.
func (s usageSample) contendedSince(was usageSample) bool {
	others := s.User - was.User - (s.own.user - was.own.user)
	return s.Idle == was.Idle && others > othersFactor*(s.own.total-was.own.total)
}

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
	// A sample is expensive, above all on a host with many processors. The process uses this many
	// times its measured cost between two, which keeps them to half a percent of its time.
	sampleFactor  = 200
	longestSample = time.Second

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
	own      processUsage
	at, took time.Duration
}

type processUsage struct{ user, total time.Duration }

// contendedSince reports whether the processors were contended between two samples.
func (s usageSample) contendedSince(was usageSample) bool {
	others := s.User - was.User - (s.own.user - was.own.user)
	return s.Idle == was.Idle && others > othersFactor*(s.own.total-was.own.total)
}

// intervalAfter returns how long the next sample can wait, if the process goes on as it has since was.
func (s usageSample) intervalAfter(was usageSample) time.Duration {
	cost := min(s.took, was.took) // one slow sample may be chance
	busy := min(float64(max(s.own.total-was.own.total, 1))/float64(s.at-was.at), 1)
	return max(shortestSample, time.Duration(min(sampleFactor*float64(cost)/busy, float64(longestSample))))
}

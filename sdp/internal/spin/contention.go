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

	// The kernel counts idle time in steps of 10 ms, so two samples are several steps apart. If they were
	// much further apart, one idle moment would hide a long spell of contention.
	sampleSpan = 40 * time.Millisecond
	// A sample is expensive, above all on a host with many processors. The process uses this many times
	// its measured cost between two pairs, which keeps them under one percent of its time.
	sampleFactor = 200
	// longestGap bounds that wait.
	longestGap = time.Second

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

// A sampler decides when to take samples, and compares each with the one before.
type sampler struct {
	last     usageSample
	cost     time.Duration // of a sample
	next     time.Duration // when to call due
	fresh    bool          // last is recent enough to be compared with another
	compared bool          // it has been already
}

// woke is for a process that has not tried to spin for asleepAfter.
func (s *sampler) woke(now time.Duration) { s.fresh, s.next = false, max(s.next, now+awakeAfter) }

// due reports whether to take a sample now, given the processor time that the process has used.
func (s *sampler) due(now, used time.Duration) bool {
	s.next = now + sampleSpan
	due := s.fresh && !s.compared || used-s.last.own.total >= sampleFactor*s.cost || now-s.last.at >= longestGap
	s.fresh = s.fresh && due
	return due
}

// add takes a sample, and reports whether the processors are contended, if it can tell.
func (s *sampler) add(sample usageSample) (contended, known bool) {
	contended, known = sample.contendedSince(s.last), s.fresh
	if s.cost = sample.took; s.last.took > 0 {
		s.cost = min(s.cost, s.last.took) // one slow sample may be chance
	}
	s.last, s.fresh, s.compared = sample, true, known
	return contended, known
}

package spin

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A spin takes time from others only if no processor that we may use is ever idle.
// Even then it may be just this process and its peer that fill them, and the peer
// should use about as much as we do. So the processors are contended if none idles
// and other programs use more than twice our time. The kernel's own time is left out,
// since a software RDMA device spends it on our behalf.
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
	longestSample = time.Second // in case we were preempted while we took it

	// A process that has not waited for this long was asleep, not kept from running, and
	// what others did meanwhile means nothing. It takes no sample until it has been
	// awake for as long, so that sparse traffic pays for none.
	asleepAfter = 20 * time.Millisecond
)

var contention contentionWatch

// A contentionWatch samples the host for the whole process. Its times are on realtime's clock.
type contentionWatch struct {
	_         [64]byte
	nextCheck atomic.Int64
	contended atomic.Bool
	_         [64]byte

	mu         sync.Mutex // held by the waiter that checks
	sample     usageSample
	nextSample time.Duration
}

func (c *contentionWatch) present(now time.Duration) bool {
	if int64(now) >= c.nextCheck.Load() {
		c.check(now)
	}
	return c.contended.Load()
}

func (c *contentionWatch) check(now time.Duration) {
	if !c.mu.TryLock() {
		return
	}
	defer c.mu.Unlock()
	switch due := time.Duration(c.nextCheck.Swap(int64(now + checkInterval))); {
	case now-due > asleepAfter:
		if now-due > longestSample {
			c.contended.Store(false) // that is old news
		}
		c.sample, c.nextSample = usageSample{}, max(c.nextSample, now+asleepAfter)
	case now >= c.nextSample:
		sample := usageSample{hostUsage(), ownUsage()}
		if c.sample.User > 0 {
			c.contended.Store(sample.contendedSince(c.sample))
		}
		c.sample, c.nextSample = sample, now+min(max(shortestSample, sampleFactor*(realtime.Now()-now)), longestSample)
	}
}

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

package sdp

import (
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// ConnStats counts what has happened on a connection.
type ConnStats struct {
	BytesRead    uint64
	BytesWritten uint64
	// CreditStalls counts the times that writing had to wait for the peer.
	CreditStalls uint64
	// MemoryStalls counts the times that buffers could not grow for want of
	// registered memory, or of the memory that the process allows for buffers.
	MemoryStalls uint64
}

// TransportStats counts the connections of one transport. TCP connections
// belong to package net, so for them only Dialed and Accepted are known.
type TransportStats struct {
	Dialed, Accepted uint64
	Open             uint64
	ConnStats        // summed over open and closed connections
}

// Stats is a snapshot of the process's counters.
type Stats struct {
	Transports map[Transport]TransportStats
	// Fallbacks counts the dials that got TCP although a faster transport was
	// allowed, by reason. docs/troubleshooting.md lists the reasons.
	Fallbacks map[string]uint64
	// Missed counts, by transport, the TCP connections that came to a listener while it
	// lacked that transport although it was allowed.
	Missed map[Transport]uint64
	// DialWaits counts the dials that waited in vain for an answer on a faster transport,
	// and DialWaitTime is how long they waited in all.
	DialWaits    uint64
	DialWaitTime time.Duration
	// FailedProofs counts, by reason, the times that a dialler or a listener could not show
	// that TCP leads to the same program as a faster transport does.
	FailedProofs map[string]uint64
	// Moves counts the times that an RDMA connection has moved to TCP, by reason, and under
	// "restored" the times that one has moved back. It stays under RDMA in Transports.
	Moves map[string]uint64
	// PinnedBytes is the registered memory in use, of PinnedBudget.
	PinnedBytes, PinnedBudget int64
	// Workers has, for each RDMA device in use, the connections of each worker.
	Workers map[string][]int
}

// ReadStats returns the process's counters. It takes the lock of each open RDMA
// connection in turn, so it can hold up a Read or Write there for a moment.
func ReadStats() Stats { return processStack().stats() }

// Stats returns the connection's counters, even after Close.
func (c *Conn) Stats() ConnStats {
	if !c.ok() {
		return ConnStats{}
	}
	return c.c.stats()
}

func (c *conn) stats() ConnStats {
	var s ConnStats
	s.BytesRead, s.BytesWritten = c.bytesMoved()
	s.CreditStalls, s.MemoryStalls = c.stream.Stalls()
	return s
}

func (s *ConnStats) add(more ConnStats) {
	s.BytesRead += more.BytesRead
	s.BytesWritten += more.BytesWritten
	s.CreditStalls += more.CreditStalls
	s.MemoryStalls += more.MemoryStalls
}

// counters sums over connections on demand, so that they share nothing while
// they carry bytes.
type counters struct {
	dialed, accepted [settings.MaxTransport + 1]atomic.Uint64
	missed           [settings.MaxTransport + 1]atomic.Uint64
	fallbacks        [transport.Reasons]atomic.Uint64
	failedProofs     [companion.Failures]atomic.Uint64
	moves            [transport.Moves]atomic.Uint64
	dialWaits        atomic.Uint64
	dialWaitTime     atomic.Uint64

	mu   sync.Mutex
	live map[*conn]struct{}
	past [settings.MaxTransport + 1]ConnStats
}

func (k *counters) open(c *conn) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.live == nil {
		k.live = map[*conn]struct{}{}
	}
	k.live[c] = struct{}{}
}

func (k *counters) close(c *conn) {
	final := c.stats()
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.live, c)
	k.past[c.stream.Transport()].add(final)
}

func (s *stack) stats() Stats {
	k := &s.counters
	stats := Stats{
		Transports:   map[Transport]TransportStats{},
		Fallbacks:    byName[transport.Reason](k.fallbacks[:]),
		Missed:       map[Transport]uint64{},
		DialWaits:    k.dialWaits.Load(),
		DialWaitTime: time.Duration(k.dialWaitTime.Load()),
		FailedProofs: byName[companion.Failure](k.failedProofs[:]),
		Moves:        byName[transport.Move](k.moves[:]),
	}
	k.mu.Lock()
	live, past := maps.Clone(k.live), k.past
	k.mu.Unlock()

	var open [len(past)]uint64
	for c := range live {
		open[c.stream.Transport()]++
		past[c.stream.Transport()].add(c.stats())
	}
	for t := range s.transports().All() {
		stats.Transports[Transport(t)] = TransportStats{k.dialed[t].Load(), k.accepted[t].Load(), open[t], past[t]}
	}
	for t := range k.missed {
		if n := k.missed[t].Load(); n > 0 {
			stats.Missed[Transport(t)] = n
		}
	}
	usage := transport.Usage{Workers: map[string][]int{}}
	for _, d := range s.drivers {
		if reporter, ok := d.(transport.UsageReporter); ok {
			reporter.AddUsage(&usage)
		}
	}
	stats.PinnedBytes, stats.PinnedBudget, stats.Workers = usage.PinnedBytes, usage.PinnedBudget, usage.Workers
	return stats
}

// byName returns the counts that are not 0, under the names of their indexes.
func byName[Index interface {
	~uint8
	fmt.Stringer
}](counts []atomic.Uint64) map[string]uint64 {
	named := map[string]uint64{}
	for i := range counts {
		if n := counts[i].Load(); n > 0 {
			named[Index(i).String()] += n
		}
	}
	return named
}

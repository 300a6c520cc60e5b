// Package peers is the one cache of what dials have learned about other hosts, so
// that only the first dial pays for finding out that a transport can't reach one.
//
// A stale entry can only send a dial on to the next transport, or make its packets
// smaller. It never makes a dial reach the wrong program.
package peers

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
)

const (
	// firstTimeout is how long a dial waits for a host that we know nothing of. It
	// is many round trips within a site, and less than TCP's first retransmission.
	firstTimeout = 500 * time.Millisecond
	// knownTimeout is for a host that has answered within recently. Such a host is
	// more likely to be busy with a burst of dials than to have lost its device.
	knownTimeout = 5 * time.Second
	recently     = time.Minute

	// leastSilence is about as soon as a host can answer. A dial that gave up before then
	// starts a probe, but sends no other dial to TCP until that has failed too.
	leastSilence = 5 * time.Millisecond

	// failureLifetime is how long a failure that is cheap to find again is trusted.
	failureLifetime = time.Second

	// An address whose proof has failed is left alone for failureLifetime, and for twice as
	// long after each further failure, up to longestBackoff.
	longestBackoff = 30 * time.Second

	// mtuLifetime is how long a host's smaller MTU is trusted. Finding it again costs
	// one handshake, and a connection that uses it needlessly is slower for all its life.
	mtuLifetime = time.Minute

	// A silent host is probed at once, and then at intervals that double. It is
	// forgotten when no dial has asked about it for forgetAfter.
	probeTimeout  = 2 * time.Second
	firstInterval = time.Second
	lastInterval  = time.Minute
	forgetAfter   = 10 * time.Minute

	// These bound the table's memory, and the queue pairs that probes hold at once.
	// A host can have an entry for shared memory and one for RDMA.
	maxEntries = 2 * 4096
	maxProbes  = 16
)

// A Key is a host as one transport sees it. With the zero Host, it stands for all hosts.
type Key struct {
	Transport settings.Transport
	Host      netip.Addr
	Port      uint16 // set for what is known of one listener's proofs
}

// A Probe returns nil if the host answers a request to the port.
type Probe func(ctx context.Context, port uint16) error

// A Table is a bounded cache. The zero value is empty. Its methods must be called
// outside any synctest bubble that the table itself is not in.
type Table struct {
	mu      sync.Mutex
	entries map[Key]*entry
	probing int
}

// An entry says that a host has answered, has failed or is silent. A change from
// one of those to another makes a new entry.
type entry struct {
	answered time.Time

	failure error
	expires time.Time     // of the failure, unless the host is silent
	backoff time.Duration // the time for which the last failed proof was remembered

	// A silent host's failure lasts until a probe gets through.
	nextProbe *time.Timer
	asked     time.Time // when a dial last asked about it
	port      uint16    // of that dial, since what is silent may be just one stopped program

	mtu mtuLimit // passes from each entry for the host to the next
}

type mtuLimit struct {
	bytes   int
	expires time.Time
}

// MTU returns the largest path MTU that the host is known to take, or 0.
func (t *Table) MTU(k Key) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entries[k]; e != nil && time.Now().Before(e.mtu.expires) {
		return e.mtu.bytes
	}
	return 0
}

// LimitMTU records that the host has answered by asking for a path MTU of at most mtu.
func (t *Table) LimitMTU(k Key, mtu int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := &entry{answered: time.Now()}
	t.put(k, e)
	e.mtu = mtuLimit{mtu, e.answered.Add(mtuLifetime)}
}

// Failure returns the remembered reason why a dial to the port would fail, or nil.
func (t *Table) Failure(k Key, port uint16) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch e := t.entries[k]; {
	case e == nil:
	case e.nextProbe != nil:
		e.asked, e.port = time.Now(), port
		return e.failure
	case time.Now().Before(e.expires):
		return e.failure
	}
	return nil
}

// Timeout returns how long a dial that can fall back should wait for the host's answer.
func (t *Table) Timeout(k Key) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entries[k]; e != nil && time.Since(e.answered) < recently {
		return knownTimeout
	}
	return firstTimeout
}

// Answered records an answer from the host, even if it was a refusal.
func (t *Table) Answered(k Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.put(k, &entry{answered: time.Now()})
}

// Failed records a failure, which Failure returns for the next second.
func (t *Table) Failed(k Key, failure error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.put(k, &entry{failure: failure, expires: time.Now().Add(failureLifetime)})
}

// BackOff records that a proof, which began at start, has failed. It is ignored if another has
// succeeded since, or if another's failure is still remembered.
func (t *Table) BackOff(k Key, start time.Time, failure error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	backoff, now := failureLifetime, time.Now()
	if old := t.entries[k]; old != nil {
		if old.answered.After(start) || now.Before(old.expires) {
			return
		}
		if now.Sub(old.expires) < forgetAfter {
			backoff = min(max(2*old.backoff, backoff), longestBackoff)
		}
	}
	t.put(k, &entry{failure: failure, expires: now.Add(backoff), backoff: backoff})
}

// Silent records that a dial to the port, which began at start, had no answer. Failure
// then returns failure until a probe gets through. The silence is ignored if the host
// has answered another dial since, or had answered recently and was not given its time.
func (t *Table) Silent(k Key, port uint16, start time.Time, failure error, probe Probe) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := t.entries[k]; old != nil && (old.nextProbe != nil || old.answered.After(start) ||
		time.Since(old.answered) < recently && time.Since(start) < knownTimeout) {
		return
	}
	e, interval := &entry{failure: failure, asked: time.Now(), port: port}, firstInterval
	if time.Since(start) < leastSilence {
		e.failure = nil
	}
	e.nextProbe = time.AfterFunc(0, func() {
		port, ok := t.startProbe(k, e)
		if !ok {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
		defer cancel()
		err := probe(ctx, port)

		t.mu.Lock()
		defer t.mu.Unlock()
		t.probing--
		if err == nil {
			t.put(k, &entry{answered: time.Now()})
		} else if t.entries[k] == e {
			e.failure = failure
			e.nextProbe.Reset(interval)
			interval = min(2*interval, lastInterval)
		}
	})
	t.put(k, e)
}

func (t *Table) startProbe(k Key, e *entry) (port uint16, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.entries[k] != e:
	case time.Since(e.asked) > forgetAfter:
		delete(t.entries, k)
	case t.probing >= maxProbes:
		e.nextProbe.Reset(probeTimeout)
	default:
		t.probing++
		return e.port, true
	}
	return 0, false
}

func (t *Table) put(k Key, e *entry) {
	if t.entries == nil {
		t.entries = map[Key]*entry{}
	}
	if old := t.entries[k]; old != nil {
		e.mtu = old.mtu
	}
	t.drop(k)
	for other := range t.entries {
		if len(t.entries) < maxEntries {
			break
		}
		t.drop(other) // a map's order is random, so this evicts at random
	}
	t.entries[k] = e
}

func (t *Table) drop(k Key) {
	if e := t.entries[k]; e != nil && e.nextProbe != nil {
		e.nextProbe.Stop()
	}
	delete(t.entries, k)
}

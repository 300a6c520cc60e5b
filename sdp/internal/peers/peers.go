// Package peers is the one cache of what dials have learned about other hosts, so
// that only the first dial pays for finding out that a transport can't reach one.
//
// A stale entry can only send a dial on to the next transport, or make its packets
// smaller. It never makes a dial reach the wrong program.
package peers

import (
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
)

const (
	// failureLifetime is how long a failure that is cheap to find again is trusted.
	failureLifetime = time.Second

	// mtuLifetime is how long a host's smaller MTU is trusted. Finding it again costs
	// one handshake, and a connection that uses it needlessly is slower for all its life.
	mtuLifetime = time.Minute

	// forgetAfter is how long a silence or a back-off outlives the last dial that met it.
	forgetAfter = 10 * time.Minute

	// maxEntries bounds the table's memory. A host can have an entry for shared memory
	// and one for RDMA.
	maxEntries = 2 * 4096
	// evictionChoices is how many entries a full table looks at for one that has never answered.
	evictionChoices = 8
)

// A Key is a host as one transport sees it. With the zero Host, it stands for all hosts.
type Key struct {
	Transport settings.Transport
	Host      netip.Addr
	Port      uint16     // set for what is known of one listener
	From      netip.Addr // set for what holds only from one of our addresses
}

// A Table is a bounded cache. The zero value is empty. Its methods must be called
// outside any synctest bubble that the table itself is not in.
type Table struct {
	mu         sync.Mutex
	entries    map[Key]*entry
	answerTime time.Duration // a moving average over all hosts; 0 until one has accepted a dial

	// These count the probes that are running.
	nearProbes, distantProbes int
}

type entry struct {
	answered time.Time // zero if it never has

	failure error
	expires time.Time     // of the failure
	backoff time.Duration // the time for which the last failed proof was remembered
	// failed is when a listener first refused or failed its proof, since its last answer.
	failed time.Time

	silence *silence // nil unless the host is being probed

	mtu        int
	mtuExpires time.Time
}

// Failure returns the remembered reason why a dial to the port would fail, or nil.
func (t *Table) Failure(k Key, port uint16) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[k]
	if e == nil {
		return nil
	}
	if time.Now().Before(e.expires) {
		return e.failure
	}
	if s := e.silence; s != nil {
		if t.ask(e, port); s.confirmed {
			return s.failure
		}
	}
	return nil
}

// Answered records an answer from a host, even if it was a refusal, or a listener's proof.
func (t *Table) Answered(k Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entry(k).answer()
}

func (e *entry) answer() {
	e.answered = time.Now()
	e.clearFailure()
	e.endSilence()
}

func (e *entry) clearFailure() {
	e.failure, e.expires, e.backoff, e.failed = nil, time.Time{}, 0, time.Time{}
}

// Failed records a failure, which Failure returns for the next second.
func (t *Table) Failed(k Key, failure error) { t.FailedFor(k, failure, failureLifetime) }

// FailedFor is Failed with another lifetime.
func (t *Table) FailedFor(k Key, failure error, lifetime time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entry(k)
	e.failure, e.expires = failure, time.Now().Add(lifetime)
}

// MTU returns the largest path MTU that the host is known to take, or 0.
func (t *Table) MTU(k Key) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entries[k]; e != nil && time.Now().Before(e.mtuExpires) {
		return e.mtu
	}
	return 0
}

// LimitMTU records that the host has answered by asking for a path MTU of at most mtu.
func (t *Table) LimitMTU(k Key, mtu int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entry(k)
	e.answer()
	e.mtu, e.mtuExpires = mtu, e.answered.Add(mtuLifetime)
}

// entry returns the key's entry, which it makes if need be.
func (t *Table) entry(k Key) *entry {
	if t.entries == nil {
		t.entries = map[Key]*entry{}
	}
	if t.entries[k] == nil {
		if len(t.entries) >= maxEntries {
			t.evict()
		}
		t.entries[k] = &entry{}
	}
	return t.entries[k]
}

// evict drops an entry at random, which is a map's order. It prefers one that has never
// answered, so that a program which dials much of the internet still knows its own fleet.
func (t *Table) evict() {
	seen := 0
	for k, e := range t.entries {
		if seen++; e.answered.IsZero() || seen == evictionChoices {
			e.endSilence()
			delete(t.entries, k)
			return
		}
	}
}

package peers

import (
	"cmp"
	"time"
)

// This file says how long a dial that can fall back waits for a host, in all.

const (
	// firstWait applies until some host has accepted a dial. It is enough for an emulated
	// machine, and is what TCP loses with one SYN.
	firstWait = time.Second
	// A server's first answer is far slower than its later ones, since it has to set its device
	// up. So a new host gets coldFactor times the usual time, and at least shortestWait.
	coldFactor   = 50
	shortestWait = 250 * time.Millisecond
	// Beyond firstWait, the wait grows only by slowFactor times the usual time.
	slowFactor = 2
	// knownWait is for a host that has answered. Such a host is more likely to be busy
	// with a burst of dials than to have lost its device.
	knownWait = 5 * time.Second

	// A new answer has a weight of one in smoothing, as in TCP's estimate of the round trip.
	// One that took over slowestAnswer says more of an outage than of the host.
	smoothing     = 8
	slowestAnswer = time.Second
)

// Accepted is Answered for a dial that a program has accepted, after the given wait. A refusal's
// time is of no use, since the peer's kernel sends it.
func (t *Table) Accepted(k Key, waited time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entry(k).answer()
	waited = min(max(waited, 1), slowestAnswer)
	usual := cmp.Or(t.answerTime, waited)
	t.answerTime = usual + (waited-usual)/smoothing
}

// Known reports whether the host has ever answered.
func (t *Table) Known(k Key) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.entries[k].known()
}

func (e *entry) known() bool { return e != nil && !e.answered.IsZero() }

// Wait returns how long to wait for the host.
func (t *Table) Wait(k Key) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.wait(t.entries[k])
}

// NewHostWait returns how long to wait for a host that has never answered.
func (t *Table) NewHostWait() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.wait(nil)
}

func (t *Table) wait(e *entry) time.Duration {
	switch {
	case e.known():
		return knownWait
	case t.answerTime == 0:
		return firstWait
	}
	return max(min(coldFactor*t.answerTime, firstWait+slowFactor*t.answerTime), shortestWait)
}

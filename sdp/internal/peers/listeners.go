package peers

import "time"

// This file has what is known of one address and port. A server that restarts refuses dials and
// breaks proofs for a moment, and nothing of that may keep its successor's clients on TCP.

const (
	// recently is how long a proof speaks for an address, and how long one failure counts
	// towards a second.
	recently = time.Minute

	// An address whose proof has failed is left alone for failureLifetime, and for twice as
	// long after each further failure, up to longestBackoff.
	longestBackoff = 30 * time.Second
)

// ProvedLately reports whether the listener has given a proof in the last minute.
func (t *Table) ProvedLately(k Key) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.entries[k].provedLately()
}

func (e *entry) provedLately() bool { return e.known() && time.Since(e.answered) < recently }

// failsAgain records the failure of a dial that began at start, and reports whether an earlier
// one had ended by then. One restart can fail many dials, but only those that it overlaps.
func (e *entry) failsAgain(start time.Time) bool {
	if e.failed.IsZero() || time.Since(e.failed) >= recently && time.Since(e.expires) >= recently {
		e.failed = time.Now()
		return false
	}
	return !start.Before(e.failed)
}

// Refused records that a dial, which began at start, found no listener on the transport and has
// now connected over TCP. From the second such dial on, Failure returns failure for a second.
// An address that has proved itself lately is exempt, since a successor that has the TCP port
// takes a moment to get the others.
func (t *Table) Refused(k Key, start time.Time, failure error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entry(k); !e.provedLately() && e.failsAgain(start) {
		e.failure, e.expires = failure, time.Now().Add(failureLifetime)
	}
}

// BackOff records that a proof, which began at start, has failed. It is ignored if another has
// succeeded since, or if another's failure is still remembered. An address that has proved
// itself lately must fail twice.
func (t *Table) BackOff(k Key, start time.Time, failure error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, now := t.entry(k), time.Now()
	if e.answered.After(start) || now.Before(e.expires) || e.provedLately() && !e.failsAgain(start) {
		return
	}
	if now.Sub(e.expires) >= forgetAfter {
		e.backoff = 0
	}
	e.backoff = min(max(2*e.backoff, failureLifetime), longestBackoff)
	e.failure, e.expires = failure, now.Add(e.backoff)
}

// Gone records that a TCP dial has failed, so that whatever listens there next starts afresh.
// Unlike the other methods, it may be called in a synctest bubble.
func (t *Table) Gone(k Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entries[k]; e != nil {
		e.clearFailure()
	}
}

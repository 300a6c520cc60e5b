package peers

import (
	"context"
	"time"
)

// This file keeps dials away from a host that does not answer, and probes it until it does.

const (
	// leastSilence is about as soon as a host can answer. A dial that gave up before then
	// starts a probe, and is no evidence itself.
	leastSilence = 5 * time.Millisecond

	probeWait = 2 * time.Second

	// A host is probed at once, and then at intervals that double, from one start to the next.
	firstInterval = time.Second
	lastInterval  = time.Minute
	// For wantedFor after a dial has asked about a host, the interval is at most knownInterval
	// if it has ever answered, and otherwise newInterval.
	wantedFor     = 10 * time.Second
	knownInterval = 2 * time.Second
	newInterval   = 8 * time.Second

	// These bound the queue pairs that probes hold at once. Distant hosts have a bound of
	// their own, so that they can't hold up the return of a near one.
	maxProbes        = 64
	maxDistantProbes = 4
)

// A Probe returns nil if the host answers a request to the port within the wait.
type Probe func(port uint16, wait time.Duration) error

// An Unanswered is a dial that has had no answer.
type Unanswered struct {
	// Port is the one to probe, since what is silent may be just one stopped program.
	Port   uint16
	Start  time.Time
	Waited time.Duration // without the time that went on our own work
	// Failure is for the dials that are kept away.
	Failure error
	Probe   Probe
}

// A silence lasts from an unanswered dial until the host answers or is forgotten.
type silence struct {
	failure   error
	confirmed bool      // dials are kept away
	began     time.Time // when the first dial gave up
	missed    time.Time // when the first that counts as evidence did
	distant   bool
	ended     chan struct{}

	asked   time.Time // when a dial last asked about the host
	port    uint16    // of that dial
	waiters int       // in AwaitAnswer

	probe    Probe
	probing  bool
	probed   time.Time // when the last probe began
	interval time.Duration
	timer    *time.Timer // nil until it is first needed
}

// Silent records an unanswered dial and starts to probe, unless the host has answered another
// since that one began. Failure keeps dials away once the host has had its whole wait, from one
// dial or from the probes, or has let two dials give up one after the other. So neither a burst
// nor one dial in a hurry sends others to TCP.
func (t *Table) Silent(k Key, d Unanswered) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entry(k)
	if e.answered.After(d.Start) {
		return
	}
	switch s := e.beginSilence(d); {
	case d.Waited >= t.wait(e):
		s.confirmed = true
	case d.Waited < max(leastSilence, t.answerTime):
	case s.missed.IsZero():
		s.missed = time.Now()
	case !d.Start.Before(s.missed):
		s.confirmed = true
	}
	t.ask(e, d.Port)
}

// Distant is Silent for a host that is so unlikely to answer that no dial has waited for it.
// It is probed only when a dial asks about it, so nothing goes on after the last dial's probe.
func (t *Table) Distant(k Key, d Unanswered) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entry(k); !e.known() {
		s := e.beginSilence(d)
		s.confirmed, s.distant = true, true
		t.ask(e, d.Port)
	}
}

// AwaitAnswer waits for as long as the host's silence keeps dials away, and counts meanwhile as
// a dial that keeps asking. It returns the context's error, if any.
func (t *Table) AwaitAnswer(ctx context.Context, k Key, port uint16) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.entries[k]; e != nil && e.silence != nil && e.silence.confirmed {
		s := e.silence
		s.waiters, s.distant = s.waiters+1, false
		t.ask(e, port)
		t.mu.Unlock()
		select {
		case <-s.ended:
		case <-ctx.Done():
		}
		t.mu.Lock()
		s.waiters, s.asked = s.waiters-1, time.Now()
	}
	return ctx.Err()
}

func (e *entry) beginSilence(d Unanswered) *silence {
	if e.silence == nil {
		e.silence = &silence{failure: d.Failure, probe: d.Probe, began: time.Now(), ended: make(chan struct{})}
	}
	return e.silence
}

func (e *entry) endSilence() {
	if s := e.silence; s != nil {
		if s.timer != nil {
			s.timer.Stop()
		}
		close(s.ended)
		e.silence = nil
	}
}

// ask notes that a dial wants the silent host, which may bring the next probe forward.
func (t *Table) ask(e *entry, port uint16) {
	e.silence.asked, e.silence.port = time.Now(), port
	t.schedule(e)
}

// schedule starts a probe if one is due, and otherwise sets the timer.
func (t *Table) schedule(e *entry) {
	s := e.silence
	if s == nil || s.probing {
		return
	}
	interval, running, most := s.interval, &t.nearProbes, maxProbes
	switch unasked := time.Since(s.asked); {
	case s.distant:
		running, most = &t.distantProbes, maxDistantProbes
	case s.waiters > 0 || unasked < wantedFor:
		if interval = min(interval, newInterval); e.known() {
			interval = min(interval, knownInterval)
		}
	case unasked > forgetAfter:
		e.endSilence()
		return
	}
	pause := interval - time.Since(s.probed)
	if pause <= 0 && *running < most {
		t.startProbe(e, running)
		return
	}
	if pause <= 0 {
		pause = firstInterval // for room among the probes
	}
	switch {
	case s.distant:
	case s.timer != nil:
		s.timer.Reset(pause)
	default:
		s.timer = time.AfterFunc(pause, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.schedule(e)
		})
	}
}

func (t *Table) startProbe(e *entry, running *int) {
	s, port := e.silence, e.silence.port
	s.probing, s.probed, s.interval = true, time.Now(), min(max(2*s.interval, firstInterval), lastInterval)
	*running++
	go func() {
		err := s.probe(port, probeWait)
		t.mu.Lock()
		defer t.mu.Unlock()
		*running--
		s.probing = false
		switch {
		case err == nil:
			e.answer()
		case e.silence == s && !s.distant:
			s.confirmed = s.confirmed || time.Since(s.began) >= t.wait(e)
			t.schedule(e)
		}
	}()
}

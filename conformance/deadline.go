package conformance

import (
	"errors"
	"math"
	"net"
	"os"
	"time"
)

func deadlineTests() []test {
	return []test{
		{name: "TimeoutError", body: timeoutError},
		{name: "PastDeadlineDuringCall", body: pastDeadlineDuringCall},
		{name: "ExtremeTimes", body: extremeTimes},
		{name: "DeadlineMovedEarlier", body: deadlineMovedEarlier},
		{name: "DeadlineMovedLater", body: func(s *scope) { deadlineLifted(s, distant()) }},
		{name: "DeadlineCleared", body: func(s *scope) { deadlineLifted(s, time.Time{}) }},
		{name: "ExpiredDeadline", body: bothWays(expiredDeadline)},
		{name: "WriteTimesOutPartWay", body: writeTimesOutPartWay},
		{name: "LivenessProbe", body: bothWays(livenessProbe)},
		{name: "ListenerDeadline", body: listenerDeadline},
	}
}

// soon sets a deadline a moment from now, and returns it.
func (s *scope) soon(set func(time.Time) error) time.Time {
	deadline := time.Now().Add(s.moment())
	s.ok("setting a deadline", set(deadline))
	return deadline
}

func (s *scope) wantTimeoutAt(deadline time.Time, op string, c *call) {
	_, err := c.result()
	s.wantTimeout(op, err)
	if early := time.Until(deadline); early > 0 {
		s.fatalf("%s timed out %v early", op, early)
	}
}

func timeoutError(s *scope) {
	ln := s.listen()
	a, _ := s.connect(ln)
	s.wantTimeoutAt(s.soon(a.SetReadDeadline), "read", s.startRead(a))
	s.wantTimeoutAt(s.soon(a.SetWriteDeadline), "write", s.startFlood(a).call)
	if d, ok := ln.(deadliner); ok {
		s.wantTimeoutAt(s.soon(d.SetDeadline), "accept", s.startAccept(ln))
	}
}

func (s *scope) startAccept(ln net.Listener) *call {
	return s.start(func() (int, error) { return 0, s.acceptErr(ln) })
}

func pastDeadlineDuringCall(s *scope) {
	a, b := s.pair()
	reads := []*call{s.startRead(a), s.startRead(a)}
	f := s.blockedWrite(a)
	s.ok("SetReadDeadline", a.SetReadDeadline(past()))
	for _, r := range reads {
		s.wantTimeoutAt(past(), "read", r)
	}
	s.ok("SetReadDeadline", a.SetReadDeadline(time.Time{}))
	r := s.blockedRead(a)
	f.pending("Write after a read deadline")
	s.receive(b, 0, s.interrupt(a, f))
	r.pending("Read after a write deadline")
	s.send(b, 0, 1)
	s.wantOneByte(r)
	s.exchange(a, b)
}

func extremeTimes(s *scope) {
	a, b := s.pair()
	for _, gone := range []time.Time{
		time.Time{}.Add(1), time.Date(1, 1, 1, 1, 1, 1, 1, time.UTC), time.Date(1600, 1, 1, 0, 0, 0, 0, time.UTC),
		time.Unix(0, 0), time.Unix(0, 1), time.Now().Add(math.MinInt64),
	} {
		s.ok("SetDeadline", a.SetDeadline(gone))
		s.wantTimeout("write", s.writeErr(a))
		s.wantTimeout("read", s.readErr(a))
	}
	for _, never := range []time.Time{
		time.Unix(0, math.MaxInt64), time.Date(2300, 1, 1, 0, 0, 0, 0, time.UTC), time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC),
		time.Unix(1<<60, 0), time.Now().Add(math.MaxInt64), {},
	} {
		s.ok("SetDeadline", a.SetDeadline(never))
		r := s.blockedRead(a)
		s.send(b, 0, 1)
		s.wantOneByte(r)
		s.exchange(a, b)
	}
}

func deadlineMovedEarlier(s *scope) {
	a, _ := s.pair()
	s.ok("SetDeadline", a.SetDeadline(distant()))
	r, f := s.startRead(a), s.blockedWrite(a)
	s.wantTimeoutAt(s.soon(a.SetReadDeadline), "read", r)
	s.wantTimeoutAt(s.soon(a.SetWriteDeadline), "write", f.call)
}

// deadlineLifted replaces the deadline of blocked calls before it passes.
func deadlineLifted(s *scope, next time.Time) {
	for lead := 4 * s.moment(); ; lead *= 2 {
		a, b := s.pair()
		r, f := s.startRead(a), s.blockedWrite(a)
		first := time.Now().Add(lead)
		s.ok("SetDeadline", a.SetDeadline(first))
		s.settle()
		s.ok("SetDeadline", a.SetDeadline(next))
		if !time.Now().Before(first) {
			continue // The old deadline has already passed, so either result would be right.
		}
		s.sleep(time.Until(first) + 2*s.moment())
		r.pending("Read under a deadline that was lifted")
		f.pending("Write under a deadline that was lifted")
		s.send(b, 0, 1)
		s.wantOneByte(r)
		s.receive(b, 0, s.interrupt(a, f))
		return
	}
}

func expiredDeadline(s *scope, a, b net.Conn) {
	s.send(b, 0, 100)
	s.receive(a, 0, 1) // so the rest has arrived too
	s.ok("SetDeadline", a.SetDeadline(past()))
	for range 3 {
		s.wantTimeout("read", s.readErr(a))
		s.wantTimeout("write", s.writeErr(a))
	}
	s.ok("SetDeadline", a.SetDeadline(distant()))
	s.receive(a, 1, 99)

	// A deadline that passed while a call waited lasts in the same way.
	s.wantTimeoutAt(s.soon(a.SetReadDeadline), "read", s.startRead(a))
	s.send(b, 0, 100)
	s.settle()
	s.wantTimeout("read", s.readErr(a))
	s.ok("SetDeadline", a.SetDeadline(time.Time{}))
	s.receive(a, 0, 100)
	s.exchange(a, b)
}

func writeTimesOutPartWay(s *scope) {
	a, b := s.pair()
	n := s.fill(a)
	const more = 3 * chunk
	s.all(func() {
		s.send(a, n, more)
		s.ok("Close", a.Close())
	}, func() { s.receive(b, 0, n+more) })
	s.wantEOF(b)
}

func livenessProbe(s *scope, a, b net.Conn) {
	probe := func() error {
		s.ok("SetReadDeadline", a.SetReadDeadline(time.Now().Add(time.Millisecond)))
		return s.readErr(a)
	}
	for range 5 {
		s.wantTimeout("read", probe())
	}
	s.ok("SetReadDeadline", a.SetReadDeadline(time.Time{}))
	s.exchange(a, b)
	s.ok("Close", b.Close())
	s.eventually(func() error {
		err := probe()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		if !isEOF(err) {
			s.fatalf("probing a closed peer gave %v; want io.EOF", err)
		}
		return nil
	})
}

func listenerDeadline(s *scope) {
	ln := s.listen()
	d := need[deadliner](s, ln, "SetDeadline")
	blocked := s.startAccept(ln)
	s.settle()
	s.ok("SetDeadline", d.SetDeadline(past()))
	s.wantTimeoutAt(past(), "accept", blocked)

	a := s.dial(ln)
	s.settle()
	for range 3 {
		s.wantTimeout("accept", s.acceptErr(ln))
	}

	// Accept under a deadline, and use the connection after it has passed.
	for lead := s.moment(); ; lead *= 2 {
		deadline := time.Now().Add(lead)
		s.ok("SetDeadline", d.SetDeadline(deadline))
		b, err := ln.Accept()
		if errors.Is(err, os.ErrDeadlineExceeded) && !time.Now().Before(deadline) {
			continue
		}
		s.ok("Accept", err)
		s.adopt(b)
		s.sleep(time.Until(deadline) + s.moment())
		s.exchange(a, b)
		return
	}
}

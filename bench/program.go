package main

import (
	"context"
	"fmt"
	"net/netip"
	"time"
)

// A program is one of the things that a row compares.
type program struct {
	name   string
	start  func(context.Context, trial) (session, error) // nil if another program's processes measure it
	paired string                                        // a program that this one's processes measure as well
}

// renamed returns a program that does the same in processes of its own.
func (p program) renamed(name string) program { return program{name: name, start: p.start} }

// A session is a program's processes for one round. They are idle between turns.
type session interface {
	takeTurn() error
	// finish ends the processes, even after a failure, and sums up their turns.
	finish() (outcome, error)
}

// An outcome is what a session measured.
type outcome struct{ Sample, Paired sample }

// A trial is what a program is told about one round.
type trial struct {
	Host    netip.Addr    // the server's
	Agent   agent         // starts the server, if that is in another guest
	Time    time.Duration // of all the turns together
	Turns   int
	WarmUp  time.Duration // of each turn
	Profile string        // a prefix, or empty
	Round   int
	Pin     pinning
	CPUs    cpuPair
	Build   build
}

func (t trial) turnTime() time.Duration { return t.Time / time.Duration(t.Turns) }

func (t trial) profilePath(side string) string {
	return fmt.Sprintf("%s.%s.%d.pprof", t.Profile, side, t.Round)
}

// undivided returns a program that can't pause. It has all its time at once, in the middle of the round.
func undivided(name string, run func(context.Context, trial) (outcome, error)) program {
	return program{name: name, start: func(ctx context.Context, t trial) (session, error) {
		return &singleRun{before: (t.Turns - 1) / 2, run: func() (outcome, error) { return run(ctx, t) }}, nil
	}}
}

type singleRun struct {
	before int // turns to let pass
	run    func() (outcome, error)
	got    outcome
}

func (s *singleRun) takeTurn() (err error) {
	if s.before == 0 {
		s.got, err = s.run()
	}
	s.before--
	return err
}

func (s *singleRun) finish() (outcome, error) { return s.got, nil }

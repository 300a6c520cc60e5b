package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"slices"
	"time"
)

// A series is one program's samples in one row, a round each, or why it has none.
type series struct {
	Samples []sample
	Missing bool // it isn't installed, or the host doesn't allow it
	Err     string
}

func (s series) void() bool { return s.Missing || s.Err != "" }

// extend adds a round to the series. One failure voids it all.
func (s series) extend(got sample, err error) series {
	switch {
	case err == nil:
		return series{Samples: append(s.Samples, got)}
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, errUnavailable):
		return series{Missing: true}
	}
	return series{Err: err.Error()}
}

// errUnavailable marks a run for which the host lacks something.
var errUnavailable = errors.New("not available on this host")

// results has the series by row and then by program.
type results map[string]map[string]series

// runGrace is the time beyond its own length after which a run counts as hung.
const runGrace = time.Minute

var loopback = netip.MustParseAddr("127.0.0.1")

// measure goes over all the rows again and again. A host keeps its moods for
// seconds, so rounds that followed each other would agree more than they should.
func (all results) measure(ctx context.Context, s settings, rows []row, progress io.Writer) {
	var passes int
	for _, r := range rows {
		all[r.name] = map[string]series{}
		passes = max(passes, r.plan(s).rounds)
	}
	start := time.Now()
	for pass := range passes {
		for _, r := range rows {
			if round := r.plan(s).roundIn(pass, passes); round > 0 && !all[r.name][r.ours.name].void() {
				r.measureRound(ctx, s, round, all[r.name])
			}
			if ctx.Err() != nil {
				return
			}
		}
		fmt.Fprintf(progress, "Pass %d of %d done after %.0f s.\n", pass+1, passes, time.Since(start).Seconds())
	}
}

// measureRound starts every program afresh, lets them take turns, and adds a
// sample to each one's series. A round that is interrupted adds nothing.
func (r row) measureRound(ctx context.Context, s settings, round int, got map[string]series) {
	plan := r.plan(s)
	var order, resting []program
	for _, p := range r.programs(s) {
		switch {
		case p.start == nil || got[p.name].void():
		case r.sitsOut(s, p, round):
			resting = append(resting, p)
		default:
			order = append(order, p)
		}
	}
	first := (round - 1) % len(order)
	busy, busyErr := startNeighbours(ctx, r.neighbours, r.trial(s, r.ours, round))
	var players []*player
	for _, p := range slices.Concat(order[first:], order[:first]) {
		next := newPlayer(ctx, p, r.trial(s, p, round))
		if next.session != nil && len(busy) > 0 {
			next.session = &besideNeighbours{session: next.session, neighbours: busy}
		}
		players = append(players, next)
	}
	for range plan.turns() {
		for _, p := range players {
			p.takeTurn()
		}
		slices.Reverse(players) // so that drift favours nobody
	}
	busyErr = errors.Join(busyErr, busy.end())
	for _, p := range players {
		p.finish()
	}
	if ctx.Err() != nil {
		return
	}
	for _, p := range resting {
		got[p.name] = got[p.name].extend(sample{}, nil) // which keeps the later rounds paired
	}
	for _, p := range players {
		got[p.name] = got[p.name].extend(p.outcome.Sample, errors.Join(p.err, busyErr))
		if p.twin != "" && p.err == nil {
			got[p.twin] = got[p.twin].extend(p.outcome.Twin, nil)
		}
	}
}

func (r row) trial(s settings, p program, round int) trial {
	plan := r.plan(s)
	t := trial{Host: loopback, Time: plan.time, Turns: plan.turns(), Round: round, Pin: r.pinning(s), CPUs: s.CPUs, Build: s.Ours}
	if r.fabric {
		t.Host = s.RDMA
	}
	if p.name == s.Against.Commit {
		t.Build = s.Against
	}
	if s.Profile != "" && p.name == r.ours.name {
		t.Profile = s.Profile + "." + r.name
	}
	return t
}

// A player is one program in one round. After a failure it sits out its turns.
type player struct {
	program
	session session
	outcome outcome
	err     error

	limit  time.Duration
	cancel context.CancelCauseFunc
}

func newPlayer(ctx context.Context, of program, t trial) *player {
	p := &player{program: of, limit: runGrace + 5*t.Time}
	ctx, p.cancel = context.WithCancelCause(ctx)
	p.watch(func() (err error) {
		p.session, err = p.start(ctx, t)
		return err
	})
	return p
}

// watch ends the program if f hangs. Each call has a limit of its own, since
// the other programs have their turns in between, and they may hang too.
func (p *player) watch(f func() error) {
	hung := fmt.Errorf("no result after %v", p.limit)
	watchdog := time.AfterFunc(p.limit, func() { p.cancel(hung) })
	err := f()
	if !watchdog.Stop() {
		err = errors.Join(hung, err)
	}
	p.err = errors.Join(p.err, err)
}

func (p *player) takeTurn() {
	if p.err == nil {
		p.watch(p.session.takeTurn)
	}
}

func (p *player) finish() {
	defer p.cancel(nil)
	if p.session != nil {
		p.watch(func() (err error) {
			p.outcome, err = p.session.finish()
			return err
		})
	}
}

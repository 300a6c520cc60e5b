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

func (s series) failed() bool { return s.Missing || s.Err != "" }

// extend adds a round to the series. A failure discards the earlier rounds too.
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

// measure makes repeated passes over all the rows. A host's speed drifts over seconds,
// so rounds that followed each other would agree more than they should.
func (all results) measure(ctx context.Context, s settings, rows []row, progress io.Writer) {
	var passes int
	for _, r := range rows {
		all[r.name] = map[string]series{}
		passes = max(passes, r.plan(s).rounds)
	}
	start := time.Now()
	for pass := range passes {
		for _, r := range rows {
			if round := r.plan(s).roundIn(pass, passes); round > 0 && !all[r.name][r.ours.name].failed() {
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
	var order, skipped []program
	for _, p := range r.programs(s) {
		switch {
		case p.start == nil || got[p.name].failed():
		case r.skipsRound(s, p, round):
			skipped = append(skipped, p)
		default:
			order = append(order, p)
		}
	}
	first := (round - 1) % len(order)
	busy, busyErr := startNeighbours(ctx, r.neighbours, r.trial(s, r.ours, round))
	var runners []*runner
	for _, p := range slices.Concat(order[first:], order[:first]) {
		next := newRunner(ctx, p, r.trial(s, p, round))
		if next.session != nil && len(busy) > 0 {
			next.session = &besideNeighbours{session: next.session, neighbours: busy}
		}
		runners = append(runners, next)
	}
	for range plan.turns() {
		for _, p := range runners {
			p.takeTurn()
		}
		slices.Reverse(runners) // so that drift favours nobody
	}
	busyErr = errors.Join(busyErr, busy.end())
	for _, p := range runners {
		p.finish()
	}
	if ctx.Err() != nil {
		return
	}
	for _, p := range skipped {
		got[p.name] = got[p.name].extend(sample{}, nil) // which keeps the later rounds paired
	}
	for _, p := range runners {
		got[p.name] = got[p.name].extend(p.outcome.Sample, errors.Join(p.err, busyErr))
		if p.paired != "" && p.err == nil {
			got[p.paired] = got[p.paired].extend(p.outcome.Paired, nil)
		}
	}
}

func (r row) trial(s settings, p program, round int) trial {
	plan := r.plan(s)
	t := trial{Host: loopback, Time: plan.time, Turns: plan.turns(), Round: round, Pin: r.pinning(s), CPUs: s.CPUs, Build: s.Ours}
	t.WarmUp = t.turnTime() / warmUpShare
	if r.needsRDMA {
		t.Host, t.WarmUp = s.RDMA, max(t.WarmUp, rdmaWarmUp)
	}
	if r.needsPair {
		t.Host, t.Agent = s.Agent.Addr(), s.Agent
	}
	for _, other := range s.Against {
		if p.name == other.Commit {
			t.Build = other
		}
	}
	if s.Profile != "" && p.name == r.ours.name {
		t.Profile = s.Profile + "." + r.name
	}
	return t
}

// A runner runs one program for one round. After a failure it skips its turns.
type runner struct {
	program
	session session
	outcome outcome
	err     error

	limit  time.Duration
	cancel context.CancelCauseFunc
}

func newRunner(ctx context.Context, of program, t trial) *runner {
	p := &runner{program: of, limit: runGrace + 5*t.Time}
	ctx, p.cancel = context.WithCancelCause(ctx)
	p.watch(func() (err error) {
		p.session, err = p.start(ctx, t)
		return err
	})
	return p
}

// watch ends the program if f hangs. Each call has a limit of its own, since
// the other programs have their turns in between, and they may hang too.
func (p *runner) watch(f func() error) {
	hung := fmt.Errorf("no result after %v", p.limit)
	watchdog := time.AfterFunc(p.limit, func() { p.cancel(hung) })
	err := f()
	if !watchdog.Stop() {
		err = errors.Join(hung, err)
	}
	p.err = errors.Join(p.err, err)
}

func (p *runner) takeTurn() {
	if p.err == nil {
		p.watch(p.session.takeTurn)
	}
}

func (p *runner) finish() {
	defer p.cancel(nil)
	if p.session != nil {
		p.watch(func() (err error) {
			p.outcome, err = p.session.finish()
			return err
		})
	}
}

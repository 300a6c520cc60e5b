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

// A program is one of the things that a row compares.
type program struct {
	name string
	run  func(context.Context, trial) (sample, error)
}

// A trial is what a program is told about one run.
type trial struct {
	Host    netip.Addr
	Time    time.Duration
	Profile string // a prefix, or empty
	Round   int
}

func (t trial) profilePath(side string) string {
	return fmt.Sprintf("%s.%s.%d.pprof", t.Profile, side, t.Round)
}

// A series is one program's samples in one row, a round each, or why it has none.
type series struct {
	Samples []sample
	Missing bool // it isn't installed
	Err     string
}

// results has the series by row and then by program.
type results map[string]map[string]series

// runGrace is the time beyond its own length after which a run counts as hung.
const runGrace = time.Minute

var loopback = netip.MustParseAddr("127.0.0.1")

func (all results) measure(ctx context.Context, s settings, rows []row, progress io.Writer) {
	for _, r := range rows {
		if ctx.Err() != nil {
			return
		}
		start := time.Now()
		all[r.name] = measureRow(ctx, s, r)
		fmt.Fprintf(progress, "%-26s %s (%.1f s)\n", r.name, r.summary(s, all[r.name]), time.Since(start).Seconds())
	}
}

func measureRow(ctx context.Context, s settings, r row) map[string]series {
	got := map[string]series{}
	order := r.programs(s)
	for round := 1; round <= s.Rounds && got[r.ours.name].Err == ""; round++ {
		for _, p := range order {
			if before := got[p.name]; before.Err == "" && !before.Missing {
				got[p.name] = before.extend(ctx, p, r.trial(s, p, round))
			}
		}
		slices.Reverse(order) // so that drift favours nobody
	}
	return got
}

func (r row) trial(s settings, p program, round int) trial {
	t := trial{Host: loopback, Time: s.Time, Round: round}
	if r.fabric {
		t.Host = s.RDMA
	}
	if r.sweep {
		t.Time /= 3
	}
	if s.Profile != "" && p.name == r.ours.name {
		t.Profile = s.Profile + "." + r.name
	}
	return t
}

// extend adds a run to the series. One failure voids it all.
func (s series) extend(ctx context.Context, p program, t trial) series {
	limit := runGrace + 5*t.Time
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no result after %v", limit))
	defer cancel()
	switch got, err := p.run(ctx, t); {
	case err == nil:
		return series{Samples: append(s.Samples, got)}
	case errors.Is(err, exec.ErrNotFound):
		return series{Missing: true}
	default:
		return series{Err: errors.Join(context.Cause(ctx), err).Error()}
	}
}

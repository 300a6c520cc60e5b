// Bench measures package sdp and its peers between two pinned processes, in
// short alternating turns, and holds each ratio's confidence interval against
// its target.
//
//	go -C bench run .                          # everything; RDMA in an emulated guest
//	go -C bench run . -rdma 192.0.2.1          # RDMA on the device that has this address
//	go -C bench run . -only '^shm-rtt$' -peers=false -cpuprofile /tmp/cpu
//	go -C bench run . -only '^shm-' -against HEAD -control
//	go -C bench run . -control -save /tmp/a.json
//	go -C bench run . -load /tmp/b.json -compare /tmp/a.json
//	go -C bench run . -load /tmp/a.json -write ../docs
//
// It needs Linux and an idle machine. It fails if a run does, but not for a
// missed target or a peer that isn't installed.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

// settings are what the flags say about each run. The guest gets a copy.
type settings struct {
	// These overrule each row's own, unless they are zero.
	Rounds     int
	Time, Turn time.Duration
	Pin        pinning

	Peers, Control bool
	FewControls    bool // only some rows have a control
	Profile        string
	RDMA           netip.Addr

	// These are filled in before the first run.
	CPUs    cpuPair
	Ours    build
	Against []build
	Agent   agent // in a pair of guests
}

type options struct {
	settings
	only                *regexp.Regexp
	write               string
	save, load, compare string // files
	revisions           []string
	builder             builder
}

func main() {
	var err error
	if isChild() {
		err = runChild(role(os.Args[2]), os.Args[3])
	} else {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		err = run(ctx, os.Args[1:], os.Stdout, os.Stderr)
		stop()
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out, progress io.Writer) error {
	o, err := parseFlags(args, progress)
	if err != nil {
		return err
	}
	return o.run(ctx, out, progress)
}

func (o options) run(ctx context.Context, out, progress io.Writer) (err error) {
	var r, other report
	if o.compare != "" { // before minutes of measuring
		if other, err = loadReport(o.compare, o.only); err != nil {
			return fmt.Errorf("-compare: %w", err)
		}
	}
	if o.load == "" {
		r, err = o.measure(ctx, progress)
	} else if r, err = loadReport(o.load, o.only); err != nil {
		return fmt.Errorf("-load: %w", err)
	}
	if len(r.rows) == 0 {
		return err
	}

	if o.load == "" || o.compare == "" {
		fmt.Fprint(out, "\n", r.markdown())
	}
	if o.compare != "" {
		fmt.Fprint(out, "\n", r.agreement(other))
	}
	if o.save != "" {
		err = errors.Join(err, r.save(o.save))
	}
	err = errors.Join(err, r.failures())
	switch {
	case o.write == "":
		return err
	case r.interrupted || len(r.rows) < len(o.rows()) || !r.hasOurFigures():
		return errors.Join(err, fmt.Errorf("nothing was written to %s, because some of our figures are lacking", o.write))
	}
	return errors.Join(err, r.write(o.write))
}

func (o options) rows() []row {
	return slices.DeleteFunc(allRows(), func(r row) bool { return !o.only.MatchString(r.name) })
}

// measure returns what it has found even with an error. The report has no rows if nothing ran.
func (o options) measure(ctx context.Context, progress io.Writer) (report, error) {
	if runtime.GOOS != "linux" {
		return report{}, errors.New("the benchmarks need Linux")
	}
	rows := o.rows()
	if len(rows) == 0 {
		return report{}, fmt.Errorf("-only %q matches no row; -h lists them", o.only)
	}
	scratch, err := os.MkdirTemp("", "sdpnet-bench")
	if err != nil {
		return report{}, err
	}
	defer os.RemoveAll(scratch)
	if err := o.prepare(ctx, rows, scratch); err != nil {
		return report{}, err
	}

	r := report{settings: o.settings, machine: describeMachine(), rows: rows, plans: map[string]string{}, results: results{}}
	for _, row := range rows {
		r.plans[row.name] = row.plan(o.settings).String()
	}
	for _, at := range []site{onHost, inGuest, inPair} {
		switch rows := slices.DeleteFunc(slices.Clone(rows), func(row row) bool { return row.site(o.settings) != at }); {
		case len(rows) == 0 || ctx.Err() != nil:
		case at == onHost:
			r.results.measure(ctx, o.settings, rows, progress)
		default:
			err = errors.Join(err, r.results.measureInGuests(ctx, o.settings, at, rows, progress))
		}
	}
	r.interrupted = ctx.Err() != nil
	return r, errors.Join(ctx.Err(), err)
}

// prepare chooses the processors, and builds what the rows need.
func (o *options) prepare(ctx context.Context, rows []row, scratch string) (err error) {
	if o.CPUs, err = chooseCPUs(); err != nil {
		return err
	}
	o.builder.scratch = scratch
	o.builder.needTests = slices.ContainsFunc(rows, func(r row) bool { return strings.HasPrefix(r.name, fakeDeviceRow) })
	if o.Ours, err = o.builder.workingTree(ctx); err != nil {
		return err
	}
	if slices.ContainsFunc(rows, func(r row) bool { return r.needsSdpctl }) {
		if o.Ours.Patched, err = o.builder.patched(ctx, serversOf(rows)); err != nil {
			return err
		}
	}
	for _, revision := range o.revisions {
		other, err := o.builder.commit(ctx, revision)
		if err != nil {
			return fmt.Errorf("-against: %w", err)
		}
		// Results are kept by commit, so two names for one must not run it twice.
		if !slices.Contains(o.Against, other) {
			o.Against = append(o.Against, other)
		}
	}
	return nil
}

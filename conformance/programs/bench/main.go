// Bench measures package sdp and its peers between two processes, in
// alternating rounds, and holds each figure against its target.
//
//	go run ./bench                          # everything; RDMA in an emulated guest
//	go run ./bench -rdma 192.0.2.1          # RDMA on the card that has this address
//	go run ./bench -only '^shm-rtt$' -peers=false -cpuprofile /tmp/cpu
//	go run ./bench -write ../../docs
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
	"net"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"syscall"
	"time"
)

// settings are what the flags say about each run. The guest gets a copy.
type settings struct {
	Rounds  int
	Time    time.Duration
	Peers   bool
	Profile string
	RDMA    netip.Addr
}

type options struct {
	settings
	only  *regexp.Regexp
	write string
}

func main() {
	var err error
	if isChild() {
		err = runChild(os.Args[2], os.Args[3])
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

func (o options) run(ctx context.Context, out, progress io.Writer) error {
	if runtime.GOOS != "linux" {
		return errors.New("the benchmarks need Linux")
	}
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return !o.only.MatchString(r.name) })
	if len(rows) == 0 {
		return fmt.Errorf("-only %q matches no row; -h lists them", o.only)
	}

	r := report{settings: o.settings, machine: describeMachine(), rows: rows, results: results{}}
	var here, inGuest []row
	for _, row := range rows {
		if r.emulated(row) {
			inGuest = append(inGuest, row)
		} else {
			here = append(here, row)
		}
	}
	r.results.measure(ctx, o.settings, here, progress)
	var guestErr error
	if len(inGuest) > 0 && ctx.Err() == nil {
		guestErr = r.results.measureInGuest(ctx, o.settings, inGuest, progress)
	}

	fmt.Fprint(out, "\n", r.markdown())
	err := errors.Join(ctx.Err(), guestErr, r.failures())
	switch {
	case o.write == "":
		return err
	case ctx.Err() != nil || !r.hasOurFigures():
		return errors.Join(err, fmt.Errorf("nothing was written to %s, because some of our figures are lacking", o.write))
	}
	return errors.Join(err, r.write(o.write))
}

func parseFlags(args []string, out io.Writer) (options, error) {
	o := options{only: regexp.MustCompile("")}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(out)
	flags.Func("only", "run the rows whose names match this `regexp`", func(s string) (err error) {
		o.only, err = regexp.Compile(s)
		return err
	})
	flags.IntVar(&o.Rounds, "rounds", 5, "how many times to run each program")
	flags.DurationVar(&o.Time, "time", 400*time.Millisecond, "the length of a run, after its warm-up; a third of it in the size sweeps")
	flags.BoolVar(&o.Peers, "peers", true, "run every peer, not just the one that the target names")
	flags.StringVar(&o.Profile, "cpuprofile", "", "profile our processes into `prefix`.ROW.{client,server}.ROUND.pprof")
	flags.StringVar(&o.write, "write", "", "update performance.md and performance.svg in this `folder`; not with -only")
	flags.Func("rdma", "boot no guest, and use the RDMA device that has this `address` of this host", func(s string) (err error) {
		o.RDMA, err = ownAddress(s)
		return err
	})
	flags.Usage = func() {
		fmt.Fprintln(out, "Usage: go run ./bench [flags]")
		flags.PrintDefaults()
		fmt.Fprintln(out, "\nRows:")
		for _, r := range allRows() {
			fmt.Fprintf(out, "  %-26s%s\n", r.name, r.title)
		}
	}
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; -only selects rows", flags.Arg(0))
	case o.write != "" && o.only.String() != "":
		return o, errors.New("-write replaces all of the page's figures, so it can't go with -only")
	case o.Rounds < 1:
		return o, errors.New("-rounds must be at least 1")
	case o.Time < time.Millisecond:
		return o, errors.New("-time must be at least 1ms")
	}
	return o, o.checkFolders()
}

// checkFolders finds a wrong path before minutes of measuring, not after.
func (o *options) checkFolders() (err error) {
	if o.write != "" {
		if _, err := updatedPage(o.write, ""); err != nil {
			return fmt.Errorf("-write: %w", err)
		}
	}
	if o.Profile == "" {
		return nil
	}
	if o.Profile, err = filepath.Abs(o.Profile); err != nil {
		return err
	}
	return os.MkdirAll(filepath.Dir(o.Profile), 0o777)
}

// ownAddress parses an address, and makes sure that no traffic will leave this host.
func ownAddress(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(s)
	if err != nil || !addr.Is4() || addr.IsLoopback() {
		return addr, errors.New("it takes this host's IPv4 address on an RDMA interface")
	}
	own, err := net.InterfaceAddrs()
	if err != nil {
		return addr, err
	}
	for _, a := range own {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr() == addr {
			return addr, nil
		}
	}
	return addr, errors.New("no interface of this host has that address")
}

package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

func parseFlags(args []string, out io.Writer) (options, error) {
	o := options{only: regexp.MustCompile("")}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(out)
	flags.Func("only", "run the rows whose names match this `regexp`", func(s string) (err error) {
		o.only, err = regexp.Compile(s)
		return err
	})
	flags.IntVar(&o.Rounds, "rounds", 0, "how many times to run each program, with fresh processes; an interval takes 6 (default: the row's own)")
	flags.DurationVar(&o.Time, "time", 0, "the length of a run, without its warm-ups; a third of it in the size sweeps (default: the row's own)")
	flags.DurationVar(&o.Turn, "turn", 0, "how much of its run a program has before the next takes over (default: the row's own)")
	flags.Func("pin", "`how` a client and its server share two processors: apart or together (default: the row's own)", func(s string) (err error) {
		o.Pin, err = parsePinning(s)
		return err
	})
	flags.Func("against", "also run the library of each of these comma-separated git `revisions`, and check that we are no more than 5% slower", func(s string) error {
		o.revisions = strings.FieldsFunc(s, func(r rune) bool { return r == ',' })
		return nil
	})
	flags.BoolVar(&o.Control, "control", false, "also run our program against itself, to show the noise: in the rows of -only, or else in a few")
	flags.BoolVar(&o.Peers, "peers", true, "run every peer, not just those that a target names")
	flags.StringVar(&o.Profile, "cpuprofile", "", "profile our processes into `prefix`.ROW.{client,server}.ROUND.pprof")
	flags.StringVar(&o.write, "write", "", "update performance.md and its charts in this `folder`; not with -only")
	flags.StringVar(&o.save, "save", "", "keep every round's figures in this `file`")
	flags.StringVar(&o.load, "load", "", "measure nothing, and take the figures from this `file` of -save")
	flags.StringVar(&o.compare, "compare", "", "say on how many rows this run agrees with the one saved in this `file`")
	flags.Func("rdma", "boot no guest, and use the RDMA device that has this `address` of this host", func(s string) (err error) {
		o.RDMA, err = ownAddress(s)
		return err
	})
	flags.Usage = func() {
		fmt.Fprintln(out, "Usage: go -C bench run . [flags]")
		flags.PrintDefaults()
		fmt.Fprintln(out, "\nRows:")
		for _, r := range allRows() {
			fmt.Fprintf(out, "  %-26s%s\n", r.name, r.title)
		}
	}
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	given := map[string]bool{}
	var measuring string // a flag that matters only to a run that measures
	flags.Visit(func(f *flag.Flag) {
		if given[f.Name] = true; !slices.Contains([]string{"load", "compare", "only", "write"}, f.Name) {
			measuring = f.Name
		}
	})
	o.FewControls = o.only.String() == ""
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; -only selects rows", flags.Arg(0))
	case o.write != "" && o.only.String() != "":
		return o, errors.New("-write replaces all of the page's figures, so it can't go with -only")
	case o.load != "" && measuring != "":
		return o, fmt.Errorf("-load measures nothing, so it can't go with -%s", measuring)
	case given["rounds"] && o.Rounds < 1:
		return o, errors.New("-rounds must be at least 1")
	case given["turn"] && o.Turn < time.Millisecond:
		return o, errors.New("-turn must be at least 1ms")
	case given["time"] && o.Time < time.Millisecond:
		return o, errors.New("-time must be at least 1ms")
	}
	return o, o.checkFolders()
}

// checkFolders finds a wrong path before minutes of measuring, not after.
func (o *options) checkFolders() (err error) {
	if o.write != "" {
		if _, err := updatedPage(o.write, "", ""); err != nil {
			return fmt.Errorf("-write: %w", err)
		}
	}
	if o.save != "" {
		if err := checkWritable(o.save); err != nil {
			return fmt.Errorf("-save: %w", err)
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

// checkWritable leaves the file as it was, or absent.
func checkWritable(name string) error {
	_, absent := os.Lstat(name)
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	if err := f.Close(); err != nil || absent == nil {
		return err
	}
	return os.Remove(name)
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

package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/inspect"
)

const connsHelp = `Usage: sdpctl conns [PID] [FLAG]...

Lists the listeners and connections of a running program that uses the library,
or of all those that you may look at: your own, or for root everyone's. It shows
the transport of each connection, and for one on TCP the reason. A dash stands for
what does not apply or is not known.

  sdpctl conns
  sdpctl conns 4242 --summary --watch

Exit status: 0 unless the process of PID can't be listed; 1 if so.
`

type connsOptions struct {
	pid                        int // 0 for all
	summary, watch, prometheus bool
	interval                   durationFlag
	count                      int // 0 for no end
}

type connsReport struct {
	Time      time.Time         `json:"time"`
	Processes []inspect.Process `json:"processes,omitzero"` // nil for a summary alone
	Summary   []connGroup       `json:"summary"`

	watching bool
}

// A connGroup is the connections that have one transport, for one reason.
type connGroup struct {
	Transport    string  `json:"transport"`
	Reason       string  `json:"reason,omitempty"`
	Connections  int     `json:"connections"`
	BytesRead    *uint64 `json:"bytes_read"`
	BytesWritten *uint64 `json:"bytes_written"`
	inspect.Rates
}

func defineConns(flags *flag.FlagSet) action {
	o := connsOptions{interval: durationFlag{value: time.Second, most: time.Hour}}
	flags.BoolVar(&o.summary, "summary", false, "print only the summary by transport and reason")
	flags.BoolVar(&o.prometheus, "prometheus", false, "print each process's totals in Prometheus's text format")
	flags.BoolVar(&o.watch, "watch", false, "print again and again, with rates, until interrupted")
	flags.Var(&o.interval, "interval", "with --watch, wait for this `TIME` between looks")
	flags.Func("count", "with --watch, stop after this `NUMBER` of looks", func(text string) (err error) {
		if o.count, err = strconv.Atoi(strings.TrimSpace(text)); err != nil || o.count < 1 {
			return errors.New("it takes a whole number from 1 up")
		}
		return nil
	})
	return func(out *output, args []string) (err error) {
		if o.pid, err = pidArgument(args); err != nil {
			return err
		}
		flags.Visit(func(f *flag.Flag) {
			if !o.watch && (f.Name == "interval" || f.Name == "count") {
				err = usagef("--%s goes with --watch", f.Name)
			}
		})
		switch {
		case err != nil:
			return err
		case o.prometheus && (out.json || o.summary || o.watch):
			return usagef("--prometheus can't be combined with --json, --summary or --watch")
		}
		return o.run(out)
	}
}

// pidArgument returns the sole argument, or 0 if there is none.
func pidArgument(args []string) (int, error) {
	if len(args) == 0 {
		return 0, nil
	}
	// A number from a pid file may come with a line end or a byte order mark, and pgrep may give several.
	words := strings.Fields(strings.TrimPrefix(strings.Join(args, " "), "\ufeff"))
	if len(words) > 1 {
		return 0, usagef("give one process id, or none for all processes, not %q", words)
	}
	pid, err := strconv.ParseInt(strings.Join(words, ""), 10, 32)
	if err != nil || pid < 1 {
		return 0, usagef("bad process id %q: give a number, such as ps or pgrep prints", args[0])
	}
	return int(pid), nil
}

func (o connsOptions) run(out *output) error {
	var earlier []inspect.Process
	var then time.Time
	for looks := 1; ; looks++ {
		now := time.Now()
		processes, err := o.look(out)
		// A process that is being watched may well have no connection for a while.
		if err != nil && (!o.watch || !errors.Is(err, inspect.ErrNoTable)) {
			return err
		}
		if o.prometheus {
			printMetrics(out, processes)
			return nil
		}
		if looks > 1 {
			inspect.SetRates(processes, earlier, now.Sub(then))
		}
		r := connsReport{Time: now, Summary: summarise(processes), watching: o.watch}
		if !o.summary {
			r.Processes = append([]inspect.Process{}, processes...)
		}
		if err := out.finish(r, true); err != nil || out.err != nil || !o.watch || looks == o.count {
			return err
		}
		earlier, then = processes, now
		time.Sleep(o.interval.value)
	}
}

func (o connsOptions) look(out *output) ([]inspect.Process, error) {
	if o.pid != 0 {
		p, err := inspect.One(o.pid)
		if err != nil {
			return nil, err
		}
		return []inspect.Process{p}, nil
	}
	// One program's bad table must not fail a script that looks at all of them.
	processes, problems, err := inspect.All()
	for _, problem := range problems {
		fmt.Fprintf(out.stderr, "sdpctl conns: passing over %v\n", problem)
	}
	return processes, err
}

func summarise(processes []inspect.Process) []connGroup {
	groups := map[[2]string]connGroup{}
	for _, p := range processes {
		for _, c := range p.Conns {
			key := [2]string{c.Transport, c.Reason}
			g := groups[key]
			g.Transport, g.Reason = c.Transport, c.Reason
			g.Connections++
			g.BytesRead, g.BytesWritten = sumKnown(g.BytesRead, c.BytesRead), sumKnown(g.BytesWritten, c.BytesWritten)
			g.Read, g.Write = sumKnown(g.Read, c.Read), sumKnown(g.Write, c.Write)
			groups[key] = g
		}
	}
	summary := slices.AppendSeq([]connGroup{}, maps.Values(groups))
	slices.SortFunc(summary, func(a, b connGroup) int {
		return cmp.Or(cmp.Compare(a.Transport, b.Transport), cmp.Compare(a.Reason, b.Reason))
	})
	return summary
}

// sumKnown adds up those of the two that are known. It returns nil if neither is.
func sumKnown[T uint64 | float64](a, b *T) *T {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	return new(*a + *b)
}

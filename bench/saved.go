package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"regexp"
	"slices"
)

// savedFormat changes when a field's meaning does.
const savedFormat = 1

// A savedRun is all that a report needs. Titles and targets are not in it, but come from the rows.
type savedRun struct {
	Format      int
	Machine     string
	Interrupted bool

	Rounds                      int
	Peers, Control, FewControls bool
	RDMA                        netip.Addr
	Against                     []string

	Plans   map[string]string // by row
	Results results
}

func (r report) save(name string) error {
	run := savedRun{
		Format: savedFormat, Machine: r.machine, Interrupted: r.interrupted, Plans: r.plans, Results: r.results,
		Rounds: r.Rounds, Peers: r.Peers, Control: r.Control, FewControls: r.FewControls, RDMA: r.RDMA,
	}
	for _, other := range r.Against {
		run.Against = append(run.Against, other.Commit)
	}
	text, err := json.Marshal(run)
	if err != nil {
		return err
	}
	return os.WriteFile(name, append(text, '\n'), 0o666)
}

// loadReport returns the report of a saved run, for those of its rows whose names match.
func loadReport(name string, only *regexp.Regexp) (report, error) {
	text, err := os.ReadFile(name)
	if err != nil {
		return report{}, err
	}
	r, err := parseReport(text)
	if err != nil {
		return report{}, fmt.Errorf("%s is not a run that -save wrote: %w", name, err)
	}
	if r.rows = slices.DeleteFunc(r.rows, func(row row) bool { return !only.MatchString(row.name) }); len(r.rows) == 0 {
		return report{}, fmt.Errorf("%s has no row that matches %q", name, only)
	}
	return r, nil
}

func parseReport(text []byte) (report, error) {
	var run savedRun
	if err := json.Unmarshal(text, &run); err != nil {
		return report{}, err
	}
	if run.Format != savedFormat {
		return report{}, fmt.Errorf("its format is %d, not %d", run.Format, savedFormat)
	}
	for _, programs := range run.Results {
		for _, s := range programs {
			if slices.ContainsFunc(s.Samples, sample.absurd) {
				return report{}, errors.New("a figure is out of range")
			}
		}
	}
	r := report{
		settings: settings{Rounds: run.Rounds, Peers: run.Peers, Control: run.Control, FewControls: run.FewControls, RDMA: run.RDMA},
		machine:  run.Machine, interrupted: run.Interrupted, plans: run.Plans, results: run.Results,
		rows: slices.DeleteFunc(allRows(), func(row row) bool { return run.Plans[row.name] == "" }),
	}
	for _, commit := range run.Against {
		r.Against = append(r.Against, build{Commit: commit})
	}
	return r, nil
}

// absurd reports whether a figure is one that no run gives, and that a chart's axis might not reach.
func (s sample) absurd() bool {
	return slices.ContainsFunc([]float64{s.Rate, s.P50, s.P99, s.P999, s.CPU, s.Memory, s.Neighbours}, func(v float64) bool {
		return v < 0 || v > 0 && math.Abs(math.Log10(v)) > 18
	})
}

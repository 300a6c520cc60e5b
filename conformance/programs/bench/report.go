package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A report is everything that one use of the command found.
type report struct {
	settings
	machine string
	rows    []row
	results results
}

func (r report) emulated(row row) bool { return row.fabric && !r.RDMA.IsValid() }

// label is a program's name as the tables and the chart give it.
func (r report) label(row row, p program) string {
	if r.emulated(row) {
		return p.name + " (emulated)"
	}
	return p.name
}

func (r report) failures() error {
	var errs []error
	for _, row := range r.rows {
		for _, p := range row.programs(r.settings) {
			if text := r.results[row.name][p.name].Err; text != "" {
				errs = append(errs, fmt.Errorf("%s, %s: %s", row.name, p.name, text))
			}
		}
	}
	return errors.Join(errs...)
}

func (r report) hasOurFigures() bool {
	return !slices.ContainsFunc(r.rows, func(row row) bool { return len(r.results[row.name][row.ours.name].Samples) == 0 })
}

// cell is a series' median, or why it has none.
func (r row) cell(s series) string {
	switch {
	case s.Missing:
		return "missing"
	case s.Err != "":
		return "FAILED"
	case len(s.Samples) == 0:
		return "not run"
	}
	return r.metric.format(s.median(r.figure))
}

func (s series) tail() string { return formatTime(s.median(func(s sample) float64 { return s.P99 })) }
func (s series) cost() string { return formatTime(s.median(func(s sample) float64 { return s.CPU })) }

// summary is a row's line of progress.
func (r row) summary(s settings, got map[string]series) string {
	var parts []string
	for _, p := range r.programs(s) {
		parts = append(parts, p.name+" "+r.cell(got[p.name]))
	}
	return strings.Join(parts, "; ")
}

func (r row) targetText() string {
	switch {
	case r.target == 0:
		return ""
	case len(r.rivals) == 0:
		return "≤ " + formatTime(r.target)
	case r.metric == timeEach:
		return fmt.Sprintf("≤ %g x", r.target)
	}
	return fmt.Sprintf("≥ %g x", r.target)
}

func (r row) outcome(v verdict) string {
	switch {
	case r.target == 0:
		return ""
	case v.value == 0:
		return "unknown"
	case v.met:
		return "met"
	}
	return "MISSED"
}

func (r report) markdown() string {
	var main, sizes [][]string
	var anyEmulated bool
	for _, row := range r.rows {
		anyEmulated = anyEmulated || r.emulated(row)
		if row.sweep {
			sizes = append(sizes, r.sweepLine(row))
		} else {
			main = append(main, r.lines(row)...)
		}
	}

	parts := []string{
		fmt.Sprintf("Measured on %s.\nRounds: %d, of %v a run. Figures are medians over the rounds, and so are the ratios.\n", r.machine, r.Rounds, r.Time) +
			"CPU is that of both processes for one operation.\n",
	}
	if anyEmulated {
		parts = append(parts, "Emulated figures come from Soft-RoCE in a QEMU guest with two processors.\n"+
			"They rank programs on that device, and say nothing of a card.\n")
	}
	if len(main) > 0 {
		parts = append(parts, table([]string{"Row", "Workload", "Program", "Median", "p99", "CPU", "Ours to it", "Target", "Result"}, main))
	}
	if len(sizes) > 0 {
		parts = append(parts, table([]string{"Workload", "Transport", "Median", "p99", "CPU", "TCP", "Ours to TCP", "Result"}, sizes))
	}
	return strings.Join(append(parts, r.conclusion()), "\n")
}

// lines has one for each of a row's programs. The target is beside the figure that it judges.
func (r report) lines(row row) [][]string {
	got := r.results[row.name]
	v := row.judge(got)
	var lines [][]string
	for i, p := range row.programs(r.settings) {
		var name, title, ratio, target, outcome string
		s := got[p.name]
		if i == 0 {
			name, title = row.name, row.title
		} else {
			ratio = row.metric.formatRatio(row.ratio(got[row.ours.name], s))
		}
		if p.name == v.rival || i == 0 && len(row.rivals) == 0 {
			target, outcome = row.targetText(), row.outcome(v)
		}
		lines = append(lines, []string{name, title, r.label(row, p), row.cell(s), s.tail(), s.cost(), ratio, target, outcome})
	}
	return lines
}

func (r report) sweepLine(row row) []string {
	got := r.results[row.name]
	ours, v := got[row.ours.name], row.judge(got)
	var tcp, ratio string
	if v.rival != "" {
		tcp, ratio = row.cell(got[v.rival]), row.metric.formatRatio(v.value)
	}
	return []string{row.title, r.label(row, row.ours), row.cell(ours), ours.tail(), ours.cost(), tcp, ratio, row.outcome(v)}
}

func (r report) conclusion() string {
	var met int
	var missed, slower, unknown []string
	for _, row := range r.rows {
		switch v := row.judge(r.results[row.name]); {
		case row.target == 0:
		case v.value == 0:
			unknown = append(unknown, row.name)
		case v.met:
			met++
		case row.sweep:
			slower = append(slower, row.title)
		default:
			missed = append(missed, row.name)
		}
	}
	text := fmt.Sprintf("Targets met: %d of %d.\n", met, met+len(missed)+len(slower)+len(unknown))
	list := func(heading string, names []string) {
		if len(names) > 0 {
			text += heading + ": " + strings.Join(names, "; ") + ".\n"
		}
	}
	list("Missed", missed)
	list("Shared memory is slower than TCP at", slower)
	list("Not measured", unknown)
	return text
}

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
	plans   map[string]string // the schedule that each row had
	results results

	interrupted bool
}

func (r report) emulated(row row) bool { return row.needsRDMA && !r.RDMA.IsValid() }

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
	return !slices.ContainsFunc(r.rows, func(row row) bool {
		return row.site(r.settings) != nowhere && len(r.results[row.name][row.ours.name].Samples) == 0
	})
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

func (r row) targetText() string {
	switch {
	case r.target == 0:
		return ""
	case r.target == ahead:
		return "> 1 x"
	case r.metric.isTime():
		return fmt.Sprintf("≤ %g x", r.target)
	}
	return fmt.Sprintf("≥ %g x", r.target)
}

func (r row) resultText(v evaluation) string {
	if r.target == 0 {
		return ""
	}
	return v.result.String()
}

func (r report) markdown() string {
	var main, sizes, load, harm [][]string
	for _, row := range r.rows {
		switch row.section {
		case mainSection:
			main = append(main, r.lines(row)...)
		case sweepSection:
			sizes = append(sizes, r.sweepLine(row))
		case loadSection:
			load = append(load, r.aspectLines(row)...)
		case harmSection:
			harm = append(harm, r.aspectLines(row)...)
		}
	}

	parts := []string{r.preamble()}
	if slices.ContainsFunc(r.rows, r.emulated) {
		parts = append(parts, "Emulated figures come from Soft-RoCE in a QEMU guest with two processors, or in two guests with one each.\n"+
			"They rank programs on that device, and say nothing of a card.\n")
	}
	add := func(title string, lines [][]string, heading ...string) {
		if len(lines) > 0 {
			parts = append(parts, "### "+title+"\n", table(heading, lines))
		}
	}
	add("Beside each peer", main, "Row", "Workload", "Program", "Median", "p99", "CPU", "Ours to it", intervalHeading, "Target", "Result")
	add("Under a fixed load", load, "Row", "Workload", "Figure", "shm", "TCP", "Ours to TCP", intervalHeading)
	add("Looking for harm", harm, "Row", "Workload", "Figure", "shm", "TCP", "Ours to TCP", intervalHeading, "Target", "Result")
	add("By message size", sizes, "Workload", "Transport", "Median", "p99", "CPU", "TCP", "Ours to TCP", intervalHeading, "Result")
	parts = append(parts, "### Targets\n", r.conclusion())
	for _, other := range r.Against {
		parts = append(parts, "### Against "+other.Commit+"\n", r.commitSection(other.Commit))
	}
	if r.Control {
		parts = append(parts, "### Controls\n", r.controlSection())
	}
	return strings.Join(parts, "\n")
}

func (r report) preamble() string {
	var plans []string
	for _, row := range r.rows {
		if plan := r.plans[row.name]; !slices.Contains(plans, plan) {
			plans = append(plans, plan)
		}
	}
	text := fmt.Sprintf("Measured on %s.\n", r.machine) + list("Rounds", plans) +
		"Figures are medians over the rounds, and so are the ratios. CPU is that of both processes for one operation.\n"
	if r.Rounds > 0 && r.Rounds < fewestRounds {
		text += fmt.Sprintf("Fewer than %d rounds give no interval, and so decide nothing.\n", fewestRounds)
	}
	return text
}

// lines has one for each of a row's programs. The target is beside the figure that it applies to.
func (r report) lines(row row) [][]string {
	got := r.results[row.name]
	var lines [][]string
	for i, p := range row.peers(r.settings) {
		var name, title, ratio, interval, target, result string
		s := got[p.name]
		if i == 0 {
			name, title = row.name, row.title
		} else {
			e := row.ratio(got[row.ours.name], s)
			ratio, interval = row.metric.formatRatio(e.value), formatInterval(e)
		}
		for _, aspect := range row.aspects() {
			if v := aspect.evaluate(got); p.name == v.baseline {
				target, result = aspect.targetText(), aspect.resultText(v)
			}
		}
		lines = append(lines, []string{name, title, r.label(row, p), row.cell(s), s.tail(), s.cost(), ratio, interval, target, result})
	}
	return lines
}

func (r report) sweepLine(row row) []string {
	got := r.results[row.name]
	ours, v := got[row.ours.name], row.evaluate(got)
	var tcp, ratio, interval string
	if v.baseline != "" {
		tcp, ratio, interval = row.cell(got[v.baseline]), row.metric.formatRatio(v.value), formatInterval(v.estimate)
	}
	return []string{row.title, r.label(row, row.ours), row.cell(ours), ours.tail(), ours.cost(), tcp, ratio, interval, row.resultText(v)}
}

// aspectLines has one for each of a row's figures.
func (r report) aspectLines(of row) [][]string {
	got, name, title := r.results[of.name], of.name, of.title
	var lines [][]string
	for _, row := range of.aspects() {
		v := row.evaluate(got)
		line := []string{
			name, title, row.metric.String(), row.cell(got[row.ours.name]), row.cell(got[v.baseline]),
			row.metric.formatRatio(v.value), formatInterval(v.estimate),
		}
		if row.section == harmSection {
			line = append(line, row.targetText(), row.resultText(v))
		}
		lines, name, title = append(lines, line), "", ""
	}
	return lines
}

func (r report) conclusion() string {
	var targets int
	var slower []string
	names := map[result][]string{}
	for _, of := range r.rows {
		for _, row := range of.aspects() {
			if row.target == 0 {
				continue
			}
			targets++
			switch result := row.evaluate(r.results[row.name]).result; {
			case result == missed && row.section == sweepSection:
				slower = append(slower, row.title)
			default:
				names[result] = append(names[result], row.fullName())
			}
		}
	}
	return fmt.Sprintf("Targets met: %d of %d.\n", len(names[met]), targets) + list("Missed", names[missed]) +
		list("Shared memory is slower than TCP at", slower) + list("Undecided", names[undecided]) + list("Not measured", names[unknown])
}

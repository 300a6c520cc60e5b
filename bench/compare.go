package main

import (
	"fmt"
	"slices"
)

// commitSection compares every row with one of the commits that -against names.
func (r report) commitSection(commit string) string {
	var lines [][]string
	names := map[result][]string{}
	for _, row := range r.rows {
		row, got := row.against(commit), r.results[row.name]
		v := row.evaluate(got)
		names[v.result] = append(names[v.result], row.name)
		lines = append(lines, slices.Concat(r.pairCells(row, got[commit]), []string{row.targetText(), v.result.String()}))
	}
	return table([]string{"Row", "Ours", "p99", commit, "p99", "Ours to it", intervalHeading, "Target", "Result"}, lines) +
		fmt.Sprintf("\nNo more than %g%% slower than %s: %d of %d.\n", 100*allowedSlowdown, commit, len(names[met]), len(r.rows)) +
		list("Slower than that", names[missed]) + list("Undecided", names[undecided]) + list("Not compared", names[unknown])
}

// controlSection shows how far each row's program is from a copy of itself.
func (r report) controlSection() string {
	var lines [][]string
	var noisy, absent []string
	for _, row := range r.rows {
		if !row.controlled(r.settings) {
			continue
		}
		got, tolerance, result := r.results[row.name], controlTolerance, "steady"
		if r.emulated(row) {
			tolerance = emulatedControlTolerance
		}
		switch ratio := row.ratio(got[row.ours.name], got[controlName]); {
		case !ratio.known():
			absent, result = append(absent, row.name), unknown.String()
		case !ratio.within(tolerance):
			noisy, result = append(noisy, row.name), "TOO NOISY"
		}
		lines = append(lines, slices.Concat(r.pairCells(row, got[controlName]), []string{fmt.Sprintf("±%g%%", 100*tolerance), result}))
	}
	return table([]string{"Row", "Ours", "p99", "Control", "p99", "Ours to it", intervalHeading, "Tolerance", "Result"}, lines) +
		fmt.Sprintf("\nControls within their tolerance: %d of %d.\n", len(lines)-len(noisy)-len(absent), len(lines)) +
		list("Too noisy to show so small a difference", noisy) + list("No control", absent)
}

// pairCells sets ours beside one other program.
func (r report) pairCells(row row, theirs series) []string {
	ours := r.results[row.name][row.ours.name]
	ratio := row.ratio(ours, theirs)
	return []string{row.name, row.cell(ours), ours.tail(), row.cell(theirs), theirs.tail(), row.metric.formatRatio(ratio.value), formatInterval(ratio)}
}

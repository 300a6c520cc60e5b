package main

import (
	"fmt"
	"slices"
)

func (e estimate) overlaps(other estimate) bool { return e.low <= other.high && other.low <= e.high }

// agreement says on how many rows two runs agree. A row does if each of its ratios to a
// baseline or a rival has overlapping intervals. Times are left out, since they follow the host.
func (r report) agreement(other report) string {
	var lines [][]string
	var differ, absent []string
	var all, main struct{ agree, of int }
	for _, row := range r.rows {
		if len(row.baselines) == 0 {
			continue
		}
		differences, compared := row.differences(r.results[row.name], other.results[row.name])
		var agrees int
		switch {
		case len(differences) > 0:
			lines, differ = append(lines, differences...), append(differ, row.name)
		case !compared:
			absent = append(absent, row.name)
		default:
			agrees = 1
		}
		all.agree, all.of = all.agree+agrees, all.of+1
		if row.section == mainSection {
			main.agree, main.of = main.agree+agrees, main.of+1
		}
	}
	var text string
	if len(lines) > 0 {
		text = table([]string{"Row", "Figure", "Ours to", "This run", intervalHeading, "The other run", intervalHeading}, lines) + "\n"
	}
	text += fmt.Sprintf("Rows on which the two runs agree: %d of %d; in the first table, %d of %d.\n", all.agree, all.of, main.agree, main.of) +
		list("They differ on", differ) + list("No interval in one of them", absent)
	if r.Control {
		text += "\nThis run's controls:\n\n" + r.controlSection()
	}
	if other.Control {
		text += "\nThe other run's controls:\n\n" + other.controlSection()
	}
	return text
}

// differences has a line for each ratio on which two runs disagree. It also reports whether
// both have an interval for every ratio, except those of a peer that both lack.
func (r row) differences(these, those map[string]series) (lines [][]string, compared bool) {
	var have []bool
	for _, row := range r.aspects() {
		for _, p := range row.baselines {
			if these[p.name].Missing && those[p.name].Missing {
				continue
			}
			a, b := row.ratio(these[row.ours.name], these[p.name]), row.ratio(those[row.ours.name], those[p.name])
			both := a.bounded() && b.bounded()
			if have = append(have, both); both && !a.overlaps(b) {
				lines = append(lines, []string{
					row.name, row.metric.String(), p.name,
					row.metric.formatRatio(a.value), formatInterval(a), row.metric.formatRatio(b.value), formatInterval(b),
				})
			}
		}
	}
	return lines, len(have) > 0 && !slices.Contains(have, false)
}

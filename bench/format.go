package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode/utf8"
)

// scaled prints v to three digits in the largest unit that it fills. Each unit
// is a thousand of the one before. Zero, for unknown, prints as nothing.
func scaled(v float64, units ...string) string {
	if v == 0 {
		return ""
	}
	for len(units) > 1 && v >= 999.5 {
		v, units = v/1000, units[1:]
	}
	if v >= 999.5 {
		return fmt.Sprintf("%.0f%s", v, units[0])
	}
	return strconv.FormatFloat(v, 'g', 3, 64) + units[0]
}

func formatTime(ns float64) string { return scaled(ns, " ns", " µs", " ms", " s") }

func formatSize(bytes int) string {
	switch {
	case bytes >= mib:
		return fmt.Sprint(bytes/mib, " MiB")
	case bytes >= kib:
		return fmt.Sprint(bytes/kib, " KiB")
	}
	return fmt.Sprint(bytes, " B")
}

func (m metric) format(v float64) string {
	switch m {
	case bytesPerSecond:
		return scaled(v, " B/s", " kB/s", " MB/s", " GB/s")
	case neighboursShare:
		return fmt.Sprintf("%.2f CPUs", v)
	case memoryEach:
		return scaled(v, " B", " kB", " MB")
	case perCPUSecond:
		return scaled(v, " /CPU s", " k/CPU s", " M/CPU s")
	}
	if m.isTime() {
		return formatTime(v)
	}
	return scaled(v, " /s", " k/s", " M/s")
}

func roundUp(v float64) float64   { return math.Ceil(v*100-1e-9) / 100 }
func roundDown(v float64) float64 { return math.Floor(v*100+1e-9) / 100 }

// formatRatio rounds against us, so that a miss never prints as the target.
func (m metric) formatRatio(ratio float64) string {
	switch {
	case ratio == 0:
		return ""
	case m == memoryEach:
		return fmt.Sprintf("%.2f x the memory", roundUp(ratio))
	case m.isTime():
		return fmt.Sprintf("%.2f x the time", roundUp(ratio))
	}
	return fmt.Sprintf("%.2f x", roundDown(ratio))
}

const intervalHeading = "95% interval"

// formatInterval prints that of a ratio. It rounds outwards, so as to claim no more than is known.
func formatInterval(e estimate) string {
	if !e.bounded() {
		return ""
	}
	return fmt.Sprintf("%.2f to %.2f", roundDown(e.low), roundUp(e.high))
}

// list is a line that names things, or nothing if there are none.
func list(heading string, names []string) string {
	if len(names) == 0 {
		return ""
	}
	return heading + ": " + strings.Join(names, "; ") + ".\n"
}

// table returns Markdown that is padded to read well in a terminal too.
func table(heading []string, lines [][]string) string {
	widths := make([]int, len(heading))
	for i := range heading {
		widths[i] = max(len(heading[i]), 3)
		for _, cells := range lines {
			widths[i] = max(widths[i], utf8.RuneCountInString(cells[i]))
		}
	}
	rule := make([]string, len(heading))
	for i, width := range widths {
		rule[i] = strings.Repeat("-", width)
	}
	var b strings.Builder
	for _, cells := range append([][]string{heading, rule}, lines...) {
		for i, cell := range cells {
			fmt.Fprintf(&b, "| %-*s ", widths[i], cell)
		}
		b.WriteString("|\n")
	}
	return b.String()
}

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"text/tabwriter"
	"time"
)

// An output is where a command's results go. It remembers a failure to write
// them, so that a full disk doesn't end in status 0.
type output struct {
	stdout, stderr io.Writer
	json           bool
	err            error
}

func (o *output) printf(format string, args ...any) {
	if o.err == nil {
		_, o.err = fmt.Fprintf(o.stdout, format, args...)
	}
}

// widestColumn keeps one long cell, such as from a peer, from being paid for in every row.
const widestColumn = 64

// table prints rows in aligned columns. A row's last cell widens no column, and is never cut short.
func (o *output) table(rows [][]string) {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for _, cell := range row[:len(row)-1] {
			fmt.Fprintf(w, "%.*s\t", widestColumn, cell)
		}
		fmt.Fprintln(w, row[len(row)-1])
	}
	_ = w.Flush() // into memory
	for line := range strings.Lines(text.String()) {
		o.printf("%s\n", strings.TrimRight(line, " \n"))
	}
}

// A report is a command's result. Its JSON field names are a promise to scripts.
type report interface {
	printText(out *output)
}

// finish prints a command's result, and returns the error for its exit status.
func (o *output) finish(r report, ok bool) error {
	if !o.json {
		r.printText(o)
	} else if o.err == nil {
		encoder := json.NewEncoder(o.stdout)
		encoder.SetEscapeHTML(false)
		o.err = encoder.Encode(r)
	}
	if !ok {
		return errReported
	}
	return nil
}

// explain returns an error on one line, without the address that package net repeats.
func explain(err error) string {
	if err == nil {
		return ""
	}
	text := err.Error()
	if op, ok := errors.AsType[*net.OpError](err); ok {
		text = strings.Replace(text, op.Error(), op.Err.Error(), 1)
	}
	return strings.ReplaceAll(strings.TrimPrefix(text, "connect: "), "\n", "; ")
}

func join[T fmt.Stringer](items []T, separator string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, separator)
}

// scaled prints n in the largest of the units, each step times the last, that it fills.
func scaled(n, step float64, units ...string) string {
	for ; n >= step && len(units) > 1; units = units[1:] {
		n /= step
	}
	if n >= 99.95 {
		return fmt.Sprintf("%.0f %s", n, units[0])
	}
	return fmt.Sprintf("%.3g %s", n, units[0])
}

func formatSize(bytes uint64) string { return scaled(float64(bytes), 1024, "B", "KiB", "MiB", "GiB") }

func formatTime(d time.Duration) string { return scaled(float64(d), 1000, "ns", "us", "ms", "s") }

func formatRate(bytesPerSecond float64) string {
	return scaled(bytesPerSecond, 1000, "B/s", "kB/s", "MB/s", "GB/s")
}

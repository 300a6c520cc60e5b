package main

import (
	"fmt"
	"io"
	"os"
	"time"
)

// A progress tells how a benchmark is going: on one line of a terminal, or else
// with a line each second.
type progress struct {
	w        io.Writer
	terminal bool
	interval time.Duration

	label       string
	total, next time.Duration
	width       int // of what the terminal's line holds
}

func newProgress(w io.Writer) *progress {
	if f, ok := w.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode()&os.ModeCharDevice != 0 {
			return &progress{w: w, terminal: true, interval: time.Second / 4}
		}
	}
	return &progress{w: w, interval: time.Second}
}

func (p *progress) begin(label string, total time.Duration) {
	p.label, p.total, p.next = label, total, p.interval
	p.print(label)
}

func (p *progress) due(elapsed time.Duration) bool { return elapsed >= p.next }

func (p *progress) show(elapsed time.Duration, figure string) {
	p.next = elapsed + p.interval
	p.print(fmt.Sprintf("%s, %d%%, %s", p.label, min(100, int64(100*elapsed/p.total)), figure))
}

func (p *progress) print(line string) {
	if !p.terminal {
		fmt.Fprintln(p.w, line)
		return
	}
	fmt.Fprintf(p.w, "\r%-*s", p.width, line)
	p.width = len(line)
}

func (p *progress) clear() {
	if p.terminal {
		fmt.Fprintf(p.w, "\r%*s\r", p.width, "")
	}
}

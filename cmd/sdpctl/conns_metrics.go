package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/inspect"
)

// A metric's name and labels are a promise to scripts. One whose name ends in _total is a counter.
type metric struct {
	name, help string
	samples    func(p inspect.Process) []sample
}

// A sample has the labels that follow the process's, each with a comma before it. Package inspect's
// text is printable ASCII, which %q quotes as Prometheus wants it.
type sample struct{ labels, value string }

var metrics = []metric{
	{"connections", "Open connections, by the transport in use now and the reason for TCP.", func(p inspect.Process) (all []sample) {
		for _, g := range summarise([]inspect.Process{p}) {
			all = append(all, sample{fmt.Sprintf(",transport=%q,reason=%q", g.Transport, g.Reason), strconv.Itoa(g.Connections)})
		}
		return all
	}},
	{"listeners", "Listeners that serve the transport.", func(p inspect.Process) []sample {
		counts := inspect.Counts{}
		for _, l := range p.Listeners {
			for _, transport := range l.Transports {
				counts[transport]++
			}
			for transport := range l.Lacks {
				counts[transport] += 0
			}
		}
		return by("transport", counts)
	}},
	{"pinned_bytes", "Memory that the kernel has pinned for the process.", func(p inspect.Process) []sample { return only(p.PinnedBytes) }},
	{"dialed_total", "Connections dialled.", func(p inspect.Process) []sample { return by("transport", p.Totals.Dialed) }},
	{"accepted_total", "Connections accepted.", func(p inspect.Process) []sample { return by("transport", p.Totals.Accepted) }},
	{"missed_total", "TCP clients that came while a listener lacked the transport.", func(p inspect.Process) []sample { return by("transport", p.Totals.Missed) }},
	{"read_bytes_total", "Bytes read, except on plain TCP.", func(p inspect.Process) []sample { return by("transport", p.Totals.BytesRead) }},
	{"written_bytes_total", "Bytes written, except on plain TCP.", func(p inspect.Process) []sample { return by("transport", p.Totals.BytesWritten) }},
	{"credit_stalls_total", "Times that writing had to wait for the peer.", func(p inspect.Process) []sample { return by("transport", p.Totals.CreditStalls) }},
	{"memory_stalls_total", "Times that buffers could not grow.", func(p inspect.Process) []sample { return by("transport", p.Totals.MemoryStalls) }},
	{"fallbacks_total", "Dials that got TCP although a faster transport was allowed.", func(p inspect.Process) []sample { return by("reason", p.Totals.Fallbacks) }},
	{"failed_proofs_total", "Proofs through TCP that failed.", func(p inspect.Process) []sample { return by("reason", p.Totals.FailedProofs) }},
	{"moves_total", "Moves from RDMA to TCP, and under restored those back.", func(p inspect.Process) []sample { return by("reason", p.Totals.Moves) }},
	{"dial_waits_total", "Dials that waited in vain for a faster transport.", func(p inspect.Process) []sample { return only(p.Totals.DialWaits) }},
	{"dial_wait_seconds_total", "How long those dials waited.", func(p inspect.Process) []sample { return only(float64(p.Totals.DialWaitTime) / float64(time.Second)) }},
	{"unlisted_total", "Listeners and connections that could not be listed.", func(p inspect.Process) []sample { return only(p.Totals.Unlisted) }},
}

func only[T uint64 | float64](value T) []sample { return []sample{{"", fmt.Sprint(value)}} }

func by(label string, counts inspect.Counts) (all []sample) {
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		all = append(all, sample{fmt.Sprintf(",%s=%q", label, key), strconv.FormatUint(counts[key], 10)})
	}
	return all
}

func printMetrics(out *output, processes []inspect.Process) {
	for _, m := range metrics {
		kind := "gauge"
		if strings.HasSuffix(m.name, "_total") {
			kind = "counter"
		}
		out.printf("# HELP sdpnet_%s %s\n# TYPE sdpnet_%[1]s %[3]s\n", m.name, m.help, kind)
		for _, p := range processes {
			for _, s := range m.samples(p) {
				out.printf("sdpnet_%s{pid=\"%d\",command=%q%s} %s\n", m.name, p.PID, p.Command, s.labels, s.value)
			}
		}
	}
}

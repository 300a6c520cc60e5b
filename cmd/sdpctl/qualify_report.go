package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

type qualifyReport struct {
	OK        bool          `json:"ok"`
	Address   string        `json:"address"`
	Transport sdp.Transport `json:"transport"`
	Start     time.Time     `json:"start"`
	hosts                   // whose counters have only what the run added
	Parts     []check       `json:"parts"`
	Bench     *benchReport  `json:"benchmark,omitempty"`
}

func (r qualifyReport) printText(out *output) {
	out.printf("sdpctl qualify %s, at %s\n", r.Address, r.Start.Format(time.RFC3339))
	out.printf("\n== The client\n\n")
	r.Client.printText(out)
	out.printf("\n== The server\n\n")
	if r.Server == nil {
		out.printf("It never answered.\n")
	} else {
		r.Server.printText(out)
	}
	if r.Bench != nil {
		out.printf("\n== Benchmark\n\n")
		r.Bench.printText(out)
	}
	out.printf("\n== Results\n\n")
	if failed := printChecks(out, r.Parts); r.OK {
		out.printf("\nPassed: every connection was on %v, and stayed there.\n", r.Transport)
	} else {
		out.printf("\nFAILED: %s.\n", strings.Join(failed, ", "))
	}
}

func (s *snapshot) printText(out *output) {
	var given []string
	for _, name := range slices.Sorted(maps.Keys(s.Settings)) {
		given = append(given, fmt.Sprintf("%s=%q", name, s.Settings[name]))
	}
	rows := [][]string{
		{"sdpnet", fmt.Sprintf("%s, built with %s", cmp.Or(s.Sdpnet, "unknown version (build with -buildvcs=true to record it)"), s.Go)},
		{"system", fmt.Sprintf("%s, kernel %s, GOMAXPROCS %d, %s pages", s.System, cmp.Or(s.Kernel, "unknown"), s.CPUs, formatSize(s.PageSize))},
		{"rdma-core", fmt.Sprintf("%s (%s)", cmp.Or(s.RDMACore, "unknown"), cmp.Or(strings.Join(s.Libraries, ", "), "not loaded"))},
		{"settings", cmp.Or(strings.Join(given, " "), "the defaults")},
		{"port in use", cmp.Or(s.Port, "none has the address")},
	}
	var devices devicesReport
	for _, d := range s.Devices {
		devices.Devices = append(devices.Devices, d.device)
		rows = append(rows, []string{d.Name, d.summary()})
	}
	for _, l := range s.Listening {
		rows = append(rows, []string{"listener", l.Transport.String() + " is " + l.state()})
	}
	for _, text := range s.Errors {
		rows = append(rows, []string{"error", text})
	}
	out.table(rows)
	if len(s.Devices) > 0 {
		out.printf("\n")
		devices.printText(out)
	}
	out.printf("\nWhat doctor found:\n")
	printChecks(out, s.Doctor.Checks)

	out.printf("\nCounters that grew:\n")
	rows = nil
	for _, name := range slices.Sorted(maps.Keys(s.Counters)) {
		rows = append(rows, []string{"  " + name, fmt.Sprint(s.Counters[name])})
	}
	out.table(rows)
}

func (d deviceFacts) summary() string {
	parts := []string{strings.TrimSpace("driver " + d.Driver + " " + d.DriverVersion), "firmware " + cmp.Or(d.Firmware, "none")}
	for _, fact := range [][2]string{{"PCI id", d.PCI}, {"board", d.Board}, {"rate", strings.Join(d.Rates, " and ")}} {
		if fact[1] != "" {
			parts = append(parts, fact[0]+" "+fact[1])
		}
	}
	return strings.Join(parts, ", ")
}

// group lists the counters of one group, as in "stall 2, restored 1".
func (c counters) group(group string) string {
	var items []string
	for _, key := range slices.Sorted(maps.Keys(c)) {
		if name, ok := strings.CutPrefix(key, group+"."); ok {
			items = append(items, fmt.Sprintf("%s %d", name, c[key]))
		}
	}
	return strings.Join(items, ", ")
}

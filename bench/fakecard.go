package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// fakeDevice is a benchmark of package sdp's own, as only its tests can reach the fake device.
func fakeDevice(name, benchmark string, parse func(out string) (outcome, error)) program {
	return undivided(name, func(ctx context.Context, t trial) (outcome, error) {
		args := []string{t.Build.SDPTests, "-test.bench", benchmark, "-test.run", "XXX", "-test.benchtime", t.Time.String()}
		if t.Profile != "" {
			args = append(args, "-test.cpuprofile", t.profilePath("both"))
		}
		out, err := outputOn(t.CPUs[:], "sdp.test", command(ctx, args...))
		if err != nil {
			return outcome{}, err
		}
		return parse(out)
	})
}

// fakeCardCosts returns two programs that share a process, for its benchmark takes
// turns between our transport and the same calls into the fake card with nothing above them.
func fakeCardCosts() (own, cardAlone program) {
	cardAlone = program{name: "the fake card alone"}
	own = fakeDevice("rdma", "BenchmarkFakeCardOwnCPU", parseOwnCPU)
	own.paired = cardAlone.name
	return own, cardAlone
}

// parseOwnCPU takes the card's time to be the part of the whole that is not ours.
func parseOwnCPU(out string) (outcome, error) {
	own, ownErr := reportedMetric(out, "own-ns/op")
	whole, wholeErr := reportedMetric(out, "ns/op")
	if err := cmp.Or(ownErr, wholeErr); err != nil {
		return outcome{}, err
	}
	costing := func(ns float64) sample { return sample{Rate: per(1e9, ns), CPU: ns} }
	return outcome{Sample: costing(own), Paired: costing(whole - own)}, nil
}

func parseP99(out string) (outcome, error) {
	ns, err := reportedMetric(out, "p99-ns")
	return outcome{Sample: sample{P99: ns}}, err
}

// reportedMetric finds the figure that a Go benchmark has reported in a unit.
func reportedMetric(out, unit string) (float64, error) {
	fields := strings.Fields(out)
	if i := slices.Index(fields, unit); i > 0 {
		if v, err := strconv.ParseFloat(fields[i-1], 64); err == nil && v > 0 {
			return v, nil
		}
	}
	return 0, fmt.Errorf("no positive %s in: %s", unit, out)
}

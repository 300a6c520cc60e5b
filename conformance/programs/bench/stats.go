package main

import (
	"math"
	"slices"
)

// A sample is the outcome of one run. Zero stands for a figure that it doesn't give.
type sample struct {
	Rate float64 // operations a second
	P99  float64 // nanoseconds
	CPU  float64 // nanoseconds for each operation, in both processes
}

// A metric is the figure by which a row is judged.
type metric int

const (
	perSecond metric = iota
	bytesPerSecond
	perCPUSecond
	timeEach // nanoseconds; the only one of which less is better
)

// atLeast reports whether a is as good as b, or better.
func (m metric) atLeast(a, b float64) bool {
	if m == timeEach {
		return a <= b
	}
	return a >= b
}

func (r row) figure(s sample) float64 {
	switch r.metric {
	case bytesPerSecond:
		return s.Rate * float64(r.size)
	case perCPUSecond:
		return 1e9 / s.CPU
	case timeEach:
		return 1e9 / s.Rate
	}
	return s.Rate
}

// median returns the median of a figure over the rounds that gave it.
func (s series) median(figure func(sample) float64) float64 {
	var values []float64
	for _, sample := range s.Samples {
		if v := figure(sample); v > 0 {
			values = append(values, v)
		}
	}
	return median(values)
}

// ratio is the median of the rounds' ratios, which cancels what a round's runs
// suffered alike. It is 0 if either series is empty.
func (r row) ratio(ours, theirs series) float64 {
	ratios := make([]float64, min(len(ours.Samples), len(theirs.Samples)))
	for i := range ratios {
		ratios[i] = r.figure(ours.Samples[i]) / r.figure(theirs.Samples[i])
	}
	return median(ratios)
}

// A verdict holds a row's results against its target.
type verdict struct {
	rival string  // the one that we do worst against
	value float64 // what the target applies to; 0 if that is unknown
	met   bool
}

func (r row) judge(got map[string]series) verdict {
	var v verdict
	ours := got[r.ours.name]
	if len(r.rivals) == 0 {
		v.value = ours.median(r.figure)
	}
	for _, p := range r.rivals {
		ratio := r.ratio(ours, got[p.name])
		if ratio == 0 {
			return verdict{rival: p.name} // it might have been the best
		}
		if v.rival == "" || r.metric.atLeast(v.value, ratio) {
			v.rival, v.value = p.name, ratio
		}
	}
	v.met = v.value > 0 && r.metric.atLeast(v.value, r.target)
	return v
}

func median(values []float64) float64 {
	n := len(values)
	if n == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

// p99 returns the 99th percentile, by nearest rank.
func p99(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[int(math.Ceil(float64(99*len(values))/100))-1]
}

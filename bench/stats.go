package main

import (
	"math"
	"slices"
)

// An estimate is the median of independent values, with its 95% confidence
// interval. The zero estimate is that of no values.
type estimate struct {
	value     float64
	low, high float64 // 0 and +Inf if the values are too few
}

func (e estimate) known() bool   { return e.value > 0 }
func (e estimate) bounded() bool { return e.known() && !math.IsInf(e.high, 1) }

// fewestRounds is the least number of values that gives an interval.
const fewestRounds = 6

// estimateOf takes the interval from order statistics, as the sign test does,
// which assumes nothing about the distribution of the values.
func estimateOf(values []float64) estimate {
	if len(values) == 0 {
		return estimate{}
	}
	e := estimate{value: median(values), high: math.Inf(1)}
	if k := intervalRank(len(values)); k > 0 {
		sorted := slices.Sorted(slices.Values(values))
		e.low, e.high = sorted[k-1], sorted[len(sorted)-k]
	}
	return e
}

// intervalRank returns the largest k for which the true median is below the kth
// smallest of n values at most 2.5% of the time, or 0 if there is none.
func intervalRank(n int) int {
	// The binomial terms are kept as logarithms, since 2^-n underflows.
	term, tail := -float64(n)*math.Ln2, 0.0
	for k := 0; ; k++ {
		if tail += math.Exp(term); tail > 0.025 {
			return k
		}
		term += math.Log(float64(n-k) / float64(k+1))
	}
}

// per divides, and gives 0, which stands for unknown, if the divisor is unknown.
func per(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

func median(values []float64) float64 {
	n := len(values)
	if n == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

func p99(values []float64) float64 { return nearestRank(values, 990) }

// p999 returns the 99.9th percentile, or 0 if the values are too few to have one.
func p999(values []float64) float64 {
	if len(values) < 1000 {
		return 0
	}
	return nearestRank(values, 999)
}

func nearestRank(values []float64, perMille int) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[(perMille*len(values)+999)/1000-1]
}

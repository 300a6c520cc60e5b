package main

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func rates(values ...float64) series {
	var s series
	for _, v := range values {
		s.Samples = append(s.Samples, sample{Rate: v})
	}
	return s
}

// steady is a series that is just long enough to give an interval.
func steady(rate float64) series { return rates(slices.Repeat([]float64{rate}, fewestRounds)...) }

func TestPercentiles(t *testing.T) {
	assert.Zero(t, median(nil))
	assert.Equal(t, 2.0, median([]float64{9, 1, 2}))
	assert.Equal(t, 2.5, median([]float64{9, 1, 2, 3}))

	var values []float64
	for v := 200.0; v > 0; v-- {
		values = append(values, v)
	}
	assert.Zero(t, p99(nil))
	assert.Equal(t, 200.0, p99(values[:3]))
	assert.Equal(t, 198.0, p99(values))
	assert.Zero(t, p999(values))
	for v := 201.0; v <= 2000; v++ {
		values = append(values, v)
	}
	assert.Equal(t, 1998.0, p999(values))
}

func TestIntervalRanks(t *testing.T) {
	// These are from the usual table for the sign test.
	for n, want := range map[int]int{1: 0, fewestRounds - 1: 0, fewestRounds: 1, 8: 1, 9: 2, 17: 5, 20: 6, 30: 10, 100: 40, 2000: 956} {
		assert.Equal(t, want, intervalRank(n), "%d values", n)
	}
	assert.Equal(t, estimate{5, 2, 8}, estimateOf([]float64{9, 1, 8, 2, 7, 3, 6, 4, 5}))
	assert.Equal(t, estimate{2, 0, math.Inf(1)}, estimateOf([]float64{3, 1, 2}))
	assert.Zero(t, estimateOf(nil))
}

func TestIntervalCoversTheMedian(t *testing.T) {
	const trials = 4000
	random := rand.New(rand.NewPCG(1, 2))
	// Each has a median of 1.
	for name, draw := range map[string]func() float64{
		"skewed":       func() float64 { return random.ExpFloat64() / math.Ln2 },
		"heavy-tailed": func() float64 { return random.ExpFloat64() / random.ExpFloat64() },
		"two moods": func() float64 {
			if random.IntN(3) == 0 {
				return 4 + random.Float64()
			}
			return 0.25 + random.Float64()
		},
	} {
		for _, n := range []int{fewestRounds, 9, 17, 44} {
			var covered float64
			for range trials {
				values := make([]float64, n)
				for i := range values {
					values[i] = draw()
				}
				if e := estimateOf(values); e.low <= 1 && 1 <= e.high {
					covered++
				}
			}
			assert.InDelta(t, 0.96, covered/trials, 0.02, "%s, %d values", name, n)
		}
	}
}

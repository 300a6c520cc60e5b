package main

import (
	"context"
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
}

func TestJudge(t *testing.T) {
	got := map[string]series{
		"ours": rates(1e6, 4e6, 9e6),
		"slow": rates(1e6, 1e6, 3e6), // ratios 1, 4 and 3, though that of the medians is 4
		"fast": rates(2e6, 8e6, 9e6),
		"gone": {Missing: true},
	}
	for _, c := range []struct {
		metric metric
		rivals []string
		target float64
		want   verdict
	}{
		{perSecond, []string{"slow"}, 3, verdict{"slow", 3, true}},
		{perSecond, []string{"slow"}, 3.1, verdict{"slow", 3, false}},
		{perSecond, []string{"slow", "fast"}, 0.8, verdict{"fast", 0.5, false}},
		{perSecond, []string{"fast", "slow"}, 0.5, verdict{"fast", 0.5, true}},
		{perSecond, []string{"slow", "gone"}, 1, verdict{"gone", 0, false}},
		{timeEach, []string{"slow", "fast"}, 1.2, verdict{"fast", 2, false}},
		{timeEach, []string{"fast"}, 2, verdict{"fast", 2, true}},
		{timeEach, nil, 300, verdict{"", 250, true}},
		{timeEach, nil, 200, verdict{"", 250, false}},
	} {
		r := row{metric: c.metric, target: c.target, ours: program{name: "ours"}}
		for _, name := range c.rivals {
			r.rivals = append(r.rivals, program{name: name})
		}
		assert.Equal(t, c.want, r.judge(got), "%+v", c)
	}
	assert.False(t, row{metric: timeEach, target: 300}.judge(nil).met, "no figure is not a short time")
}

func TestRoundsAlternate(t *testing.T) {
	var order string
	named := func(name string) program {
		return program{name, func(context.Context, trial) (sample, error) {
			order += name
			return sample{Rate: 1}, nil
		}}
	}
	r := row{ours: named("a"), rivals: []program{named("b")}, others: []program{named("c")}}
	got := measureRow(t.Context(), settings{Rounds: 3, Peers: true}, r)
	assert.Equal(t, "abccbaabc", order)
	assert.Equal(t, rates(1, 1, 1), got["c"])
}

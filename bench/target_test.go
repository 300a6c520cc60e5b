package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEvaluate(t *testing.T) {
	got := map[string]series{
		"ours":    rates(1e6, 2e6, 4e6, 4e6, 8e6, 10e6),
		"slow":    rates(1e6/2, 2e6/4, 1e6, 1e6, 8e6/4, 10e6/5),
		"fast":    rates(2e6, 4e6, 8e6, 8e6, 16e6, 20e6),
		"erratic": rates(4e6, 2e6, 4e6, 4e6, 8e6, 5e6),
		"brief":   rates(1, 1, 1),
		"gone":    {Missing: true},
	}
	slow, fast, erratic, own := estimate{4, 2, 5}, estimate{0.5, 0.5, 0.5}, estimate{1, 0.25, 2}, estimate{250, 100, 1000}
	for _, c := range []struct {
		metric    metric
		baselines []string
		target    float64
		want      evaluation
	}{
		{perSecond, []string{"slow"}, 2, evaluation{"slow", slow, met}},
		{perSecond, []string{"slow"}, 2.1, evaluation{"slow", slow, undecided}},
		{perSecond, []string{"slow"}, 5, evaluation{"slow", slow, undecided}},
		{perSecond, []string{"slow"}, 5.1, evaluation{"slow", slow, missed}},
		{perSecond, []string{"slow", "fast"}, 0.8, evaluation{"fast", fast, missed}},
		{perSecond, []string{"fast", "slow"}, 0.5, evaluation{"fast", fast, met}},
		{perSecond, []string{"fast", "erratic"}, 0.5, evaluation{"erratic", erratic, undecided}},
		{perSecond, []string{"slow", "gone"}, 1, evaluation{"gone", estimate{}, unknown}},
		{timeEach, []string{"slow", "fast"}, 1.2, evaluation{"fast", estimate{2, 2, 2}, missed}},
		{timeEach, []string{"slow", "fast"}, 2, evaluation{"fast", estimate{2, 2, 2}, met}},
		{timeEach, nil, 1000, evaluation{"", own, met}},
		{timeEach, nil, 300, evaluation{"", own, undecided}},
		{timeEach, nil, 99, evaluation{"", own, missed}},
	} {
		r := row{metric: c.metric, target: c.target, ours: program{name: "ours"}}
		for _, name := range c.baselines {
			r.baselines = append(r.baselines, program{name: name})
		}
		assert.Equal(t, c.want, r.evaluate(got), "%+v", c)
	}
	assert.Equal(t, unknown, row{metric: timeEach, target: 300}.evaluate(nil).result, "no figure is not a short time")

	for _, m := range []metric{perSecond, timeEach} {
		r := row{metric: m, target: 1, ours: program{name: "ours"}, baselines: []program{{name: "brief"}}}
		assert.Equal(t, undecided, r.evaluate(got).result, "three rounds decide nothing")
	}
}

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
	slow, fast, erratic := estimate{4, 2, 5}, estimate{0.5, 0.5, 0.5}, estimate{1, 0.25, 2}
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
	} {
		r := row{metric: c.metric, target: c.target, ours: program{name: "ours"}}
		for _, name := range c.baselines {
			r.baselines = append(r.baselines, program{name: name})
		}
		assert.Equal(t, c.want, r.evaluate(got), "%+v", c)
	}
	assert.Equal(t, unknown, row{metric: timeEach, target: 2, baselines: []program{{name: "slow"}}}.evaluate(nil).result, "no figure is not a short time")

	for _, m := range []metric{perSecond, timeEach} {
		r := row{metric: m, target: 1, ours: program{name: "ours"}, baselines: []program{{name: "brief"}}}
		assert.Equal(t, undecided, r.evaluate(got).result, "three rounds decide nothing")
	}
}

func TestARivalIsATargetOfItsOwn(t *testing.T) {
	r := report{rows: hostRows()[:1], results: results{"shm-rtt": {"shm": steady(90), "bare ring": steady(100), "UCX": steady(90)}}}
	text := r.markdown()
	assert.Contains(t, text, "Targets met: 1 of 2.\nMissed: shm-rtt against UCX.\n")
	assert.Regexp(t, `bare ring .* ≥ 0.85 x +\| met`, text)
	assert.Regexp(t, `UCX .* > 1 x +\| MISSED`, text)
}

func TestEveryTargetIsARatio(t *testing.T) {
	for _, r := range allRows() {
		assert.True(t, r.target == 0 || len(r.baselines) > 0, r.name)
	}
}

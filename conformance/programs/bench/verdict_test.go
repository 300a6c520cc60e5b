package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestJudge(t *testing.T) {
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
		metric metric
		rivals []string
		target float64
		want   verdict
	}{
		{perSecond, []string{"slow"}, 2, verdict{"slow", slow, met}},
		{perSecond, []string{"slow"}, 2.1, verdict{"slow", slow, undecided}},
		{perSecond, []string{"slow"}, 5, verdict{"slow", slow, undecided}},
		{perSecond, []string{"slow"}, 5.1, verdict{"slow", slow, missed}},
		{perSecond, []string{"slow", "fast"}, 0.8, verdict{"fast", fast, missed}},
		{perSecond, []string{"fast", "slow"}, 0.5, verdict{"fast", fast, met}},
		{perSecond, []string{"fast", "erratic"}, 0.5, verdict{"erratic", erratic, undecided}},
		{perSecond, []string{"slow", "gone"}, 1, verdict{"gone", estimate{}, unknown}},
		{timeEach, []string{"slow", "fast"}, 1.2, verdict{"fast", estimate{2, 2, 2}, missed}},
		{timeEach, []string{"slow", "fast"}, 2, verdict{"fast", estimate{2, 2, 2}, met}},
		{timeEach, nil, 1000, verdict{"", own, met}},
		{timeEach, nil, 300, verdict{"", own, undecided}},
		{timeEach, nil, 99, verdict{"", own, missed}},
	} {
		r := row{metric: c.metric, target: c.target, ours: program{name: "ours"}}
		for _, name := range c.rivals {
			r.rivals = append(r.rivals, program{name: name})
		}
		assert.Equal(t, c.want, r.judge(got), "%+v", c)
	}
	assert.Equal(t, unknown, row{metric: timeEach, target: 300}.judge(nil).result, "no figure is not a short time")

	for _, m := range []metric{perSecond, timeEach} {
		r := row{metric: m, target: 1, ours: program{name: "ours"}, rivals: []program{{name: "brief"}}}
		assert.Equal(t, undecided, r.judge(got).result, "three rounds decide nothing")
	}
}

package main

import (
	"encoding/xml"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryHeadlineHasItsRowAndPeer(t *testing.T) {
	r := fullReport()
	var want int
	for _, g := range headlineGroups {
		want += len(g.rows)
	}
	require.Len(t, r.headlines(), want)
	for _, h := range r.headlines() {
		assert.Equal(t, estimate{2, 2, 2}, h.speed, h.title)
	}

	r.results["rdma-small"]["rstream, blocking"] = steady(4000)
	r.results["shm-rtt"]["tcp"] = steady(30)
	assert.Regexp(t, `emulated card\*\*(.*\n)+\| 64 B writes +\| 2 k/s +\| rsockets 4 k/s +\| \*\*0.50 x\*\*`, r.summary(), "against the faster rstream")
	assert.Regexp(t, `TCP 30 /s +\| \*\*66 x\*\* +\| 66 to 67 `, r.summary())
}

func TestBarsStartFromATie(t *testing.T) {
	var svg struct {
		Bars []struct {
			X     float64 `xml:"x,attr"`
			Width float64 `xml:"width,attr"`
		} `xml:"rect"`
		Labels []string `xml:"text"`
	}
	chart := barChart([]headline{{speed: estimate{10, 9, 10}}, {speed: estimate{0.1, 0.1, 0.2}}})
	require.NoError(t, xml.Unmarshal([]byte(chart), &svg))
	require.Len(t, svg.Bars, 2)
	assert.Equal(t, []float64{barsLeft + barsWidth/2, barsWidth / 2}, []float64{svg.Bars[0].X, svg.Bars[0].Width})
	assert.Equal(t, []float64{barsLeft, barsWidth / 2}, []float64{svg.Bars[1].X, svg.Bars[1].Width})
	assert.Subset(t, svg.Labels, []string{"0.10 x", "0.2 x", "1 x", "10 x"})
}

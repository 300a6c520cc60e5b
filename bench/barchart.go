package main

import (
	"fmt"
	"math"
)

const barChartTitle = "How many times as fast sdpnet is"

const (
	barChartWidth       = 820
	barsLeft, barsWidth = 270, 480
	barsTop             = 58
	barPitch, barHeight = 24, 16
	groupPitch          = 32
)

// speedTicks returns the steps of 1, 2, 5, 10 and so on that enclose 0.5, 2 and the intervals.
func speedTicks(headlines []headline) []float64 {
	low, high := 0.5, 2.0
	for _, h := range headlines {
		from, to := h.span()
		low, high = min(low, from), max(high, to)
	}
	var ticks []float64
	for power := int(math.Floor(math.Log10(low))); ; power++ {
		for _, step := range []float64{1, 2, 5} {
			tick := step * math.Pow10(power)
			if tick <= low {
				ticks = ticks[:0]
			}
			if ticks = append(ticks, tick); tick >= high {
				return ticks
			}
		}
	}
}

// span is the interval, or the ratio alone if it has none.
func (h headline) span() (from, to float64) {
	if !h.speed.bounded() {
		return h.speed.value, h.speed.value
	}
	return h.speed.low, h.speed.high
}

// barChart draws each headline as a bar that starts from a tie, on a logarithmic scale.
func barChart(headlines []headline) string {
	ticks := speedTicks(headlines)
	low, high := ticks[0], ticks[len(ticks)-1]
	x := func(ratio float64) float64 { return barsLeft + barsWidth*math.Log(ratio/low)/math.Log(high/low) }

	var behind, c canvas
	y, group := float64(barsTop), ""
	for _, h := range headlines {
		if h.group != group {
			c.text(10, y+groupPitch-10, `font-size="14" font-weight="bold"`, h.group)
			y, group = y+groupPitch, h.group
		}
		for _, tick := range ticks {
			behind.line(grid, x(tick), y, x(tick), y+barPitch)
		}
		middle := y + barPitch/2
		from, to := h.span()
		c.text(26, middle+4, "", h.title)
		fmt.Fprintf(&c, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\" fill=\"%s\"/>\n",
			min(x(1), x(h.speed.value)), middle-barHeight/2, math.Abs(x(h.speed.value)-x(1)), barHeight, colours[string(h.transport)])
		c.line(`stroke="`+ink+`" stroke-width="2"`, x(1), y, x(1), y+barPitch)
		c.line(`stroke="`+whisker+`" stroke-width="2"`, x(from), middle, x(to), middle)
		c.text(max(x(to), x(1))+7, middle+4, `font-weight="bold"`, h.speedText())
		y += barPitch
	}
	for _, tick := range ticks {
		c.text(x(tick), y+18, centred, fmt.Sprintf("%.3g x", tick))
	}
	c.text(10, 24, `font-size="17" font-weight="bold"`, barChartTitle)
	c.text(10, 44, "", "A bar to the right of 1 x is faster, and one to the left is slower. The thin lines are 95% intervals.")
	return svg(barChartTitle, barChartWidth, int(y)+30, behind.String()+c.String())
}

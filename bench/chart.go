package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The chart has no background, so its colours are mid-tones that show on white and on black.
const (
	ink     = "#787f88"
	whisker = "#d1690f"

	centred = `text-anchor="middle"`
	grid    = `stroke="` + ink + `" stroke-opacity="0.3"`
)

const sizeChartTitle = "Latency and throughput against message size"

var colours = map[string]string{string(viaShm): "#2f81f7", string(viaTCP): "#d1690f", string(viaRDMA): "#23a05a"}

const (
	panelWidth, chartHeight = 480, 400
	plotLeft, plotWidth     = 84, 370
	plotTop, plotHeight     = 40, 270

	largestSizeLog2 = 22
)

// A curve is one transport's figures against message size.
type curve struct {
	label, colour string
	emulated      bool
	points        []point
}

type point struct {
	size  int
	value float64
}

func (r report) curves(m metric) []curve {
	var curves []curve
	for _, row := range r.rows {
		if row.section != sweepSection || row.metric != m {
			continue
		}
		for _, p := range row.peers(r.settings) {
			value, label := r.results[row.name][p.name].median(row.figure), r.label(row, p)
			if value == 0 {
				continue
			}
			i := slices.IndexFunc(curves, func(c curve) bool { return c.label == label })
			if i < 0 {
				i, curves = len(curves), append(curves, curve{label: label, colour: colours[p.name], emulated: r.emulated(row)})
			}
			curves[i].points = append(curves[i].points, point{row.size, value})
		}
	}
	return curves
}

// sizeChart draws the size sweeps as SVG, or returns nothing if there were none.
func (r report) sizeChart() string {
	var panels []string
	add := func(title string, m metric) {
		if curves := r.curves(m); len(curves) > 0 {
			panels = append(panels, fmt.Sprintf("<g transform=\"translate(%d)\">\n%s</g>\n", len(panels)*panelWidth, drawPanel(title, m, curves)))
		}
	}
	add("Round-trip time (lower is better)", timeEach)
	add("Throughput, one way (higher is better)", bytesPerSecond)
	if len(panels) == 0 {
		return ""
	}
	return svg(sizeChartTitle, len(panels)*panelWidth, chartHeight, strings.Join(panels, ""))
}

func svg(title string, width, height int, body string) string {
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="sans-serif" font-size="13" fill="%[3]s">
<title>%[4]s</title>
%[5]s</svg>
`, width, height, ink, title, body)
}

type canvas struct{ strings.Builder }

func (c *canvas) text(x, y float64, attributes, text string) {
	fmt.Fprintf(c, "<text x=\"%.1f\" y=\"%.1f\" %s>%s</text>\n", x, y, attributes, html.EscapeString(text))
}

func (c *canvas) line(attributes string, coordinates ...float64) {
	fmt.Fprintf(c, "<polyline points=\"%s\" fill=\"none\" %s/>\n", strings.Trim(fmt.Sprintf("%.1f", coordinates), "[]"), attributes)
}

// decades returns the powers of ten that enclose the curves.
func decades(curves []curve) (low, high float64) {
	low, high = math.Inf(1), math.Inf(-1)
	for _, c := range curves {
		for _, p := range c.points {
			power := math.Floor(math.Log10(p.value))
			low, high = min(low, power), max(high, power+1)
		}
	}
	return low, high
}

func drawPanel(title string, m metric, curves []curve) string {
	const (
		middle = plotLeft + plotWidth/2
		bottom = plotTop + plotHeight
	)
	low, high := decades(curves)
	x := func(size int) float64 { return plotLeft + plotWidth*math.Log2(float64(size))/largestSizeLog2 }
	y := func(value float64) float64 { return bottom - plotHeight*(math.Log10(value)-low)/(high-low) }

	var c canvas
	c.text(middle, plotTop-18, centred+` font-size="15" font-weight="bold"`, title)
	c.text(middle, bottom+42, centred, "Message size")
	for power := low; power <= high; power++ {
		value := math.Pow(10, power)
		c.line(grid, plotLeft, y(value), plotLeft+plotWidth, y(value))
		c.text(plotLeft-8, y(value)+4, `text-anchor="end"`, m.format(value))
	}
	for power := 0; power <= largestSizeLog2; power += 2 {
		c.line(grid, x(1<<power), plotTop, x(1<<power), bottom)
		if power%4 == 2 {
			c.text(x(1<<power), bottom+20, centred, formatSize(1<<power))
		}
	}
	c.text(x(1), bottom+20, centred, formatSize(1))

	for i, curve := range curves {
		stroke := fmt.Sprintf(`stroke="%s" stroke-width="2.5"`, curve.colour)
		if curve.emulated {
			stroke += ` stroke-dasharray="6 4"`
		}
		var coordinates []float64
		for _, p := range curve.points {
			coordinates = append(coordinates, x(p.size), y(p.value))
			fmt.Fprintf(&c, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3.5\" fill=\"%s\"/>\n", x(p.size), y(p.value), curve.colour)
		}
		c.line(stroke, coordinates...)
		key := float64(plotLeft + 100*i)
		c.line(stroke, key, bottom+68, key+26, bottom+68)
		c.text(key+32, bottom+72, `fill="`+curve.colour+`"`, curve.label)
	}
	return c.String()
}

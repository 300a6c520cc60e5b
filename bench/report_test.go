package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func sweepReport() report {
	return report{rows: append(sweep(viaShm, 64, mib), sweep(viaRDMA, 64)...), results: results{
		"sweep-shm-rtt-64":         {"shm": steady(4e6), "tcp": steady(4e4)},
		"sweep-shm-rtt-1048576":    {"shm": steady(999), "tcp": steady(1000)},
		"sweep-shm-stream-64":      {"shm": steady(1e7), "tcp": steady(1e5)},
		"sweep-shm-stream-1048576": {"shm": steady(999), "tcp": steady(1000)},
		"sweep-rdma-rtt-64":        {"rdma": steady(3000)},
	}}
}

func TestSlowerSizesAreFlagged(t *testing.T) {
	text := sweepReport().markdown()
	assert.Contains(t, text, "Targets met: 2 of 4.\nShared memory is slower than TCP at: 1 MiB round trips; 1 MiB writes, one way.\n")
	assert.Regexp(t, `1\.01 x the time \| 1\.00 to 1\.01 +\| MISSED`, text)
	assert.Regexp(t, `0\.99 x +\| 0\.99 to 1\.00 +\| MISSED`, text)
	assert.Regexp(t, `rdma \(emulated\) \| 333 µs`, text)
}

func TestCommitAndControlAreReported(t *testing.T) {
	wide := rates(92, 100, 100, 100, 100, 108)
	r := report{
		settings: settings{Control: true, Against: []build{{Commit: "abc1234"}}},
		rows:     append(sweep(viaShm, 64), sweep(viaRDMA, 64)...),
		results: results{
			"sweep-shm-rtt-64":     {"shm": steady(100), "tcp": wide, "abc1234": steady(104), controlName: steady(96)},
			"sweep-shm-stream-64":  {"shm": steady(100), "tcp": steady(1), "abc1234": steady(106), controlName: wide},
			"sweep-rdma-rtt-64":    {"rdma": steady(100), "abc1234": wide, controlName: wide},
			"sweep-rdma-stream-64": {"rdma": steady(100), "abc1234": {Err: "it crashed"}, controlName: rates(100)},
		},
	}
	text := r.markdown()
	assert.Contains(t, text, "Targets met: 1 of 2.\nUndecided: sweep-shm-rtt-64.\n")
	assert.Contains(t, text, "No more than 5% slower than abc1234: 1 of 4.\nSlower than that: sweep-shm-stream-64.\n"+
		"Undecided: sweep-rdma-rtt-64.\nNot compared: sweep-rdma-stream-64.\n")
	assert.Contains(t, text, "Controls within their tolerance: 2 of 4.\n"+
		"Too noisy to show so small a difference: sweep-shm-stream-64; sweep-rdma-stream-64.\n")
	assert.ErrorContains(t, r.failures(), "sweep-rdma-stream-64, abc1234: it crashed")
	assert.NotContains(t, r.sizeChart(), "abc1234")
}

func TestChartHasEveryFigure(t *testing.T) {
	var svg struct {
		Points []struct {
			Y float64 `xml:"cy,attr"`
		} `xml:"g>circle"`
		Labels []string `xml:"g>text"`
	}
	require.NoError(t, xml.Unmarshal([]byte(sweepReport().sizeChart()), &svg))
	require.Len(t, svg.Points, 9)
	for _, p := range svg.Points {
		assert.InDelta(t, plotTop+plotHeight/2, p.Y, plotHeight/2)
	}
	assert.Subset(t, svg.Labels, []string{"shm", "tcp", "rdma (emulated)", "100 ns", "10 GB/s", "4 MiB"})
	assert.Empty(t, report{}.sizeChart())
}

func TestPageKeepsItsProse(t *testing.T) {
	dir := t.TempDir()
	update := func(page string) (string, error) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, pageName), []byte(page), 0o666))
		return updatedPage(dir, "short\n", "long\n")
	}
	s, f := summaryBlock, figuresBlock
	page, err := update("above\n" + s.begin + "old" + s.end + "\nbetween\n" + f.begin + "\nold\n" + f.end + "\nbelow\n")
	require.NoError(t, err)
	assert.Equal(t, "above\n"+s.begin+"\n\nshort\n\n"+s.end+"\nbetween\n"+f.begin+"\n\nlong\n\n"+f.end+"\nbelow\n", page)

	for _, bad := range []string{"prose", s.around(""), f.around(""), s.around("") + f.begin, s.around("") + f.end + f.begin} {
		_, err = update(bad)
		assert.ErrorContains(t, err, "needs the line")
	}
}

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
		"sweep-shm-rtt-64":         {"shm": rates(4e6), "tcp": rates(4e4)},
		"sweep-shm-rtt-1048576":    {"shm": rates(999), "tcp": rates(1000)},
		"sweep-shm-stream-64":      {"shm": rates(1e7), "tcp": rates(1e5)},
		"sweep-shm-stream-1048576": {"shm": rates(999), "tcp": rates(1000)},
		"sweep-rdma-rtt-64":        {"rdma": rates(3000)},
	}}
}

func TestSlowerSizesAreFlagged(t *testing.T) {
	text := sweepReport().markdown()
	assert.Contains(t, text, "Targets met: 2 of 4.\nShared memory is slower than TCP at: 1 MiB round trips; 1 MiB writes, one way.\n")
	assert.Regexp(t, `1\.01 x the time \| MISSED`, text)
	assert.Regexp(t, `0\.99 x +\| MISSED`, text)
	assert.Regexp(t, `rdma \(emulated\) \| 333 µs`, text)
}

func TestChartHasEveryFigure(t *testing.T) {
	var svg struct {
		Points []struct {
			Y float64 `xml:"cy,attr"`
		} `xml:"g>circle"`
		Labels []string `xml:"g>text"`
	}
	require.NoError(t, xml.Unmarshal([]byte(sweepReport().chart()), &svg))
	require.Len(t, svg.Points, 9)
	for _, p := range svg.Points {
		assert.InDelta(t, plotTop+plotHeight/2, p.Y, plotHeight/2)
	}
	assert.Subset(t, svg.Labels, []string{"shm", "tcp", "rdma (emulated)", "100 ns", "10 GB/s", "4 MiB"})
	assert.Empty(t, report{}.chart())
}

func TestPageKeepsItsProse(t *testing.T) {
	dir := t.TempDir()
	update := func(page string) (string, error) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, pageName), []byte(page), 0o666))
		return updatedPage(dir, "new\n")
	}
	page, err := update("above\n" + beginMark + "\nold\n" + endMark + "\nbelow\n")
	require.NoError(t, err)
	assert.Equal(t, "above\n"+beginMark+"\n\nnew\n\n"+endMark+"\nbelow\n", page)

	for _, bad := range []string{"prose", beginMark, endMark + beginMark} {
		_, err = update(bad)
		assert.ErrorContains(t, err, "needs the line")
	}
}

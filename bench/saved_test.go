package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fullReport has every row, in which ours does twice what each peer does.
func fullReport() report {
	r := report{settings: settings{Peers: true, Control: true, FewControls: true}, rows: allRows(), plans: map[string]string{}, results: results{}}
	for _, row := range r.rows {
		r.plans[row.name], r.results[row.name] = row.schedule.String(), map[string]series{}
		for _, p := range row.programs(r.settings) {
			s := sample{Rate: 1000, P50: 20, P99: 40, P999: 60, CPU: 80, Memory: 100, Neighbours: 1}
			if p.name == row.ours.name || p.name == controlName {
				s = sample{Rate: 2000, P50: 10, P99: 20, P999: 30, CPU: 40, Memory: 50, Neighbours: 1}
			}
			for range fewestRounds {
				r.results[row.name][p.name] = r.results[row.name][p.name].extend(s, nil)
			}
		}
	}
	return r
}

func saved(t testing.TB, r report) string {
	name := filepath.Join(t.TempDir(), "run.json")
	require.NoError(t, r.save(name))
	return name
}

func readText(t testing.TB, path ...string) string {
	content, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(content)
}

func printed(t *testing.T, args ...string) (string, error) {
	var out strings.Builder
	err := run(t.Context(), args, &out, io.Discard)
	return out.String(), err
}

func TestASavedRunWritesTheSamePage(t *testing.T) {
	r, direct, loaded := fullReport(), t.TempDir(), t.TempDir()
	require.NoError(t, r.write(direct))
	_, err := printed(t, "-load", saved(t, r), "-write", loaded)
	require.NoError(t, err)
	for _, name := range []string{pageName, chartName, sizeChartName} {
		assert.Equal(t, readText(t, direct, name), readText(t, loaded, name), name)
	}
	assert.Contains(t, readText(t, loaded, pageName), "Controls within their tolerance: 4 of 4.")
}

func TestPartOfARunWritesNoPage(t *testing.T) {
	interrupted, partial, dir := fullReport(), fullReport(), t.TempDir()
	interrupted.interrupted = true
	delete(partial.plans, "shm-rtt")
	for _, r := range []report{interrupted, partial} {
		_, err := printed(t, "-load", saved(t, r), "-write", dir)
		assert.ErrorContains(t, err, "nothing was written")
		assert.NoFileExists(t, filepath.Join(dir, pageName))
	}
}

func TestTwoRunsAgreeWhereTheirIntervalsOverlap(t *testing.T) {
	a, b := fullReport(), fullReport()
	b.results["shm-rtt"]["bare ring"] = rates(500, 500, 500, 500, 500, 1000) // whose interval just touches
	b.results["shm-stream"]["UCX"] = steady(999)
	b.results["shm-small"]["unix"] = steady(1) // which no target names
	b.results["shm-conns"]["tcp"] = rates(1000)
	b.results["sweep-shm-rtt-1"]["tcp"] = steady(1001)
	out, err := printed(t, "-load", saved(t, b), "-compare", saved(t, a), "-only", "^shm-(rtt|stream|small|conns)$|^sweep-.*-rtt-1$")
	require.NoError(t, err)
	assert.Contains(t, out, "Rows on which the two runs agree: 2 of 5; in the first table, 2 of 4.\n"+
		"They differ on: shm-stream; sweep-shm-rtt-1.\nNo interval in one of them: shm-conns.\n")
	assert.Regexp(t, `shm-stream +\| rate +\| UCX +\| 2.00 x +\| 2.00 to 2.01 \| 2.00 x +\| 2.00 to 2.00`, out)
	assert.Equal(t, 2, strings.Count(out, "Controls within their tolerance: 2 of 2."))
}

func TestBadSavedRuns(t *testing.T) {
	name := filepath.Join(t.TempDir(), "run.json")
	for text, want := range map[string]string{
		"":             "unexpected end of JSON input",
		"{}":           "its format is 0, not 1",
		`{"Format":1}`: "has no row",
		`{"Format":1,"Results":{"a":{"b":{"Samples":[{"Rate":1e308}]}}}}`: "out of range",
	} {
		require.NoError(t, os.WriteFile(name, []byte(text), 0o666))
		for _, flag := range []string{"-load", "-compare"} {
			_, err := printed(t, flag, name)
			assert.ErrorContains(t, err, flag+": "+name, text)
			assert.ErrorContains(t, err, want, text)
		}
	}
	_, err := printed(t, "-load", name, "-rounds", "6")
	assert.ErrorContains(t, err, "can't go with -rounds")
}

func TestARunThatNeverStartsLeavesTheFileAlone(t *testing.T) {
	old := saved(t, fullReport())
	was := readText(t, old)
	for _, name := range []string{old, old + ".new"} {
		_, err := bench(t, "-only", "nothing", "-save", name)
		assert.ErrorContains(t, err, "matches no row")
	}
	assert.Equal(t, was, readText(t, old))
	assert.NoFileExists(t, old+".new")
}

func FuzzSavedRun(f *testing.F) {
	f.Add(`{"Format":1,"Control":true,"Against":["a"],"Plans":{"shm-rtt":"p","sweep-shm-rtt-1":"p"},"Results":{` +
		`"shm-rtt":{"shm":{"Samples":[{"Rate":2}]},"tcp":{"Samples":[{"Rate":1}]}},"sweep-shm-rtt-1":{"shm":{"Samples":[{"Rate":3}]}}}}`)
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := parseReport([]byte(text)); err == nil {
			assert.NotEmpty(t, r.markdown()+r.summary()+r.agreement(r))
			assert.NotRegexp(t, `NaN|Inf`, r.sizeChart()+barChart(r.headlines()))
		}
	})
}

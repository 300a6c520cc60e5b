package main

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHarmRowsRun(t *testing.T) {
	out, err := bench(t, "-only", `^busy-(rtt-1|stream-4096|http-1048576|paced)$|^backlog$|^bystander-`)
	require.NoError(t, err)
	assert.Regexp(t, `Targets met: 0 of 13\.`, out)
	assert.Regexp(t, `CPU left to the busy +\| \d\.\d+ CPUs`, out)
	assert.NotContains(t, out, "Not measured")
}

func TestQuotaRowLeavesNoCgroup(t *testing.T) {
	probe, err := newCgroup(quotaCPUs)
	if err != nil {
		require.ErrorIs(t, err, errUnavailable)
		out, err := bench(t, "-only", "^quota$")
		require.NoError(t, err)
		assert.Contains(t, out, "Not measured: quota; quota p99.")
		return
	}
	require.NoError(t, probe.Remove())

	s, err := quotaRow().ours.start(t.Context(), shortTrial(t))
	require.NoError(t, err)
	c := s.(*processSet)
	members, err := os.ReadFile(filepath.Join(c.cgroup.Dir, "cgroup.procs"))
	assert.NoError(t, err)
	assert.Regexp(t, `^\d+\n\d+\n$`, string(members))
	assert.NoError(t, s.takeTurn())
	got, err := s.finish()
	require.NoError(t, err)
	assert.Positive(t, got.Sample.P99)
	assert.NoDirExists(t, c.cgroup.Dir)
}

func TestOpenLoopCountsEveryDelayedRequest(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the ticker needs Linux")
	}
	stall := 20 * time.Millisecond
	l, err := openLoop(loop{step: func() error { time.Sleep(stall); stall = 0; return nil }}, time.Millisecond)
	require.NoError(t, err)
	var got tally
	start := time.Now()
	require.NoError(t, l.run(start, 10*time.Millisecond, 1, &got))
	assert.Len(t, got.latencies, got.steps)
	assert.False(t, l.due().Before(start.Add(10*time.Millisecond)), "the turn ends only when all that fell due in it is done")
}

func TestRateAndTailAreJudgedApart(t *testing.T) {
	of := func(s sample) (all series) {
		for range fewestRounds {
			all = all.extend(s, nil)
		}
		return all
	}
	text := report{rows: []row{quotaRow(), backlogRow()}, results: results{
		"quota":   {"shm": of(sample{Rate: 500, P99: 35e6}), "tcp": of(sample{Rate: 400, P99: 5e6})},
		"backlog": {"shm": of(sample{CPU: 60e3}), "tcp": of(sample{CPU: 40e3})},
	}}.markdown()
	assert.Contains(t, text, "Targets met: 2 of 3.\nMissed: quota p99.\n")
	assert.Regexp(t, `p99 +\| 35 ms +\| 5 ms +\| 7\.00 x the time`, text)
}

package main

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestPatchedRowsRun(t *testing.T) {
	if !testkit.Long() {
		t.Skip("this builds gRPC, NATS and etcd with sdpctl go: set SDP_TEST_LONG=1")
	}
	out, err := bench(t, "-only", "^(go|nats|etcd)-")
	require.NoError(t, err)
	assert.Contains(t, out, "Targets met: 0 of 6.")
	assert.NotContains(t, out, "Not measured")
	for _, r := range serviceRows() {
		assert.Regexp(t, r.name+` .*\| sdpctl go, shm +\| \d.*\n.*\| sdpctl go, tcp +\| \d`, out)
	}
}

// withPatched returns a trial whose builds of "sdpctl go" are links to other executables.
func withPatched(t *testing.T, links map[string]string) trial {
	if runtime.GOOS != "linux" {
		t.Skip("the benchmarks need Linux")
	}
	tr := shortTrial(t)
	tr.Build.Patched = t.TempDir()
	for name, target := range links {
		require.NoError(t, os.Symlink(target, filepath.Join(tr.Build.Patched, name)))
	}
	return tr
}

func TestPlainBuildDoesNotPassForAPatchedOne(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	for _, r := range patchedRows() {
		_, err := r.ours.start(t.Context(), withPatched(t, map[string]string{patchedBench: self}))
		assert.ErrorContains(t, err, "not built by sdpctl go", r.name)
	}
}

func TestOtherCommitsHaveNoPatchedBuild(t *testing.T) {
	_, err := patchedRows()[0].ours.start(t.Context(), trial{Build: build{Commit: "abc1234"}})
	assert.ErrorIs(t, err, errUnavailable)
}

func TestServerThatEndsIsReported(t *testing.T) {
	tr := withPatched(t, map[string]string{natsServer: "/bin/echo", etcdServer: "/bin/false"})
	temporary := t.TempDir()
	t.Setenv("TMPDIR", temporary)
	for _, r := range serviceRows() {
		_, err := r.ours.start(t.Context(), tr)
		assert.ErrorContains(t, err, r.server+": it ended by itself", r.name)
	}
	left, err := os.ReadDir(temporary)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestPatchedRowsHaveTheirTargets(t *testing.T) {
	for _, r := range patchedRows() {
		near := map[string]series{}
		for range fewestRounds {
			near[r.ours.name] = near[r.ours.name].extend(sample{Rate: 96}, nil)
			near[r.baselines[0].name] = near[r.baselines[0].name].extend(sample{Rate: 100}, nil)
		}
		want := map[string]result{string(viaShm): met, string(viaTCP): missed}[r.baselines[0].name]
		assert.Equal(t, want, r.evaluate(near).result, "%s, when it is 4%% slower", r.name)
	}
}

package main

import (
	"cmp"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	if isChild() {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

// bench runs the command for one short round, unless args say otherwise.
func bench(t *testing.T, args ...string) (string, error) {
	return benchInto(t, "", args...)
}

// benchInto also writes the page, which the flags allow only with every row.
func benchInto(t *testing.T, dir string, args ...string) (string, error) {
	if runtime.GOOS != "linux" {
		t.Skip("the benchmarks need Linux")
	}
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	o, err := parseFlags(append([]string{"-rounds", "1", "-time", "6ms", "-turn", "3ms"}, args...), io.Discard)
	if err != nil {
		return "", err
	}
	o.write, o.builder.exports = cmp.Or(dir, o.write), t.TempDir()
	var out strings.Builder
	err = o.run(t.Context(), &out, io.Discard)
	return out.String(), err
}

// shortTrial is a round of one brief turn, for copies of the test binary.
func shortTrial(t *testing.T) trial {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	cpus, err := chooseCPUs()
	require.NoError(t, err)
	self, err := builder{}.workingTree(t.Context())
	require.NoError(t, err)
	return trial{Host: loopback, Time: time.Millisecond, Turns: 1, Pin: together, CPUs: cpus, Build: self}
}

func TestEveryWorkloadRuns(t *testing.T) {
	t.Setenv("PATH", t.TempDir()) // no UCX
	dir := t.TempDir()
	out, err := benchInto(t, dir, "-only", `^shm-|^dial-|^sweep-shm-.*-(1|4194304)$`, "-cpuprofile", filepath.Join(dir, "cpu"))
	require.NoError(t, err)
	assert.Regexp(t, `Targets met: \d+ of 15\.`, out)
	assert.Regexp(t, `UCX +\| missing`, out)
	assert.Contains(t, out, "Not measured: shm-rtt against UCX; shm-stream against UCX.\n")

	page, err := os.ReadFile(filepath.Join(dir, pageName))
	require.NoError(t, err)
	assert.Contains(t, string(page), strings.TrimSpace(out))
	for _, name := range []string{chartName, sizeChartName, "cpu.shm-rtt.client.1.pprof", "cpu.shm-rtt.server.1.pprof"} {
		content, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		assert.NotEmpty(t, content, name)
	}
}

func TestAgainstACommitAndItself(t *testing.T) {
	head, err := exec.Command("git", "rev-parse", "HEAD").Output()
	if err != nil || testing.Short() {
		t.Skip("this builds the library again, from a git checkout")
	}
	out, err := bench(t, "-only", "^shm-small$|^dial-", "-peers=false", "-against", "HEAD,@", "-control", "-rounds", "6")
	require.NoError(t, err)
	assert.Regexp(t, `slower than `+string(head[:7])+`: \d of 2\.`, out)
	assert.Regexp(t, `Controls within their tolerance: \d of 2\.`, out)
	assert.Len(t, regexp.MustCompile(`\d to \d`).FindAllString(out, -1), 6, "each ratio has an interval")
}

func TestWrongTransportFails(t *testing.T) {
	t.Setenv("SDP_TRANSPORTS", "tcp")
	dir := t.TempDir()
	out, err := benchInto(t, dir, "-only", "^shm-small$", "-peers=false")
	assert.ErrorContains(t, err, "over tcp, not shm")
	assert.Contains(t, out, "Not measured: shm-small")
	assert.NotContains(t, out, "unix")
	assert.NoFileExists(t, filepath.Join(dir, pageName))
}

func TestBadArguments(t *testing.T) {
	for args, want := range map[string]string{
		"-only (":                           "missing closing )",
		"-only nothing":                     "matches no row",
		"-rounds 0":                         "at least 1",
		"-time 0":                           "at least 1ms",
		"-turn 0":                           "-turn must be at least 1ms",
		"-pin near":                         `"apart" or "together"`,
		"-only rtt -against no-such-commit": `finding the commit "no-such-commit"`,
		"-rdma 127.0.0.1":                   "on an RDMA interface",
		"-write no/such/it":                 "-write: stat",
		"-save no/such/it":                  "-save: open",
		"shm-rtt":                           "unexpected argument",
	} {
		_, err := bench(t, strings.Fields(args)...)
		assert.ErrorContains(t, err, want, args)
	}
}

func TestWriteTakesEveryRow(t *testing.T) {
	dir := t.TempDir()
	err := run(t.Context(), []string{"-only", "^shm-rtt$", "-write", dir}, io.Discard, io.Discard)
	assert.ErrorContains(t, err, "can't go with -only")
	assert.NoFileExists(t, filepath.Join(dir, pageName))

	o, err := parseFlags([]string{"-write", dir}, io.Discard)
	require.NoError(t, err)
	assert.Equal(t, dir, o.write)
}

func TestRowNamesAreUnique(t *testing.T) {
	seen := map[string]bool{}
	for _, r := range allRows() {
		for _, p := range r.programs(settings{Peers: true, Control: true, Against: []build{{Commit: "abc1234"}}}) {
			key := r.name + " " + p.name
			assert.False(t, seen[key], key)
			seen[key] = true
		}
	}
}

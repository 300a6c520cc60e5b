package stdlib

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// differences are the tests of package net that must fail. Each reason is in docs/differences.md.
var differences = map[string]string{
	"TestFileConn":                        "File gives an error",
	"TestSendfile":                        "it requires a call of sendfile",
	"TestSendfileParts":                   "it requires a call of sendfile",
	"TestSendfileSeeked":                  "it requires a call of sendfile",
	"TestSendfileWithExactLimit":          "it requires a call of sendfile",
	"TestSendfileWithLimitLargerThanFile": "it requires a call of sendfile",
	"TestSplice":                          "it requires File, and a call of splice",
	"TestBuffers_WriteTo":                 "it requires a call of writev",
	"TestTCPConnKeepAliveConfigDialer":    "it watches the options of a socket being set",
	"TestTCPConnKeepAliveConfigListener":  "it watches the options of a socket being set",
	"TestDialerKeepAlive":                 "it watches the options of a socket being set",
}

// These subtests of TestSplice wait for minutes for a child process once File has failed.
const skipped = "^TestSplice$/^unix-to-tcp$/^(multipleWrite|big)$"

// inNamespace runs a test binary with no network but loopback.
const inNamespace = `unshare --net sh -c 'ip link set lo up && exec "$@"' sh`

// counter is added to each package's tests. Examples run after all tests, and this file's come last.
const counter = `package %s_test

import (
	"fmt"
	"os"

	"github.com/sdpnet/sdpnet/sdp"
)

func Example_countDials() {
	all := sdp.ReadStats().Transports
	fmt.Fprintln(os.Stderr, "dials:", all[sdp.SharedMemory].Dialed, all[sdp.TCP].Dialed)
	// Output:
}
`

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s", &stderr)
	return strings.TrimSpace(string(out))
}

func TestGosOwnTests(t *testing.T) {
	if os.Getenv("SDP_TEST_STDLIB") == "" {
		t.Skip("SDP_TEST_STDLIB is not set")
	}
	testkit.Need(t, "a network namespace", exec.Command("sh", "-c", inNamespace+" true").Run())
	patterns := []string{"net", "net/http"}
	if testkit.Long() {
		patterns = []string{"net", "net/http/...", "net/rpc/...", "net/smtp", "crypto/tls"}
	}
	const withTests = "{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}"
	packages := strings.Fields(run(t, "go", append([]string{"list", "-f", withTests}, patterns...)...))
	results := runTests(t, packages)

	for _, pkg := range packages {
		t.Run(pkg, func(t *testing.T) {
			r := results[pkg]
			require.True(t, r.counted, "the tests did not run to their end:\n%s", r.tail())
			t.Logf("%d tests passed and %d failed; %d dials got shm and %d TCP", r.passed, len(r.failed), r.shm, r.tcp)
			var expected map[string]string
			if pkg == "net" {
				expected = differences
			}
			for _, name := range r.failed {
				assert.Contains(t, expected, name, "%s", r.output[name])
			}
			assert.Subset(t, r.failed, slices.Collect(maps.Keys(expected)), "a listed difference is one no longer")
			assert.Positive(t, r.passed)
			assert.Equal(t, len(r.failed) > 0, r.exitedBadly, "%s", r.tail())
			// All dials count, even those that tests make sure can only have TCP.
			assert.GreaterOrEqual(t, 100*r.shm, 95*(r.shm+r.tcp), "too few connections were on shm")
			if slices.Contains([]string{"net", "net/http", "net/http/httputil", "net/rpc", "net/smtp", "crypto/tls"}, pkg) {
				assert.Positive(t, r.shm)
			}
		})
	}
}

// A result is what one package's tests have printed.
type result struct {
	passed      int
	failed      []string          // without subtests
	output      map[string]string // by test
	all         strings.Builder
	exitedBadly bool

	counted  bool
	shm, tcp int
}

func (r *result) tail() string {
	// A panic's message comes ahead of its many stacks.
	if _, crash, ok := strings.Cut(r.all.String(), "\npanic: "); ok {
		return crash[:min(len(crash), 8000)]
	}
	return r.all.String()[max(r.all.Len()-8000, 0):]
}

type event struct{ Action, Package, Test, Output string }

func (r *result) add(e event) {
	test, subtest, _ := strings.Cut(e.Test, "/")
	switch {
	case e.Action == "output":
		r.output[test] += e.Output
		r.all.WriteString(e.Output)
		if n, _ := fmt.Sscanf(e.Output, "dials: %d %d", &r.shm, &r.tcp); n == 2 {
			r.counted = true
		}
	case subtest != "" || test == "Example_countDials":
	case e.Action == "fail" && test == "":
		r.exitedBadly = true
	case e.Action == "fail":
		r.failed = append(r.failed, test)
	case e.Action == "pass" && test != "":
		r.passed++
	}
}

func runTests(t *testing.T, packages []string) map[string]*result {
	dir := t.TempDir()
	sdpctl := filepath.Join(dir, "sdpctl")
	run(t, "go", "build", "-o", sdpctl, "github.com/sdpnet/sdpnet/cmd/sdpctl")

	results := map[string]*result{}
	for _, pkg := range packages {
		results[pkg] = &result{output: map[string]string{}}
	}
	args := []string{"go", "test", "-short", "-json", "-vet=off", "-count=1", "-timeout=5m", "-skip", skipped, "-exec", inNamespace}
	cmd := exec.CommandContext(t.Context(), sdpctl, slices.Concat(args, []string{"-overlay", addCounters(t, dir, packages)}, packages)...)
	cmd.Stderr = t.Output()
	out, _ := cmd.Output() // The differences make it fail.
	for events := json.NewDecoder(bytes.NewReader(out)); ; {
		var e event
		err := events.Decode(&e)
		if err == io.EOF {
			return results
		}
		require.NoError(t, err)
		if r := results[e.Package]; r != nil {
			r.add(e)
		} else if e.Output != "" {
			t.Log(strings.TrimSpace(e.Output)) // It is from the build.
		}
	}
}

// addCounters returns an overlay that adds a counter to each package.
func addCounters(t *testing.T, dir string, packages []string) string {
	goroot, replace := run(t, "go", "env", "GOROOT"), map[string]string{}
	for i, pkg := range packages {
		file := filepath.Join(dir, fmt.Sprint("counter", i))
		require.NoError(t, os.WriteFile(file, fmt.Appendf(nil, counter, path.Base(pkg)), 0o600))
		replace[filepath.Join(goroot, "src", pkg, "zzz_counter_test.go")] = file
	}
	overlay := filepath.Join(dir, "overlay.json")
	text, err := json.Marshal(struct{ Replace map[string]string }{replace})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(overlay, text, 0o600))
	return overlay
}

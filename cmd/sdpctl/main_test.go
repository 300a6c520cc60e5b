package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/sdp"
)

// asProgram turns the test binary into sdpctl, so that a guest needn't compile it.
const asProgram = "SDPCTL_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
	}
	goleak.VerifyTestMain(m)
}

type outcome struct {
	stdout, stderr string
	status         int
}

// program returns the command that runs sdpctl, behind a wrapper such as "env A=B".
func program(t *testing.T, wrapper []string, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	argv := slices.Concat(wrapper, []string{self}, args)
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

func complete(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	require.NotNil(t, cmd.ProcessState, "%v", err)
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func sdpctl(t *testing.T, args ...string) outcome {
	t.Helper()
	return complete(t, program(t, nil, args...))
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &value), text)
	return value
}

// A site is an address of this host, with the transports that must work there.
type site struct {
	host       string
	transports []sdp.Transport
}

func atEachSite(t *testing.T, test func(*testing.T, site)) {
	t.Run("loopback", func(t *testing.T) {
		if runtime.GOOS != "linux" {
			t.Skip("shared memory needs Linux")
		}
		test(t, site{"127.0.0.1", []sdp.Transport{sdp.SharedMemory, sdp.TCP}})
	})
	t.Run("rdma", func(t *testing.T) { test(t, site{rdmaAddr(t), allTransports}) })
}

func rdmaAddr(t *testing.T) string {
	t.Helper()
	addr := os.Getenv("SDP_TEST_ADDR")
	if addr == "" {
		t.Skip("needs an RDMA device, and SDP_TEST_ADDR is unset")
	}
	return addr
}

// runInProcess runs sdpctl in this process.
func runInProcess(args ...string) outcome {
	var stdout, stderr strings.Builder
	status := run(args, &stdout, &stderr)
	return outcome{stdout.String(), stderr.String(), status}
}

func TestHelp(t *testing.T) {
	for _, sendRequest := range []string{"-h", "--help", "help"} {
		overview := runInProcess(sendRequest)
		assert.Equal(t, exitOK, overview.status)
		for _, c := range commands {
			assert.Contains(t, overview.stdout, c.summary)
			for _, got := range []outcome{runInProcess(sendRequest, c.name), runInProcess(c.name, "argument", "-help")} {
				assert.Equal(t, exitOK, got.status)
				assert.Regexp(t, `(?s)^Usage: sdpctl `+c.name+`.*Exit status`, got.stdout)
				assert.Equal(t, c.name != "go", strings.Contains(got.stdout, "--json"), c.name)
				assert.Empty(t, got.stderr)
			}
		}
	}
}

func TestUsageErrors(t *testing.T) {
	for line, want := range map[string]string{
		"":                                  "Commands:",
		"--json":                            "give a command",
		"docter":                            `unknown command "docter"; did you mean doctor?`,
		"--json Devices":                    "did you mean devices?",
		"help launch":                       "the choices are devices, doctor, probe, conns, bench, qualify, go",
		"go":                                "give build, install, run or test",
		"go vet ./...":                      `give build, install, run or test, not "vet"`,
		"go -race build":                    `not "-race"`,
		"doctor --jsno":                     "unknown flag --jsno; did you mean --json?",
		"doctor now":                        `unexpected argument "now"`,
		"devices -":                         `unexpected argument "-"`,
		"probe":                             "HOST:PORT",
		"probe 127.0.0.1":                   `bad address "127.0.0.1"`,
		"probe --timeout 5":                 "such as 500ms",
		"probe --timeout":                   "needs an argument",
		"probe --expect ib":                 `unknown transport "ib"`,
		"conns nginx":                       `bad process id "nginx"`,
		"conns 0":                           "bad process id",
		"conns 99999999999":                 "bad process id",
		"conns 1 2":                         "give one process id",
		"conns --count 2":                   "--count goes with --watch",
		"conns --watch --count 0":           "from 1 up",
		"conns --watch --interval 0":        "from 1ms",
		"conns --prometheus --json":         "can't be combined",
		"bench":                             "--listen",
		"bench --listen=":                   "bad address",
		"bench --listen x --size 1":         "--size is for the client",
		"bench --duration 61s":              "from 1ms to 60s",
		"qualify":                           "--listen",
		"qualify --listen x --report y":     "--report is for the client",
		"qualify --duration 0":              "from 1ms to 60s",
		"bench --size 0":                    "from 1 to 1 MiB",
		"bench --write-size 999999999M":     "from 1 to 1 MiB",
		"bench -transports rdma,,tcp":       `unknown transport ""`,
		"bench --listen 127.0.0.1:99999999": "from 0 to 65535",
	} {
		got := runInProcess(strings.Fields(line)...)
		assert.Equal(t, exitUsage, got.status, line)
		assert.Contains(t, got.stderr, want, line)
		assert.Empty(t, got.stdout, line)
	}
}

func TestAddresses(t *testing.T) {
	for _, address := range []string{"192.0.2.1:80", "[2001:db8::1]:65535", "[fe80::1%eth0]:1", "node-7.example:80", "0.0.0.0:80"} {
		assert.NoError(t, checkAddress(address, 1))
	}
	for address, want := range map[string]string{
		":80":                "give the host too",
		"http://host:80":     "not a URL",
		"2001:db8::1:80":     "[2001:db8::1]:8080",
		"192.0.2.256:80":     "neither",
		"two words:80":       "neither",
		"192.0.2.1:0":        "from 1 to 65535",
		"192.0.2.1:65536":    "from 1 to 65535",
		"192.0.2.1:80/index": "from 1 to 65535",
	} {
		assert.ErrorContains(t, checkAddress(address, 1), want, address)
	}
}

func TestSizes(t *testing.T) {
	for text, want := range map[string]sizeFlag{"1": 1, "64B": 64, "4k": 4096, "64 KiB": 64 << 10, "1MB": 1 << 20} {
		var got sizeFlag
		require.NoError(t, got.Set(text))
		assert.Equal(t, want, got)
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("no space left") }

func TestLostOutputIsAFailure(t *testing.T) {
	for _, args := range [][]string{{"devices"}, {"devices", "--json"}, {"bench", "--listen", "127.0.0.1:0"}} {
		var stderr strings.Builder
		assert.Equal(t, exitFailed, run(args, fullDisk{}, &stderr))
		assert.Contains(t, stderr.String(), "no space left")
	}
}

package faults

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// isolatedVariable is set in the process that isolate starts.
const isolatedVariable = "SDP_TEST_ISOLATED"

var (
	rdmaAddr = os.Getenv("SDP_TEST_ADDR")
	inGuest  = testkit.InGuest()
	isolated = os.Getenv(isolatedVariable) != ""
)

func TestMain(m *testing.M) {
	agent.Main()
	code := m.Run()
	if code == 0 {
		err := testkit.Poll(testkit.Timeout, func() error { return goleak.Find() })
		if err == nil && !isolated && rdmaAddr != "" {
			err = testkit.Poll(testkit.Timeout, noRDMAObjects)
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, "after the tests:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// on runs test as a subtest for each transport.
func on(t *testing.T, test func(*testing.T, sdp.Transport), transports ...sdp.Transport) {
	for _, tr := range transports {
		t.Run(tr.String(), func(t *testing.T) {
			if onDevice(tr) {
				needRDMA(t)
			}
			test(t, tr)
		})
	}
}

// onFast runs test on shared memory and on RDMA.
func onFast(t *testing.T, test func(*testing.T, sdp.Transport)) {
	on(t, test, sdp.SharedMemory, sdp.RDMA)
}

// onAll includes TCP, where a pass shows that the test expects the right behaviour.
func onAll(t *testing.T, test func(*testing.T, sdp.Transport)) {
	on(t, test, sdp.TCP, sdp.SharedMemory, sdp.RDMA)
}

// together runs subtests at the same time, however few the processors. It is for
// those that mostly wait.
func together[Case any](t *testing.T, cases map[string]Case, test func(*testing.T, Case)) {
	var wg sync.WaitGroup
	for name, c := range cases {
		wg.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
	wg.Wait()
}

func onDevice(tr sdp.Transport) bool { return tr == sdp.RDMA || tr == sdp.Rsocket }

func needRDMA(t *testing.T) {
	if rdmaAddr == "" {
		t.Skip("needs an RDMA device: SDP_TEST_ADDR is not set")
	}
}

func needGuest(t *testing.T) {
	needRDMA(t)
	if !inGuest {
		t.Skip("changes or depends on the machine's set-up: SDP_TEST_GUEST is not set")
	}
}

// notInShortGuestRun skips a test in a guest unless the long forms are wanted.
func notInShortGuestRun(t *testing.T) {
	if inGuest && !testkit.Long() {
		t.Skip("does not finish in good time under emulation: SDP_TEST_LONG is not set")
	}
}

// reduced reports whether the longest loops should be cut down.
func reduced() bool { return testing.Short() || testkit.Race() }

// isolate runs the calling test again in a fresh process, where it can measure
// or damage the process freely. It returns true in that process alone.
func isolate(t *testing.T, options ...agent.Option) bool {
	t.Helper()
	if isolated {
		return true
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	args := []string{"-test.v", "-test.run", pattern, fmt.Sprint("-test.short=", testing.Short())}
	if deadline, ok := t.Deadline(); ok {
		// The child times out before its parent, so that its stacks are the ones printed.
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)/10*9))
	}
	cmd := agent.Self(t, args...)
	cmd.Env = append(cmd.Env, isolatedVariable+"=1")
	for _, option := range options {
		option(t, cmd)
	}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name()+" ")
	for line := range strings.Lines(string(out)) {
		if strings.Contains(line, "_test.go:") {
			t.Log(strings.TrimSpace(line))
		}
	}
	return false
}

// unprivileged starts cmd as an ordinary user, to whom the locked-memory limit
// applies. A process can't drop its own privileges here: each thread would get its
// own credentials, and the kernel accepts RDMA commands only under the credentials
// that opened the device.
func unprivileged(t *testing.T, cmd *exec.Cmd) {
	const nobody = 65534
	if os.Geteuid() != 0 {
		return
	}
	// Go builds the binary in a folder that other users can't read.
	binary, err := os.ReadFile(cmd.Path)
	require.NoError(t, err)
	folder := t.TempDir()
	cmd.Path = filepath.Join(folder, filepath.Base(cmd.Path))
	require.NoError(t, errors.Join(os.WriteFile(cmd.Path, binary, 0o755),
		os.Chmod(cmd.Path, 0o755), os.Chmod(folder, 0o755), os.Chmod(filepath.Dir(folder), 0o755)))
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
}

// unless returns an error if ok is false.
func unless(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// background starts f, and returns a function that waits for its result.
func background(t *testing.T, f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error {
		t.Helper()
		select {
		case err := <-done:
			return err
		case <-time.After(testkit.Timeout):
			require.FailNow(t, "a call never returned", "%s", stacks())
			return nil
		}
	}
}

func stacks() []byte {
	for size := 1 << 20; ; size *= 4 {
		buf := make([]byte, size)
		if n := runtime.Stack(buf, true); n < size {
			return buf[:n]
		}
	}
}

var parked = regexp.MustCompile(`^goroutine \d+ \[(IO wait|select|chan receive)`)

// awaitParked waits until n goroutines sleep with the named function on their stacks.
func awaitParked(t *testing.T, function string, n int) {
	t.Helper()
	testkit.EventuallyNoError(t, func() error {
		found := 0
		for stack := range bytes.SplitSeq(stacks(), []byte("\n\n")) {
			if parked.Match(stack) && bytes.Contains(stack, []byte(function+"(")) {
				found++
			}
		}
		return unless(found >= n, "%d of %d goroutines are asleep in %s", found, n, function)
	})
}

// local returns an endpoint with any free port, on an address that tr can use. RDMA
// comes with TCP unless other fallbacks are named, and its connections must still get RDMA.
func local(tr sdp.Transport, fallbacks ...sdp.Transport) agent.Endpoint {
	host := "127.0.0.1"
	if onDevice(tr) {
		host = rdmaAddr
	}
	if tr == sdp.RDMA && len(fallbacks) == 0 {
		fallbacks = []sdp.Transport{sdp.TCP}
	}
	return agent.Endpoint{
		Network: "tcp", Address: net.JoinHostPort(host, "0"),
		Transports: append([]sdp.Transport{tr}, fallbacks...), DialTimeout: testkit.Timeout,
	}
}

// listen returns a listener, and the endpoint that reaches it.
func listen(t *testing.T, e agent.Endpoint) (*sdp.Listener, agent.Endpoint) {
	t.Helper()
	makeKnown(t, e)
	ln, err := e.Listen()
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	e.Address = ln.Addr().String()
	return ln, e
}

func dial(t *testing.T, e agent.Endpoint) net.Conn {
	t.Helper()
	c, err := e.Dial(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func accept(t *testing.T, ln *sdp.Listener, e agent.Endpoint) net.Conn {
	t.Helper()
	c, err := e.Accept(ln)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

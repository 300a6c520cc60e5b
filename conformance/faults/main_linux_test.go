package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// patience bounds every wait. Only a hang should reach it.
	patience = 90 * time.Second

	// roleVariable tells a copy of the test binary what it was started for.
	roleVariable = "FAULTS_ROLE"
	peerRole     = "peer"
	isolatedRole = "isolated"
)

var (
	rdmaAddr = os.Getenv("SDP_TEST_ADDR")
	inGuest  = os.Getenv("SDP_TEST_GUEST") != ""
	long     = os.Getenv("SDP_TEST_LONG") != ""
)

func TestMain(m *testing.M) {
	role := os.Getenv(roleVariable)
	if role == peerRole {
		runPeer()
	}
	code := m.Run()
	if code == 0 {
		err := await(func() error { return goleak.Find() })
		if err == nil && role == "" && rdmaAddr != "" {
			err = await(noRDMAObjects)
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

func onOurs(t *testing.T, test func(*testing.T, sdp.Transport)) {
	on(t, test, sdp.SharedMemory, sdp.RDMA)
}

// onAll includes TCP, which shows that the test expects the right thing.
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

// need skips the test if err is not nil, or fails it if SDP_TEST_STRICT is set.
func need(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil {
		require.Empty(t, os.Getenv("SDP_TEST_STRICT"), "SDP_TEST_STRICT forbids a skip: needs %s: %v", what, err)
		t.Skipf("needs %s: %v", what, err)
	}
}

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

func notInShortGuestRun(t *testing.T) {
	if inGuest && !long {
		t.Skip("does not finish in good time under emulation: SDP_TEST_LONG is not set")
	}
}

// reduced reports whether the longest loops should be cut down.
func reduced() bool { return testing.Short() || raceDetector() }

func raceDetector() bool {
	info, _ := debug.ReadBuildInfo()
	return info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// self returns a command that runs this binary in a role.
func self(t *testing.T, role string, args ...string) *exec.Cmd {
	binary, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(binary, args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// isolate runs the calling test again in a fresh process, where it can measure
// or damage the process freely. It returns true in that process alone.
func isolate(t *testing.T, options ...func(*testing.T, *exec.Cmd)) bool {
	t.Helper()
	if os.Getenv(roleVariable) == isolatedRole {
		return true
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	args := []string{"-test.v", "-test.run", pattern, fmt.Sprint("-test.short=", testing.Short())}
	if deadline, ok := t.Deadline(); ok {
		// It times out first, so that the stacks shown are its own.
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)/10*9))
	}
	cmd := self(t, isolatedRole, args...)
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

// unprivileged has cmd start as an ordinary user, whom the locked-memory limit
// binds. A process can't make the change itself: its threads would get separate
// credentials, and the kernel takes RDMA commands only under those of the opener.
func unprivileged(t *testing.T, cmd *exec.Cmd) {
	const nobody = 65534
	if os.Geteuid() != 0 {
		return
	}
	// Go builds the binary in a private folder.
	binary, err := os.ReadFile(cmd.Path)
	require.NoError(t, err)
	folder := t.TempDir()
	cmd.Path = filepath.Join(folder, filepath.Base(cmd.Path))
	require.NoError(t, errors.Join(os.WriteFile(cmd.Path, binary, 0o755),
		os.Chmod(cmd.Path, 0o755), os.Chmod(folder, 0o755), os.Chmod(filepath.Dir(folder), 0o755)))
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
}

// await polls check until it returns nil, or returns its last error.
func await(check func() error) error { return awaitFor(patience, check) }

func awaitFor(limit time.Duration, check func() error) error {
	start := time.Now()
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err := check(); err == nil || time.Since(start) > limit {
			return err
		}
		time.Sleep(pause)
	}
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	require.NoError(t, await(check))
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
		case <-time.After(patience):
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
	eventually(t, func() error {
		found := 0
		for stack := range bytes.SplitSeq(stacks(), []byte("\n\n")) {
			if parked.Match(stack) && bytes.Contains(stack, []byte(function+"(")) {
				found++
			}
		}
		return unless(found >= n, "%d of %d goroutines are asleep in %s", found, n, function)
	})
}

// An Endpoint says how to listen or dial. Its connections must get the first of
// its transports, unless Any is set.
type Endpoint struct {
	Network, Address string
	Transports       []sdp.Transport
	Backlog          int
	KeepAlive        time.Duration
	Any              bool
}

// local returns an endpoint with any free port, on an address that tr can use.
func local(tr sdp.Transport, fallbacks ...sdp.Transport) Endpoint {
	host := "127.0.0.1"
	if onDevice(tr) {
		host = rdmaAddr
	}
	return Endpoint{Network: "tcp", Address: net.JoinHostPort(host, "0"), Transports: append([]sdp.Transport{tr}, fallbacks...)}
}

// at returns e with another host.
func (e Endpoint) at(host string) Endpoint {
	_, port, _ := net.SplitHostPort(e.Address)
	e.Address = net.JoinHostPort(host, port)
	return e
}

func (e Endpoint) with(transports ...sdp.Transport) Endpoint {
	e.Transports = transports
	return e
}

func (e Endpoint) listen() (*sdp.Listener, error) {
	config := sdp.ListenConfig{Transports: e.Transports, Backlog: e.Backlog, KeepAlive: e.KeepAlive}
	ln, err := config.Listen(context.Background(), e.Network, e.Address)
	if err != nil {
		return nil, err
	}
	if err := ln.(*sdp.Listener).TransportErr(e.Transports[0]); err != nil && !e.Any {
		ln.Close()
		return nil, err
	}
	return ln.(*sdp.Listener), nil
}

func (e Endpoint) dialer() *sdp.Dialer {
	return &sdp.Dialer{Transports: e.Transports, KeepAlive: e.KeepAlive, Timeout: patience}
}

func (e Endpoint) dial(ctx context.Context) (net.Conn, error) {
	return e.checked(e.dialer().DialContext(ctx, e.Network, e.Address))
}

func (e Endpoint) accept(ln *sdp.Listener) (net.Conn, error) {
	if err := ln.SetDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	return e.checked(ln.Accept())
}

func (e Endpoint) checked(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	if got := sdp.TransportOf(c); got != e.Transports[0] && !e.Any {
		c.Close()
		return nil, fmt.Errorf("got %v, want %v; fallbacks so far: %v", got, e.Transports[0], sdp.ReadStats().Fallbacks)
	}
	return c, nil
}

// listen returns a listener, and the endpoint that reaches it.
func listen(t *testing.T, e Endpoint) (*sdp.Listener, Endpoint) {
	t.Helper()
	ln, err := e.listen()
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	e.Address = ln.Addr().String()
	return ln, e
}

func dial(t *testing.T, e Endpoint) net.Conn {
	t.Helper()
	c, err := e.dial(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func accept(t *testing.T, ln *sdp.Listener, e Endpoint) net.Conn {
	t.Helper()
	c, err := e.accept(ln)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

package agent

import (
	"bytes"
	"errors"
	"net/rpc"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// Self returns a command that runs the test binary again, and is killed if this
// process dies.
func Self(t testing.TB, args ...string) *exec.Cmd {
	binary, err := os.Executable()
	must(t, err)
	cmd := exec.Command(binary, args...)
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// An Option changes a command before it starts.
type Option func(*testing.T, *exec.Cmd)

// WithEnv adds variables, each of the form "NAME=value", to the environment.
func WithEnv(variables ...string) Option {
	return func(_ *testing.T, cmd *exec.Cmd) { cmd.Env = append(cmd.Env, variables...) }
}

// A Process is an agent that is a child of the test's process.
type Process struct {
	*Client
	PID  int
	t    *testing.T
	cmd  *exec.Cmd
	wait func() error
}

var crashed = regexp.MustCompile("DATA RACE|panic|fatal error|SIG[A-Z]+:")

// Start starts an agent that lasts until the test ends. The test fails if the
// agent crashes or reports a data race.
func Start(t *testing.T, options ...Option) *Process {
	t.Helper()
	cmd := Self(t)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = append(cmd.Env, variable+"="+stdio), &stderr
	for _, option := range options {
		option(t, cmd)
	}
	stdin, err1 := cmd.StdinPipe()
	stdout, err2 := cmd.StdoutPipe()
	must(t, errors.Join(err1, err2))
	must(t, cmd.Start())
	p := &Process{&Client{rpc.NewClient(pipes{stdout, stdin})}, cmd.Process.Pid, t, cmd, sync.OnceValue(cmd.Wait)}

	t.Cleanup(func() {
		_ = p.rpc.Close()
		_ = cmd.Process.Kill() // It may have ended already.
		_ = p.awaitExit()
		if crashed.Match(stderr.Bytes()) {
			t.Error("the agent crashed, or found a data race")
		}
		if t.Failed() && stderr.Len() > 0 {
			t.Logf("the agent said: %s", &stderr)
		}
	})
	return p
}

func (p *Process) awaitExit() error {
	p.t.Helper()
	exited := make(chan error, 1)
	go func() { exited <- p.wait() }()
	select {
	case err := <-exited:
		return err
	case <-time.After(testkit.Timeout):
		p.t.Fatalf("the agent has not exited after %v", testkit.Timeout)
		return nil
	}
}

// Kill kills the agent, which must still be alive, and waits until it is gone.
func (p *Process) Kill() {
	p.t.Helper()
	must(p.t, p.cmd.Process.Kill())
	if err := p.awaitExit(); err == nil || err.Error() != "signal: killed" {
		p.t.Fatalf("the agent ended before it was killed: %v", err)
	}
}

// SendAndExit has the agent send n bytes on its latest connection, with Exit or
// CloseAndExit to follow. It waits until the agent is gone.
func (p *Process) SendAndExit(n int64, then Sequel) {
	p.t.Helper()
	if reply, err := Send.Start(p, Transfer{Bytes: n, Then: then}).await(p.t); err == nil {
		p.t.Fatalf("the agent did not exit: %s", reply.Err)
	}
	must(p.t, p.awaitExit())
}

// Stop sends SIGSTOP, and waits until the agent has stopped.
func (p *Process) Stop() {
	p.t.Helper()
	must(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	testkit.Eventually(p.t, "the agent to stop", func() bool {
		var info unix.Siginfo
		return unix.Waitid(unix.P_PID, p.PID, &info, unix.WSTOPPED|unix.WNOHANG, nil) == nil && info.Signo != 0
	})
}

// Resume undoes Stop.
func (p *Process) Resume() {
	p.t.Helper()
	must(p.t, p.cmd.Process.Signal(syscall.SIGCONT))
}

package interop

import (
	"bytes"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const launcherPort = "7000"

// A Launcher runs programs in its guest for the test in the other, over TCP.
type Launcher struct{ running sync.Map }

type child struct {
	cmd *exec.Cmd
	out bytes.Buffer
}

// An Outcome is how a program ended.
type Outcome struct {
	Status int
	Output string
}

// A Signal is one for a program that the launcher started.
type Signal struct {
	PID    int
	Number syscall.Signal
}

func serveLauncher() error {
	ln, err := net.Listen("tcp", net.JoinHostPort(os.Getenv("SDP_TEST_ADDR"), launcherPort))
	if err != nil {
		return err
	}
	if err := rpc.Register(new(Launcher)); err != nil {
		return err
	}
	for {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		rpc.ServeConn(c)
	}
}

func (l *Launcher) Start(args []string, pid *int) error {
	c := &child{cmd: exec.Command(args[0], args[1:]...)}
	c.cmd.Stdout, c.cmd.Stderr = &c.out, &c.out
	if err := c.cmd.Start(); err != nil {
		return err
	}
	*pid = c.cmd.Process.Pid
	l.running.Store(*pid, c)
	return nil
}

func (l *Launcher) Signal(s Signal, sent *bool) error {
	if c, ok := l.running.Load(s.PID); ok {
		*sent = c.(*child).cmd.Process.Signal(s.Number) == nil
	}
	return nil
}

// Wait kills a program that doesn't end, whose status is then -1.
func (l *Launcher) Wait(pid int, outcome *Outcome) error {
	value, ok := l.running.LoadAndDelete(pid)
	if !ok {
		return syscall.ECHILD
	}
	c := value.(*child)
	defer time.AfterFunc(2*patience, func() { _ = c.cmd.Process.Kill() }).Stop()
	_ = c.cmd.Wait() // the status says it
	*outcome = Outcome{c.cmd.ProcessState.ExitCode(), c.out.String()}
	return nil
}

// A guest is the other one.
type guest struct{ launcher *rpc.Client }

func dialLauncher(t *testing.T) (g guest) {
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		var err error
		g.launcher, err = rpc.Dial("tcp", net.JoinHostPort(os.Getenv("SDP_TEST_PEER"), launcherPort))
		assert.NoError(c, err)
	}, patience, 100*time.Millisecond)
	t.Cleanup(func() { _ = g.launcher.Close() })
	return g
}

type program struct {
	guest
	t   *testing.T
	pid int
}

func (g guest) start(t *testing.T, args ...string) program {
	p := program{guest: g, t: t}
	require.NoError(t, g.launcher.Call("Launcher.Start", args, &p.pid))
	t.Cleanup(func() {
		if p.signal(syscall.SIGKILL) {
			t.Logf("%v was left: %+v", args, p.wait())
		}
	})
	return p
}

func (p program) signal(number syscall.Signal) (sent bool) {
	require.NoError(p.t, p.launcher.Call("Launcher.Signal", Signal{p.pid, number}, &sent))
	return sent
}

func (p program) wait() (outcome Outcome) {
	require.NoError(p.t, p.launcher.Call("Launcher.Wait", p.pid, &outcome))
	return outcome
}

func (p program) succeed() string {
	p.t.Helper()
	outcome := p.wait()
	require.Zero(p.t, outcome.Status, outcome.Output)
	return outcome.Output
}

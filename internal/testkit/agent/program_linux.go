package agent

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// Run runs a command line to its end, and returns its standard output.
var Run = Define("Run", Output)

// Output is what Run does in the agent. It splits the command line at spaces.
func Output(commandLine string) (string, error) {
	var stderr bytes.Buffer
	words := strings.Fields(commandLine)
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s%s", commandLine, err, stdout, &stderr)
	}
	return string(stdout), nil
}

// Quit makes the agent exit with status 0, so it never replies.
var Quit = DefineAction("Quit", func(None) error {
	syscall.Exit(0)
	return nil
})

// An Ending is how a program ended, with its standard output and standard error.
type Ending struct {
	Status syscall.WaitStatus
	Output string
}

// A Signal is a signal for one of the agent's programs.
type Signal struct {
	Program ID
	Number  syscall.Signal
}

type child struct {
	cmd  *exec.Cmd
	wait func() Ending
}

var (
	children table[child]

	spawn = Define("Spawn", func(args []string) (ID, error) {
		var output bytes.Buffer
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Stdout, cmd.Stderr = &output, &output
		return children.add(child{cmd, sync.OnceValue(func() Ending {
			_ = cmd.Wait() // The status says what went wrong.
			return Ending{cmd.ProcessState.Sys().(syscall.WaitStatus), output.String()}
		})}), cmd.Start()
	})
	signal = DefineAction("Signal", func(s Signal) error { return children.get(s.Program).cmd.Process.Signal(s.Number) })
	wait   = Define("Wait", func(id ID) (Ending, error) { return children.get(id).wait(), nil })
)

// A Program is a child of an agent.
type Program struct {
	Ended  bool // Wait has returned.
	parent *Client
	id     ID
}

// Spawn has the agent start a program, which is killed if it outlasts the test.
func (c *Client) Spawn(t testing.TB, args ...string) *Program {
	t.Helper()
	p := &Program{parent: c, id: spawn.Call(t, c, args)}
	t.Cleanup(func() {
		if !p.Ended {
			p.Signal(t, syscall.SIGKILL)
			t.Logf("%v was left running: %+v", args, p.Wait(t))
		}
	})
	return p
}

// Signal sends the program a signal.
func (p *Program) Signal(t testing.TB, number syscall.Signal) {
	t.Helper()
	signal.Call(t, p.parent, Signal{p.id, number})
}

// Wait waits for the program to end.
func (p *Program) Wait(t testing.TB) Ending {
	t.Helper()
	ending := wait.Call(t, p.parent, p.id)
	p.Ended = true
	return ending
}

// Succeed waits for the program to exit with status 0, and returns its output.
func (p *Program) Succeed(t testing.TB) string {
	t.Helper()
	ending := p.Wait(t)
	if ending.Status != 0 {
		t.Fatalf("the program ended with the wait status %#x: %s", uint32(ending.Status), ending.Output)
	}
	return ending.Output
}

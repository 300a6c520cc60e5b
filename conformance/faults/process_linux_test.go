package faults

import (
	"bytes"
	"encoding/binary"
	"net/rpc"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp"
)

const none = None(false)

// A process is the test's handle on a Peer.
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	client *rpc.Client
	ledger *os.File
	wait   func() error
}

func spawn(t *testing.T, env ...string) *process {
	t.Helper()
	return launch(t, func(_ *testing.T, cmd *exec.Cmd) { cmd.Env = append(cmd.Env, env...) })
}

// launch is spawn with options, which are of the kind that isolate takes.
func launch(t *testing.T, options ...func(*testing.T, *exec.Cmd)) *process {
	t.Helper()
	cmd := self(t, peerRole)
	for _, option := range options {
		option(t, cmd)
	}
	fd, err := unix.MemfdCreate("ledger", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	p := &process{t: t, cmd: cmd, ledger: os.NewFile(uintptr(fd), "ledger")}
	var stderr bytes.Buffer
	p.cmd.Stderr, p.cmd.ExtraFiles = &stderr, []*os.File{p.ledger}
	stdin, err := p.cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := p.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	p.client, p.wait = rpc.NewClient(pipes{stdout, stdin}), sync.OnceValue(p.cmd.Wait)

	t.Cleanup(func() {
		if t.Failed() && inGuest {
			t.Log(kernelState())
		}
		p.client.Close()
		_ = p.cmd.Process.Kill()
		_ = background(t, p.wait)()
		p.ledger.Close()
		assert.NotRegexp(t, "DATA RACE|panic|fatal error|SIG[A-Z]+:", stderr.String(), "the peer")
		if t.Failed() && stderr.Len() > 0 {
			t.Logf("the peer said: %s", &stderr)
		}
	})
	return p
}

// kernelState returns the end of the kernel's log, with the stacks of the tasks
// that it is holding up. They tell a fault of the driver's from one of ours.
func kernelState() string {
	_ = os.WriteFile("/proc/sysrq-trigger", []byte("w"), 0) // the log is of use even without them
	buf := make([]byte, 32<<10)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buf)
	if err != nil {
		return "reading the kernel's log: " + err.Error()
	}
	log := string(buf[:n])
	return log[max(strings.Index(log, "Run /init"), 0):]
}

// start begins a call of one of Peer's methods.
func start[A, R any](p *process, method string, argument A, result *R) (wait func() error) {
	return background(p.t, func() error { return p.client.Call("Peer."+method, argument, result) })
}

func ask[R, A any](p *process, method string, argument A) (result R) {
	p.t.Helper()
	require.NoError(p.t, start(p, method, argument, &result)(), "the peer's %s", method)
	return result
}

func tell[A any](p *process, method string, argument A) {
	p.t.Helper()
	ask[None](p, method, argument)
}

// listen returns the endpoint that reaches the peer's new listener.
func (p *process) listen(e Endpoint) Endpoint {
	p.t.Helper()
	e.Address = ask[string](p, "Listen", e)
	return e
}

func (p *process) echo(e Endpoint) Endpoint {
	p.t.Helper()
	e = p.listen(e)
	tell(p, "Echo", none)
	return e
}

// connect returns a connection that the peer has accepted.
func (p *process) connect(tr sdp.Transport) *flow {
	p.t.Helper()
	return p.connectAs("listener", local(tr))
}

// connectAs returns a connection of which the peer is the listener or the dialler.
func (p *process) connectAs(role string, e Endpoint) *flow {
	p.t.Helper()
	if role == "dialler" {
		ln, e := listen(p.t, e)
		tell(p, "Dial", e)
		return newFlow(accept(p.t, ln, e))
	}
	c := dial(p.t, p.listen(e))
	tell(p, "Accept", none)
	return newFlow(c)
}

// converse sends n bytes to the peer's end of f, and then has as many sent back.
func (p *process) converse(f *flow, n int64) {
	p.t.Helper()
	received := start(p, "Receive", n, new(None))
	require.NoError(p.t, f.send(n))
	require.NoError(p.t, received())
	sent := start(p, "Send", n, new(None))
	require.NoError(p.t, f.receive(n))
	require.NoError(p.t, sent())
}

func (p *process) usage() Usage {
	p.t.Helper()
	return ask[Usage](p, "Usage", none)
}

// flooded returns how many bytes the peer's Flood is known to have written.
func (p *process) flooded() int64 {
	var count [8]byte
	_, err := p.ledger.ReadAt(count[:], 0)
	require.NoError(p.t, err)
	return int64(binary.NativeEndian.Uint64(count[:]))
}

// kill, exit and stop return once the peer is gone or has stopped.
func (p *process) kill() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Kill())
	require.EqualError(p.t, background(p.t, p.wait)(), "signal: killed")
}

func (p *process) exit(f Farewell) {
	p.t.Helper()
	err := start(p, "Exit", f, new(None))()
	require.NotErrorAs(p.t, err, new(rpc.ServerError))
	require.NoError(p.t, background(p.t, p.wait)())
}

func (p *process) stop() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	eventually(p.t, func() error {
		var info unix.Siginfo
		err := unix.Waitid(unix.P_PID, p.cmd.Process.Pid, &info, unix.WSTOPPED|unix.WNOHANG, nil)
		return unless(err == nil && info.Signo != 0, "the peer has not stopped (%v)", err)
	})
}

func (p *process) resume() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGCONT))
}

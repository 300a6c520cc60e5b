package faults

import (
	"context"
	"encoding/binary"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// sharedFD is a file that an agent shares with the test. What the agent records
// there can be read after its death, and without waking it.
const sharedFD = 3

// A process is an agent, with shorthands for the commands that these tests use
// most. They act on its latest listener or connection, and must succeed.
type process struct {
	*agent.Process
	t      *testing.T
	shared *os.File

	watched  bool
	troubled bool // The test expects moves or failed proofs.
}

func spawn(t *testing.T, options ...agent.Option) *process {
	t.Helper()
	fd, err := unix.MemfdCreate("shared", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	shared := os.NewFile(uintptr(fd), "shared")
	t.Cleanup(func() { shared.Close() })
	p := agent.Start(t, append(options, func(_ *testing.T, cmd *exec.Cmd) { cmd.ExtraFiles = []*os.File{shared} })...)
	t.Cleanup(func() {
		if t.Failed() && inGuest {
			t.Log(kernelState())
		}
	})
	return &process{Process: p, t: t, shared: shared}
}

// kernelState returns the end of the kernel's log, with the stacks of its blocked
// tasks. They show whether a failure is the driver's or the library's.
func kernelState() string {
	_ = os.WriteFile("/proc/sysrq-trigger", []byte("w"), 0) // The log is of use even without the stacks.
	buf := make([]byte, 32<<10)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buf)
	if err != nil {
		return "reading the kernel's log: " + err.Error()
	}
	log := string(buf[:n])
	return log[max(strings.Index(log, "Run /init"), 0):]
}

func (p *process) accept()            { agent.Accept.Call(p.t, p, agent.Latest) }
func (p *process) send(n int64)       { agent.Send.Call(p.t, p, agent.Transfer{Bytes: n}) }
func (p *process) receive(n int64)    { agent.Receive.Call(p.t, p, agent.Transfer{Bytes: n}) }
func (p *process) exchange(n int64)   { agent.Exchange.Call(p.t, p, agent.Transfer{Bytes: n}) }
func (p *process) fill() int64        { return agent.Fill.Call(p.t, p, agent.Latest) }
func (p *process) drain() int64       { return agent.Drain.Call(p.t, p, agent.Latest) }
func (p *process) usage() agent.Usage { return agent.Measure.Call(p.t, p, agent.None{}) }

func (p *process) dial(e agent.Endpoint) {
	p.t.Helper()
	p.makeKnown(e)
	p.watch(e)
	agent.Dial.Call(p.t, p, e)
}

// listen returns the endpoint that reaches the agent's new listener.
func (p *process) listen(e agent.Endpoint) agent.Endpoint {
	p.t.Helper()
	makeKnown(p.t, e)
	p.watch(e)
	e.Address = agent.Listen.Call(p.t, p, e).Address
	return e
}

// serve is listen, followed by a command that serves the listener.
func (p *process) serve(e agent.Endpoint, server agent.Command[agent.ID, agent.None]) agent.Endpoint {
	p.t.Helper()
	e = p.listen(e)
	server.Call(p.t, p, agent.Latest)
	return e
}

func (p *process) echo(e agent.Endpoint) agent.Endpoint { return p.serve(e, agent.Echo) }

// connect returns a connection that the agent has accepted.
func (p *process) connect(e agent.Endpoint) *agent.Flow {
	p.t.Helper()
	return p.connectAs("listener", e)
}

// connectAs returns a connection of which the agent is the "listener" or the "dialler".
func (p *process) connectAs(role string, e agent.Endpoint) *agent.Flow {
	p.t.Helper()
	if role == "dialler" {
		ln, e := listen(p.t, e)
		p.dial(e)
		return agent.NewFlow(accept(p.t, ln, e))
	}
	c := dial(p.t, p.listen(e))
	p.accept()
	return agent.NewFlow(c)
}

// sendEachWay sends n bytes to the agent's end of f, and then has as many sent back.
func (p *process) sendEachWay(f *agent.Flow, n int64) {
	p.t.Helper()
	receiving := agent.Receive.Start(p, agent.Transfer{Bytes: n})
	require.NoError(p.t, f.Send(n))
	receiving.Wait(p.t)
	sending := agent.Send.Start(p, agent.Transfer{Bytes: n})
	require.NoError(p.t, f.Receive(n))
	sending.Wait(p.t)
}

// Dials is a number of dials to one endpoint.
type Dials struct {
	Endpoint agent.Endpoint
	N        int
}

// startDials starts dials whose connections stay open and send nothing.
var startDials = agent.DefineAction("StartDials", func(d Dials) error {
	for range d.N {
		go func() {
			if c, err := d.Endpoint.Dial(context.Background()); err == nil {
				_, _ = io.Copy(io.Discard, c)
			}
		}()
	}
	return nil
})

// startFlood starts to write without end, and records its count in the shared file.
var startFlood = agent.DefineAction("StartFlood", func(id agent.ID) error {
	f, shared := agent.FlowOf(id), os.NewFile(sharedFD, "shared")
	go func() {
		for f.Send(5000) == nil {
			if _, err := shared.WriteAt(binary.NativeEndian.AppendUint64(nil, uint64(f.Sent())), 0); err != nil {
				panic(err)
			}
		}
	}()
	return nil
})

// flooded returns how many bytes startFlood is known to have written.
func (p *process) flooded() int64 {
	var count [8]byte
	_, err := p.shared.ReadAt(count[:], 0)
	require.NoError(p.t, err)
	return int64(binary.NativeEndian.Uint64(count[:]))
}

package twohosts

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
)

// The addresses that the runner gives the guests.
var (
	a4, a6 = guests.A4, guests.A6
	b4, b6 = guests.B4, guests.B6
)

// A pair is two running guests. Servers run on a, and their clients on b.
type pair struct {
	a, b *guest
	stop func() // shuts them down, if they still run

	addresses atomic.Int32 // how many have been handed out
}

type guest struct {
	*guests.Guest
	device  string   // the kind: rxe or siw
	wrapper []string // for every agent
}

// boot starts two guests, with further options for the runner.
func boot(t *testing.T, options ...string) *pair {
	p := guests.Boot(t, options...)
	return &pair{a: &guest{Guest: p.A, device: "rxe"}, b: &guest{Guest: p.B, device: "rxe"}, stop: p.Stop}
}

// A process is an agent that a guest's first agent has started.
type process struct {
	*agent.Client
	program *agent.Program
	output  string // what it printed, once it has ended
}

// spawn starts an agent that lasts as long as the test, under a wrapper program if
// one is given. A new agent knows nothing yet about the other host.
func (g *guest) spawn(t *testing.T, wrapper ...string) *process {
	client, command := g.Prepare(t)
	p := &process{Client: client, program: g.Spawn(t, slices.Concat(g.wrapper, wrapper, command)...)}
	t.Cleanup(func() {
		switch {
		case p.program.Ended:
		case t.Failed():
			p.program.Signal(t, syscall.SIGQUIT) // This makes it print its stacks.
			p.wait(t)
		default:
			p.kill(t)
		}
	})
	return p
}

func (p *process) kill(t *testing.T) {
	t.Helper()
	p.program.Signal(t, syscall.SIGKILL)
	require.Equal(t, syscall.SIGKILL, p.wait(t).Signal(), "the agent had ended by itself")
}

// wait waits for the agent to end, and logs what it printed.
func (p *process) wait(t *testing.T) syscall.WaitStatus {
	t.Helper()
	ending := p.program.Wait(t)
	if p.output = ending.Output; p.output != "" {
		t.Logf("an agent said: %s", p.output)
	}
	return ending.Status
}

// emulate puts netem on both ends of the wire until the test ends. Call it while
// the wire is quiet: the interface refuses packets for a moment, and Soft-RoCE
// fails a queue pair whose packet is refused.
func (p *pair) emulate(t *testing.T) {
	for _, g := range []*guest{p.b, p.a} {
		g.Run(t, "tc qdisc add dev eth0 root netem limit 100000")
		t.Cleanup(func() { g.Run(t, "tc qdisc del dev eth0 root") })
	}
}

// lose has netem drop a share of the packets in each direction. It starts with
// those that b sends, and returns when it did so.
func (p *pair) lose(t *testing.T, percent int) agent.Span {
	command := fmt.Sprintf("tc qdisc change dev eth0 root netem limit 100000 loss %d%%", percent)
	began := p.b.Run(t, command).Span
	p.a.Run(t, command)
	return began
}

// A queue counts the packets that a guest has tried to send since emulate.
type queue struct {
	Kind           string
	Packets, Drops int
}

func (g *guest) queue(t *testing.T) queue {
	queues := guests.Query[queue](t, g.Guest, "tc -s -j qdisc show dev eth0")
	require.Len(t, queues, 1)
	require.Equal(t, "netem", queues[0].Kind)
	return queues[0]
}

// removeDevice deletes the RDMA device until restore is called or the test ends.
func (g *guest) removeDevice(t *testing.T) (restore func()) {
	t.Logf("deleting the device took %v", g.Run(t, "rdma link del "+g.device+"0").Took())
	gone := true
	restore = func() {
		if gone {
			gone = false
			g.Run(t, "rdma link add "+g.device+"0 type "+g.device+" netdev eth0")
			g.Run(t, "chmod -R a+rw /dev/infiniband")
		}
	}
	t.Cleanup(restore)
	return restore
}

// resources counts the objects of a kind, such as "qp" or "cm_id", that
// belong to programs, not the kernel.
func (g *guest) resources(t *testing.T, kind string) (n int) {
	for _, r := range guests.Query[struct{ PID int }](t, g.Guest, "rdma -j res show "+kind) {
		if r.PID != 0 {
			n++
		}
	}
	return n
}

func (g *guest) requireNoRNR(t *testing.T) {
	if g.device == "siw" {
		return // iWARP has no such counter, since it ends the connection.
	}
	devices := guests.Query[map[string]json.RawMessage](t, g.Guest, "rdma -j statistic show link rxe0/1")
	require.Len(t, devices, 1)
	require.Regexp(t, "^[1-9]", string(devices[0]["sent_pkts"]), "the device has counted no traffic")
	for _, counter := range []string{"rcvd_rnr_err", "send_rnr_err", "retry_rnr_exceeded_err"} {
		require.Equal(t, "0", string(devices[0][counter]), counter)
	}
	t.Logf("%s packets sent, and no receiver-not-ready error", devices[0]["sent_pkts"])
}

package twohosts

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// The addresses that the runner gives the guests.
var (
	a4, a6 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	b4, b6 = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::2")
)

// A pair is two running guests. Servers run on a, and their clients on b.
type pair struct {
	a, b *guest
	stop func() // shuts them down, if they still run

	addresses, tables atomic.Int32 // how many have been handed out
}

// A guest is reached through its first agent, which runs as root and uses no RDMA.
type guest struct {
	*agent.Client
	ctx   context.Context // ends with the guests
	share string
}

// boot starts two guests, with further options for the runner.
func boot(t *testing.T, options ...string) *pair {
	if os.Getenv("SDP_TEST_PAIR") != "1" {
		t.Skip("set SDP_TEST_PAIR=1 to boot two Soft-RoCE guests")
	}
	ctx, ended := context.WithCancel(context.Background())
	t.Cleanup(ended)
	share := t.TempDir()
	require.NoError(t, os.Chmod(share, 0o755))

	p := &pair{a: &guest{ctx: ctx, share: share}, b: &guest{ctx: ctx, share: share}}
	args := slices.Concat(options, []string{"--share", share, "--memory", "1G", "--timeout", "1800", "--pair"})
	for _, g := range []*guest{p.a, p.b} {
		var command []string
		g.Client, command = g.prepare(t)
		args = append(args, agent.ShellQuote(command...))
	}

	runner := exec.Command("../guest/run", args...)
	runner.Stdout, runner.Stderr = t.Output(), t.Output()
	runner.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	runner.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { // These tests are of the default settings.
		return strings.HasPrefix(v, "SDP_") && !strings.HasPrefix(v, "SDP_LOG=")
	})
	require.NoError(t, runner.Start())
	var failure error
	go func() {
		failure = runner.Wait()
		ended()
	}()
	p.stop = func() {
		agent.Quit.Start(p.b, agent.None{})
		defer time.AfterFunc(testkit.Timeout, func() { _ = runner.Process.Signal(syscall.SIGTERM) }).Stop()
		<-ctx.Done()
		require.NoError(t, failure, "the guest runner")
	}
	t.Cleanup(p.stop)

	for _, g := range []*guest{p.a, p.b} {
		require.NoError(t, g.AwaitReady(), "booting the guests")
	}
	return p
}

// A process is an agent that a guest's first agent has started.
type process struct {
	*agent.Client
	program *agent.Program
	output  string // what it printed, once it has ended
}

// prepare makes an agent's mailbox, and returns the command that starts the agent.
func (g *guest) prepare(t *testing.T) (*agent.Client, []string) {
	folder, err := os.MkdirTemp(g.share, "agent")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(folder, 0o777))
	return agent.Connect(g.ctx, t, folder), agent.CommandLine(t, folder)
}

// spawn starts an agent that lasts as long as the test, under a wrapper program if
// one is given. A new agent knows nothing yet about the other host.
func (g *guest) spawn(t *testing.T, wrapper ...string) *process {
	client, command := g.prepare(t)
	p := &process{Client: client, program: g.Spawn(t, slices.Concat(wrapper, command)...)}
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

// run runs a command whose words have no spaces in them. The reply's value is its
// standard output.
func (g *guest) run(t *testing.T, command string) agent.Reply[string] {
	t.Helper()
	return agent.Run.Start(g, command).Wait(t)
}

// query runs a command that prints a JSON list.
func query[T any](t *testing.T, g *guest, command string) (list []T) {
	t.Helper()
	out := g.run(t, command).Value
	require.NoError(t, json.Unmarshal([]byte(out), &list), "%s printed %s", command, out)
	return list
}

// emulate puts netem on both ends of the wire until the test ends. Call it while
// the wire is quiet: the interface refuses packets for a moment, and Soft-RoCE
// fails a queue pair whose packet is refused.
func (p *pair) emulate(t *testing.T) {
	for _, g := range []*guest{p.b, p.a} {
		g.run(t, "tc qdisc add dev eth0 root netem limit 100000")
		t.Cleanup(func() { g.run(t, "tc qdisc del dev eth0 root") })
	}
}

// lose has netem drop a share of the packets in each direction. It starts with
// those that b sends, and returns when it did so.
func (p *pair) lose(t *testing.T, percent int) agent.Span {
	command := fmt.Sprintf("tc qdisc change dev eth0 root netem limit 100000 loss %d%%", percent)
	began := p.b.run(t, command).Span
	p.a.run(t, command)
	return began
}

// A queue counts the packets that a guest has tried to send since emulate.
type queue struct {
	Kind           string
	Packets, Drops int
}

func (g *guest) queue(t *testing.T) queue {
	queues := query[queue](t, g, "tc -s -j qdisc show dev eth0")
	require.Len(t, queues, 1)
	require.Equal(t, "netem", queues[0].Kind)
	return queues[0]
}

// removeDevice deletes the RDMA device until restore is called or the test ends.
func (g *guest) removeDevice(t *testing.T) (restore func()) {
	t.Logf("deleting the device took %v", g.run(t, "rdma link del rxe0").Took())
	gone := true
	restore = func() {
		if gone {
			gone = false
			g.run(t, "rdma link add rxe0 type rxe netdev eth0")
			g.run(t, "chmod -R a+rw /dev/infiniband")
		}
	}
	t.Cleanup(restore)
	return restore
}

// resources counts the objects of a kind, such as "qp" or "cm_id", that
// belong to programs, not the kernel.
func (g *guest) resources(t *testing.T, kind string) (n int) {
	for _, r := range query[struct{ PID int }](t, g, "rdma -j res show "+kind) {
		if r.PID != 0 {
			n++
		}
	}
	return n
}

func (g *guest) requireNoRNR(t *testing.T) {
	devices := query[map[string]json.RawMessage](t, g, "rdma -j statistic show link rxe0/1")
	require.Len(t, devices, 1)
	require.Regexp(t, "^[1-9]", string(devices[0]["sent_pkts"]), "the device has counted no traffic")
	for _, counter := range []string{"rcvd_rnr_err", "send_rnr_err", "retry_rnr_exceeded_err"} {
		require.Equal(t, "0", string(devices[0][counter]), counter)
	}
	t.Logf("%s packets sent, and no receiver-not-ready error", devices[0]["sent_pkts"])
}

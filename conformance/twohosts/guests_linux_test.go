package twohosts

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"net/rpc"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience bounds every wait. Only a failing test uses it up.
const patience = 3 * time.Minute

// The addresses that the runner gives the guests.
var (
	a4, a6 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	b4, b6 = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::2")
)

// A pair is two running guests. Servers run on a, and their clients on b.
type pair struct {
	a, b *guest
	stop func() // shuts them down, if they still run
}

// A guest is reached through its first agent, which is root and uses no RDMA.
type guest struct {
	*process
	ctx           context.Context // ends with the guests
	share, binary string
	anyStuck      *atomic.Bool // an order to either guest has had no reply
}

// boot starts two guests, with further options for the runner.
func boot(t *testing.T, options ...string) *pair {
	if os.Getenv("SDP_TEST_PAIR") != "1" {
		t.Skip("set SDP_TEST_PAIR=1 to boot two Soft-RoCE guests")
	}
	binary, err := os.Executable()
	require.NoError(t, err)
	ctx, ended := context.WithCancel(context.Background())
	t.Cleanup(ended)
	share := t.TempDir()
	require.NoError(t, os.Chmod(share, 0o755))

	a := guest{ctx: ctx, share: share, binary: binary, anyStuck: new(atomic.Bool)}
	p := &pair{a: new(a), b: new(a)}
	args := slices.Concat(options, []string{"--share", share, "--memory", "1G", "--timeout", "1800", "--pair"})
	for _, g := range []*guest{p.a, p.b} {
		var command []string
		g.process, command = g.prepare(t)
		for i, word := range command {
			command[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
		args = append(args, strings.Join(command, " "))
	}

	runner := exec.Command("../guest/run", args...)
	runner.Stdout, runner.Stderr = t.Output(), t.Output()
	runner.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	runner.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { // the tests are of the default settings
		return strings.HasPrefix(v, "SDP_") && !strings.HasPrefix(v, "SDP_LOG=")
	})
	require.NoError(t, runner.Start())
	var failure error
	go func() {
		failure = runner.Wait()
		ended()
	}()
	p.stop = func() {
		p.b.client.Go("Agent.Exit", struct{}{}, new(struct{}), nil)
		defer time.AfterFunc(patience, func() { _ = runner.Process.Signal(syscall.SIGTERM) }).Stop()
		<-ctx.Done()
		require.NoError(t, failure, "the guest runner")
	}
	t.Cleanup(p.stop)

	// The first boot on a machine installs and unpacks a kernel, so it has no limit but the runner's.
	for _, g := range []*guest{p.a, p.b} {
		require.NoError(t, g.client.Call("Agent.Identify", struct{}{}, new(Identity)), "booting the guests")
	}
	return p
}

// A process is the tests' handle on an agent.
type process struct {
	client *rpc.Client
	parent *process
	child  int // its number with the parent
	ended  bool
	stuck  *atomic.Bool
}

// prepare makes an agent's mailbox, and returns the command that starts it.
func (g *guest) prepare(t *testing.T) (*process, []string) {
	folder, err := os.MkdirTemp(g.share, "agent")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(folder, 0o777))
	p := &process{client: rpc.NewClient(newMailbox(g.ctx, folder, "reply", "order")), stuck: g.anyStuck}
	t.Cleanup(func() { _ = p.client.Close() })
	return p, []string{"env", mailboxVariable + "=" + folder, g.binary}
}

// spawn starts an agent that lasts as long as the test, under a wrapper if any.
// Being new, it remembers nothing of the other host.
func (g *guest) spawn(t *testing.T, wrapper ...string) *process {
	p, command := g.prepare(t)
	p.parent, p.child = g.process, call[int](t, g.process, "Spawn", slices.Concat(wrapper, command))
	t.Cleanup(func() {
		switch {
		case p.ended:
		case t.Failed() && p.stuck.Load():
			call[struct{}](t, p.parent, "Signal", SignalOrder{p.child, syscall.SIGQUIT}) // which prints its stacks
			p.wait(t)
		default:
			p.kill(t)
		}
	})
	return p
}

func (p *process) kill(t *testing.T) {
	t.Helper()
	call[struct{}](t, p.parent, "Signal", SignalOrder{p.child, syscall.SIGKILL})
	require.Equal(t, syscall.SIGKILL, p.wait(t).Signal(), "the agent had ended by itself")
}

func (p *process) wait(t *testing.T) syscall.WaitStatus {
	t.Helper()
	p.ended = true
	return call[syscall.WaitStatus](t, p.parent, "Wait", p.child)
}

// A pending is an order whose reply may not have come yet.
type pending[R any] struct {
	to   *process
	call *rpc.Call
}

func begin[R, O any](p *process, method string, order O) pending[R] {
	return pending[R]{p, p.client.Go("Agent."+method, order, new(R), nil)}
}

func (p pending[R]) done() bool { return len(p.call.Done) > 0 }

func (p pending[R]) wait(t *testing.T) R {
	t.Helper()
	select {
	case <-p.call.Done:
	case <-time.After(patience):
		p.to.stuck.Store(true)
		t.Fatalf("%s(%+v) is still running after %v", p.call.ServiceMethod, p.call.Args, patience)
	}
	require.NoError(t, p.call.Error, p.call.ServiceMethod)
	return *p.call.Reply.(*R)
}

func call[R, O any](t *testing.T, p *process, method string, order O) R {
	t.Helper()
	return begin[R](p, method, order).wait(t)
}

// await is require.Eventually for a condition that may itself fail the test.
func await(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(200 * time.Millisecond) {
		require.Less(t, time.Since(start), patience, "waiting until %s", what)
	}
}

// run runs a command whose words have no spaces in them.
func (g *guest) run(t *testing.T, command string) Output {
	t.Helper()
	return call[Output](t, g.process, "Run", strings.Fields(command))
}

// query runs a command that prints a JSON list.
func query[T any](t *testing.T, g *guest, command string) (list []T) {
	t.Helper()
	out := g.run(t, command).Stdout
	require.NoError(t, json.Unmarshal(out, &list), "%s printed %s", command, out)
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
func (p *pair) lose(t *testing.T, percent int) Span {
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
	t.Logf("deleting the device took %v", g.run(t, "rdma link del rxe0").took())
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

// resources counts the queue pairs or ids that belong to programs, not the kernel.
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

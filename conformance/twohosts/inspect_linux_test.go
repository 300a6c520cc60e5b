package twohosts

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
	"github.com/sdpnet/sdpnet/sdp"
)

var processID = agent.Define("ProcessID", func(agent.None) (int, error) { return os.Getpid(), nil })

// testConns runs sdpctl conns at both ends of a connection, before, during and after a failover.
func (p *pair) testConns(t *testing.T) {
	sdpctl := filepath.Join(t.TempDir(), "sdpctl")
	output, err := exec.CommandContext(t.Context(), "go", "build", "-o", sdpctl, "../../cmd/sdpctl").CombinedOutput()
	require.NoError(t, err, "%s", output)

	s := p.newService(t, a4)
	k := s.open(t, ours, 1)[0]
	// await waits until the only connection of an end is as wanted, and returns its process.
	await := func(g *guest, c conn, want string) (shown inspect.Process) {
		t.Helper()
		command := fmt.Sprintf("%s conns --json %d", sdpctl, processID.Call(t, c.p, agent.None{}))
		testkit.EventuallyNoError(t, func() error {
			var report struct{ Processes []inspect.Process }
			require.NoError(t, json.Unmarshal([]byte(g.Run(t, command).Value), &report))
			require.Len(t, report.Processes, 1)
			shown = report.Processes[0]
			require.Len(t, shown.Conns, 1)
			n := shown.Conns[0]
			require.Equal(t, []any{c.Local, c.Remote, "established", "rdma"}, []any{n.Local, n.Remote, n.State, n.OriginalTransport})
			got := fmt.Sprintf("%s(%s%s) moves %d read %d written %d queued %d+%d pinned %t",
				n.Transport, n.Device, n.Reason, n.Moves, *n.BytesRead, *n.BytesWritten, *n.ReceiveQueue, *n.SendQueue, n.PinnedBytes > 0)
			if got != want {
				return fmt.Errorf("sdpctl shows %q, not %q", got, want)
			}
			return nil
		})
		return shown
	}

	k.client.send(1000, agent.StayOpen).Wait(t)
	k.server.receive(700).Wait(t)
	await(p.b, k.client, "rdma(rxe0) moves 0 read 0 written 1000 queued 0+0 pinned true")
	await(p.a, k.server, "rdma(rxe0) moves 0 read 700 written 0 queued 300+0 pinned true")

	mend := s.drop(t, guests.RoCE, p.a, p.b)
	k.client.send(1000, agent.StayOpen).Wait(t)
	awaitTransport(t, sdp.TCP, k)
	// An end may notice the stall itself, or hear first from the other.
	why := func(c conn) string { return strings.Join(slices.Collect(maps.Keys(c.p.stats(t).Moves)), " and ") }
	testkit.Eventually(t, "the moves to be counted", func() bool { return why(k.client) != "" && why(k.server) != "" })
	await(p.b, k.client, "tcp("+why(k.client)+") moves 1 read 0 written 2000 queued 0+0 pinned false")
	await(p.a, k.server, "tcp("+why(k.server)+") moves 1 read 700 written 0 queued 1300+0 pinned false")

	mend()
	awaitTransport(t, sdp.RDMA, k)
	k.client.send(1000, agent.StayOpen).Wait(t)
	k.server.receive(2000).Wait(t)
	totals := await(p.b, k.client, "rdma(rxe0) moves 2 read 0 written 3000 queued 0+0 pinned true").Totals
	await(p.a, k.server, "rdma(rxe0) moves 2 read 2700 written 0 queued 300+0 pinned true")
	assert.Subset(t, totals.Moves, k.client.p.stats(t).Moves)
	assert.EqualValues(t, 1, totals.Moves["restored"])
	k.close(t)
}

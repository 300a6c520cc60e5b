package faults

import (
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// wakeUps estimates how often this process's goroutines have been woken. The
// runtime records every eighth time for each.
func wakeUps() (n int) {
	sample := []metrics.Sample{{Name: "/sched/latencies:seconds"}}
	metrics.Read(sample)
	for _, count := range sample[0].Value.Float64Histogram().Counts {
		n += 8 * int(count)
	}
	return n
}

func TestDialsWaitQuietlyOnFullBacklog(t *testing.T) {
	t.Parallel()
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		const interval = 2 * time.Second
		dials, p := count(tr, 2000, 100), spawn(t)
		e := alone(tr) // or an RDMA dial would go on to TCP
		e.Backlog, e.KeepAlive = 8, -1
		e = p.listen(e)
		wait := background(t, func() error {
			return inParallel(dials, dials, func(int) error { return echoOnce(t, e) })
		})
		awaitParked(t, "faults.echoOnce", dials/2)
		us := ourEnd(t)

		// Each dial may still make its first attempt, so the process may not be quiet at once.
		var woken int
		var used time.Duration
		testkit.EventuallyNoError(t, func() error {
			woken, used = wakeUps(), us.cpu(t)
			time.Sleep(interval)
			woken, used = wakeUps()-woken, us.cpu(t)-used
			return unless(woken <= 500, "%d waiting dials woke goroutines %d times, and used %v, in %v", dials, woken, used, interval)
		})
		t.Logf("%d waiting dials woke goroutines %d times, and used %v, in %v", dials, woken, used, interval)
		require.Less(t, us.usage().Open, dials/2, "the backlog has no effect")

		if tr == sdp.TCP {
			p.Kill() // The kernel retries all the dials at the same moments, so admitting them would take minutes.
			require.Error(t, wait())
			return
		}
		agent.Echo.Call(t, p, agent.Latest)
		require.NoError(t, wait())
	})
}

// The dials that find no room on RDMA wait in TCP's backlog, and none is lost.
func TestBurstOverflowsToTCP(t *testing.T) {
	on(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		const backlog, dials = 16, 24
		p, e := spawn(t), local(tr)
		e.Backlog, e.Any = backlog, true
		e = p.listen(e)
		var flows []*agent.Flow
		for i := range dials {
			flows = append(flows, agent.NewFlow(dial(t, e)))
			require.NoError(t, flows[i].Send(64))
		}
		s := sdp.ReadStats()
		// The listener may have taken one from its queue, to have it ready for Accept.
		require.InDelta(t, backlog, s.Transports[tr].Dialed, 1)
		require.Equal(t, map[string]uint64{"refused": dials - s.Transports[tr].Dialed}, s.Fallbacks)

		agent.Echo.Call(t, p, agent.Latest)
		require.NoError(t, inParallel(4, dials, func(i int) error { return flows[i].Receive(64) }))
		requireAccepted(t, p, tr, int64(s.Transports[tr].Dialed))
		requireAccepted(t, p, sdp.TCP, int64(s.Transports[sdp.TCP].Dialed))
		require.NoError(t, echoOnce(t, e.With(tr)))
	}, sdp.RDMA)
}

package faults

import (
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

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
		const spell = 2 * time.Second
		dials, p := count(tr, 2000, 100), spawn(t)
		e := local(tr)
		e.Backlog, e.KeepAlive = 8, -1
		e = p.listen(e)
		wait := background(t, func() error {
			return inParallel(dials, dials, func(int) error { return visit(t, e) })
		})
		awaitParked(t, "faults.visit", dials/2)
		us := ourEnd(t)

		// Each dial may make a first attempt, so the quiet may take a while to come.
		var woken int
		var used time.Duration
		eventually(t, func() error {
			woken, used = wakeUps(), us.cpu(t)
			time.Sleep(spell)
			woken, used = wakeUps()-woken, us.cpu(t)-used
			return unless(woken <= 500, "%d waiting dials woke goroutines %d times, and used %v, in %v", dials, woken, used, spell)
		})
		t.Logf("%d waiting dials woke goroutines %d times, and used %v, in %v", dials, woken, used, spell)
		require.Less(t, us.usage().Open, dials/2, "the backlog has no effect")

		if tr == sdp.TCP {
			p.kill() // the kernel's retries come in step, so it would take minutes to let all in
			require.Error(t, wait())
			return
		}
		tell(p, "Echo", none)
		require.NoError(t, wait())
	})
}

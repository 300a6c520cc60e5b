package twohosts

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
	"github.com/sdpnet/sdpnet/sdp"
)

// testSoak keeps bytes flowing through one fault after another. Each comes as soon as
// some connections are back on RDMA, and so finds the others on their way there.
func (p *pair) testSoak(t *testing.T) {
	const (
		conns = 50
		stall = 200 * time.Millisecond
	)
	rounds, random := form(204, 12), rand.New(rand.NewPCG(1, 2))
	s := p.newService(t, a4, fmt.Sprint("SDP_STALL=", stall), "SDP_LOG=warn")
	s.open(t, ours, 1)[0].close(t) // The first connection opens what a process keeps for good.
	before := s.awaitRest(t)

	links := s.open(t, ours, conns)
	all := bothWays(Pace{Largest: 16 << 10, Pause: 500 * time.Millisecond}, links...)
	faults := []struct {
		name  string
		begin func() (mend func())
	}{
		{"RDMA cut at the server", func() func() { return s.drop(t, guests.RoCE, p.a) }},
		{"RDMA cut at the client", func() func() { return s.drop(t, guests.RoCE, p.b) }},
		{"everything cut at the server", func() func() { return s.drop(t, "", p.a) }},
		{"everything cut at the client", func() func() { return s.drop(t, "", p.b) }},
		{"the server's device removed", func() func() { return p.a.removeDevice(t) }},
		{"the client's device removed", func() func() { return p.b.removeDevice(t) }},
	}
	withMoves := 0
	for round := range rounds {
		if round%len(faults) == 0 {
			random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		}
		start := time.Now()
		testkit.Eventually(t, "a tenth of the connections to be on rdma", func() bool {
			all.requireRunning(t)
			return transports(t, links...)[sdp.RDMA] >= 2*conns/10
		})
		waited := time.Since(start)
		f := faults[round%len(faults)]
		movesBefore, _ := s.client.moves(t)
		mend := f.begin()
		time.Sleep(stall + time.Duration(random.Int64N(int64(4*stall))))
		mend()
		movesAfter, _ := s.client.moves(t)
		if movesAfter > movesBefore {
			withMoves++
		}
		t.Logf("round %d: after %v, %s: %d moves, %v in all", round, waited.Round(time.Millisecond), f.name,
			movesAfter-movesBefore, time.Since(start).Round(time.Millisecond))
	}
	require.GreaterOrEqual(t, withMoves, rounds*3/4, "rounds in which connections moved")

	all.awaitProgress(t)
	t.Logf("%+v", all.finish(t))
	awaitTransport(t, sdp.RDMA, links...)
	s.requireReturned(t, withMoves)
	closeAll(t, links)

	// The processes live on, since their exit would free whatever they had leaked.
	testkit.EventuallyNoError(t, func() error {
		for i, now := range s.awaitRest(t) {
			if now.Goroutines > before[i].Goroutines || now.Descriptors > before[i].Descriptors {
				return fmt.Errorf("a process had %v, and has %v", before[i], now)
			}
		}
		return nil
	})
	for _, g := range []*guest{p.a, p.b} {
		for _, kind := range []string{"qp", "cq", "mr", "cm_id"} {
			require.Zero(t, g.resources(t, kind), kind)
		}
		require.Empty(t, g.sockets(t, fmt.Sprintf("exclude time-wait src %v or dst %[1]v", s.host)))
	}
}

// awaitRest waits until neither process holds a connection or pinned memory, and
// returns what they do hold.
func (s *service) awaitRest(t *testing.T) (usage []agent.Usage) {
	t.Helper()
	for _, end := range s.ends() {
		var u agent.Usage
		testkit.EventuallyNoError(t, func() error {
			u = agent.Measure.Call(t, end, agent.None{})
			if u.Open+u.QueuePairs+u.Pinned+int(u.Stats.PinnedBytes) > 0 {
				return fmt.Errorf("a process still has %v and %+v", u, u.Stats)
			}
			return nil
		})
		usage = append(usage, u)
	}
	return usage
}

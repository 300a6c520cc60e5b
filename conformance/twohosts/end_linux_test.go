package twohosts

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

func (p *pair) testPeerUnreachable(t *testing.T) {
	t.Run("HTTP", p.testHTTPKeepsItsTime)
	t.Run("Exit", p.testExitWhileUnreachable)
}

func (p *pair) testHTTPKeepsItsTime(t *testing.T) {
	const (
		idleConns = 8
		timeout   = 200 * time.Millisecond
		margin    = time.Second // A Close that waited for the peer would take 2 s.
	)
	s := p.newService(t, a4)
	servers, unanswered := map[library]*listener{}, map[library]link{}
	for _, lib := range libraries {
		l := s.server.listenWith(t, lib.listen, anywhere, serveHTTP)
		for range idleConns {
			c := lib.dial.Call(t, s.client, l.at(s.host))
			require.Equal(t, lib.gets(sdp.RDMA).String(), c.Transport)
			get.Call(t, s.client, Timed{c.ID, testkit.Timeout})
		}
		servers[lib], unanswered[lib] = l, s.open(t, lib, 1)[0]
	}
	s.drop(t, "", p.a, p.b)
	eachLibrary(t, func(t *testing.T, lib library) {
		request := get.Start(s.client, Timed{unanswered[lib].client.ID, timeout}).Reply(t)
		require.True(t, request.Timeout, request.Err)
		requireBetween(t, "a request", request.Took(), timeout, timeout+margin)
		requireBetween(t, "Shutdown", shutdown.Start(s.server, Timed{servers[lib].id, time.Second}).Wait(t).Took(), 0, time.Second)
	})
}

// writeWithin writes until the connection has taken nothing for so long, and returns
// how many bytes it has sent since it was opened.
var writeWithin = agent.Define("WriteWithin", func(c Timed) (int64, error) {
	f := agent.FlowOf(c.ID)
	err := f.SendWithin(agent.Forever, c.Limit)
	return f.Sent(), err
})

// testExitWhileUnreachable has a server write, close and exit during an outage.
func (p *pair) testExitWhileUnreachable(t *testing.T) {
	const (
		fitsTCP = 48 << 10  // A new TCP socket takes this much with no word from its peer.
		limit   = 128 << 10 // This much is promised to outlive the process.
	)
	s := p.newService(t, a4)
	plain, fast := s.open(t, control, 1)[0], s.open(t, ours, 3)
	small, atLimit, beyond := fast[0], fast[1], fast[2]
	// Traffic opens the window, so that a Write can take more than the kernel will keep.
	pass(t, beyond.server, beyond.client, 2*mib)
	reading := map[agent.ID]transfer{}
	for _, k := range append(fast, plain) {
		reading[k.client.ID] = k.client.receive(agent.Forever)
	}

	mend := s.drop(t, "", p.a, p.b)
	filling := writeWithin.Start(s.server, Timed{beyond.server.ID, longestPause})
	plain.server.send(fitsTCP, agent.StayOpen).Wait(t)
	requireBetween(t, "Close with package net", plain.server.close(t), 0, time.Second)
	small.server.send(fewBytes, agent.StayOpen).Wait(t)
	requireBetween(t, "Close", small.server.close(t), 0, time.Second)
	filled := filling.Reply(t)
	require.True(t, filled.Timeout, filled.Err)
	requireBetween(t, "Close with much undelivered", beyond.server.close(t), 0, longestPause)
	atLimit.server.send(limit, agent.CloseAndExit)
	require.Zero(t, s.server.wait(t))
	for _, read := range reading {
		require.False(t, read.Done(), "a Read ended during the outage")
	}

	mend()
	requireWhole(t, reading[plain.client.ID], fitsTCP)
	requireWhole(t, reading[small.client.ID], fewBytes)
	requireWhole(t, reading[atLimit.client.ID], limit)
	written, read := filled.Value-2*mib, reading[beyond.client.ID].Reply(t)
	outcome := fmt.Sprintf("%d of %d bytes, and then %s", read.Value, written, read.Err)
	t.Log(outcome)
	require.GreaterOrEqual(t, read.Value, int64(limit), outcome)
	require.Less(t, read.Value, written, "the test must write more than the kernel keeps")
	require.Equal(t, syscall.ECONNRESET, read.Errno, outcome)
}

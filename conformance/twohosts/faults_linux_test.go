package twohosts

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// withoutTCP starts an agent whose connections have no companion, and so live and die with RDMA.
var withoutTCP = []string{"env", "SDP_TRANSPORTS=rdma"}

// serverAndClient returns a new server, and a new client that has met it.
func (p *pair) serverAndClient(t *testing.T, wrapper ...string) (*listener, *process) {
	server, client := p.a.spawn(t, wrapper...), p.b.spawn(t, wrapper...)
	client.meet(t, server, a4)
	return server.listen(t, anywhere), client
}

func (p *pair) testLoss(t *testing.T) {
	const size = 8 * mib // The chance that none of these 2,048 packets is lost is one in 10^9.
	p.emulate(t)
	l, client := p.serverAndClient(t, withoutTCP...)
	k := client.connect(t, l, a4, sdp.RDMA)
	p.lose(t, 1)
	t.Logf("%d MiB each way took %v", size/mib, k.exchange(t, size))
	for _, g := range []*guest{p.a, p.b} {
		q := g.queue(t)
		t.Logf("%d packets were dropped, and %d sent", q.Drops, q.Packets)
		require.Positive(t, q.Drops)
		g.requireNoRNR(t)
	}
}

func (p *pair) testPeerKilled(t *testing.T) {
	l, client := p.serverAndClient(t)
	down, up, idle := client.connect(t, l, a4, sdp.RDMA), client.connect(t, l, a4, sdp.RDMA), client.connect(t, l, a4, sdp.RDMA)
	bystander := client.connect(t, p.a.spawn(t).listen(t, anywhere), a4, sdp.RDMA)
	waiting := idle.client.receive(agent.Forever)
	_, reading := flood(t, down.server, down.client)
	writing, _ := flood(t, up.client, up.server)

	start := time.Now()
	l.p.kill(t)
	o := requireFailure(t, reading, syscall.ECONNRESET)
	t.Logf("%d bytes, and then, within %v of the kill: %s", o.Value, time.Since(start), o.Err)
	requireFailure(t, writing, syscall.ECONNRESET, syscall.EPIPE)
	require.Zero(t, requireFailure(t, waiting, syscall.ECONNRESET).Value)
	bystander.exchange(t, mib)
}

func (p *pair) testExitAfterClose(t *testing.T) {
	client := p.b.spawn(t)
	// Each writer exits, so each connection has a server of its own.
	connect := func(t *testing.T, n int) (links []link) {
		var servers []*process
		for range n {
			servers = append(servers, p.a.spawn(t))
		}
		for _, server := range servers {
			client.meet(t, server, a4)
			links = append(links, client.connect(t, server.listen(t, anywhere), a4, sdp.RDMA))
		}
		return links
	}
	busyReader := func(t *testing.T, k link) {
		const size = 2 * mib
		k.server.send(size, agent.CloseAndExit)
		requireWhole(t, k.client.receive(agent.Forever), size)
		require.Zero(t, k.server.p.wait(t))
	}
	lateReader := func(t *testing.T, k link) {
		const size = 128 << 10 // fits the read buffer
		k.server.send(size, agent.CloseAndExit)
		require.Zero(t, k.server.p.wait(t))
		requireWhole(t, k.client.receive(agent.Forever), size)
	}

	t.Run("clean", func(t *testing.T) {
		links := connect(t, 2)
		busyReader(t, links[0])
		lateReader(t, links[1])
	})
	t.Run("loss", func(t *testing.T) {
		p.emulate(t)
		links := connect(t, 5)
		p.lose(t, 1)
		lateReader(t, links[0])
		for _, k := range links[1:] {
			busyReader(t, k)
		}
		drops := p.a.queue(t).Drops
		t.Logf("%d of the writers' packets were dropped", drops)
		require.Positive(t, drops)
	})
}

// testLinkCutWithoutTCP cuts the link under connections in every state at once, so that
// their timeouts overlap.
func (p *pair) testLinkCutWithoutTCP(t *testing.T) {
	const (
		defaultIdle = 15 * time.Second
		closeBound  = 2 * time.Second
	)
	p.emulate(t)
	l, client := p.serverAndClient(t, withoutTCP...)
	connect := func() link { return client.connect(t, l, a4, sdp.RDMA) }
	noKeepAlive := connect() // This is the oldest, so with keepalive on it would fail first.
	noKeepAlive.client.setKeepAlive(t, net.KeepAliveConfig{Enable: false})
	noKeepAlive.server.setKeepAlive(t, net.KeepAliveConfig{Enable: false})
	idle, fastKeepAlive, closing, busy := connect(), connect(), connect(), connect()
	noKeepAliveRead, fastKeepAliveRead := noKeepAlive.client.receive(1), fastKeepAlive.client.receive(agent.Forever)
	idleRead, idleServerRead := idle.client.receive(agent.Forever), idle.server.receive(agent.Forever)
	closingRead := closing.server.receive(agent.Forever)
	writing, reading := flood(t, busy.client, busy.server)

	cut := p.lose(t, 100)

	set := fastKeepAlive.client.setKeepAlive(t, net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1})
	closing.client.send(100, agent.StayOpen).Wait(t)
	// The margin is shorter than the device's retry timeout, which would end Close too.
	requireBetween(t, "Close", closing.client.close(t), 0, closeBound+1500*time.Millisecond)

	wrote := requireFailure(t, writing, syscall.ETIMEDOUT)
	// The cut came at some moment while tc ran, which is long in a busy guest.
	require.Greater(t, wrote.End.Sub(cut.Start), 3*time.Second, "a busy Write failed early")
	lastWrite := agent.Progress.Call(t, client, busy.client.ID).LastWrite
	requireBetween(t, "a busy Write failed, from its call", wrote.End.Sub(lastWrite), 0, 10*time.Second)
	read := requireFailure(t, reading, syscall.ETIMEDOUT)
	t.Logf("its reader had %d of %d bytes, and then: %s", read.Value, wrote.Value, read.Err)
	require.LessOrEqual(t, read.Value, wrote.Value)

	requireBetween(t, "an idle Read failed, from setting a keepalive of 1 s and 1 s",
		requireFailure(t, fastKeepAliveRead, syscall.ETIMEDOUT).End.Sub(set.Start), time.Second, defaultIdle*2/3)
	requireBetween(t, "an idle Read failed by default, from its dial",
		requireFailure(t, idleRead, syscall.ETIMEDOUT).End.Sub(idle.dial.Start), defaultIdle, cut.End.Sub(idle.dial.Start)+2*defaultIdle)
	requireFailure(t, idleServerRead, syscall.ETIMEDOUT)
	require.Zero(t, requireFailure(t, closingRead, syscall.ETIMEDOUT).Value)
	require.False(t, noKeepAliveRead.Done(), "a Read with keepalive off has ended")

	p.lose(t, 0)
	noKeepAlive.server.send(1, agent.StayOpen).Wait(t)
	require.Empty(t, noKeepAliveRead.Reply(t).Err, "with keepalive off, a connection outlasts the cut")
	client.connect(t, l, a4, sdp.RDMA).exchange(t, mib)
}

func (p *pair) testDeviceRemovedWithoutTCP(t *testing.T) {
	l, client := p.serverAndClient(t, withoutTCP...)
	up, down := client.connect(t, l, a4, sdp.RDMA), client.connect(t, l, a4, sdp.RDMA)
	writing, peerReading := flood(t, up.client, up.server)
	peerWriting, reading := flood(t, down.server, down.client)

	start := time.Now()
	restore := p.a.removeDevice(t)
	// The peer may or may not send its disconnect request before its device is gone.
	for _, ours := range []transfer{writing, reading} {
		o := requireFailure(t, ours, syscall.ECONNRESET, syscall.ETIMEDOUT)
		t.Logf("within %v: %s", time.Since(start), o.Err)
	}
	for _, theirs := range []transfer{peerWriting, peerReading} {
		t.Logf("on the host that lost it: %s", requireFailure(t, theirs, syscall.ECONNABORTED, syscall.ECONNRESET).Err)
	}

	restore()
	// The listener takes a moment to come back on the new device.
	testkit.EventuallyNoError(t, func() error {
		if d := agent.Dial.Start(client, l.at(a4)).Reply(t); d.Err != "" {
			return errors.New(d.Err)
		}
		return nil
	})
	agent.Accept.Call(t, l.p, l.id)
	client.connect(t, l, a4, sdp.RDMA).exchange(t, mib)
}

package twohosts

import (
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// serverAndClient returns a new server, and a new client that has met it.
func (p *pair) serverAndClient(t *testing.T) (*listener, *process) {
	server, client := p.a.spawn(t), p.b.spawn(t)
	client.meet(t, server, a4)
	return server.listenAnywhere(t), client
}

func (p *pair) testLoss(t *testing.T) {
	const size = 8 * mib // 2,048 packets, which all get through one time in 10^9
	p.emulate(t)
	l, client := p.serverAndClient(t)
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
	bystander := client.connect(t, p.a.spawn(t).listenAnywhere(t), a4, sdp.RDMA)
	waiting := idle.client.receive(forever)
	_, reading := flood(t, down.server, down.client)
	writing, _ := flood(t, up.client, up.server)

	start := time.Now()
	l.p.kill(t)
	o := requireFailure(t, reading, syscall.ECONNRESET)
	t.Logf("%d bytes, and then, within %v of the kill: %s", o.Bytes, time.Since(start), o.Err)
	requireFailure(t, writing, syscall.ECONNRESET, syscall.EPIPE)
	require.Zero(t, requireFailure(t, waiting, syscall.ECONNRESET).Bytes)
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
			links = append(links, client.connect(t, server.listenAnywhere(t), a4, sdp.RDMA))
		}
		return links
	}
	busyReader := func(t *testing.T, k link) {
		const size = 2 * mib
		k.server.send(size, closeAndExit)
		requireWhole(t, k.client.receive(forever), size)
		require.Zero(t, k.server.p.wait(t))
	}
	lateReader := func(t *testing.T, k link) {
		const size = 128 << 10 // fits the read buffer
		k.server.send(size, closeAndExit)
		require.Zero(t, k.server.p.wait(t))
		requireWhole(t, k.client.receive(forever), size)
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

// testLinkCut has connections in every state share one cut, to share its waits.
func (p *pair) testLinkCut(t *testing.T) {
	const (
		defaultIdle = 15 * time.Second
		closeBound  = 2 * time.Second
	)
	p.emulate(t)
	l, client := p.serverAndClient(t)
	connect := func() link { return client.connect(t, l, a4, sdp.RDMA) }
	unwatched := connect() // first, so that it would be the first to fail by default
	unwatched.client.setKeepAlive(t, net.KeepAliveConfig{Enable: false})
	unwatched.server.setKeepAlive(t, net.KeepAliveConfig{Enable: false})
	idle, watched, closing, busy := connect(), connect(), connect(), connect()
	unwatchedRead, watchedRead := unwatched.client.receive(1), watched.client.receive(forever)
	idleRead, idleServerRead := idle.client.receive(forever), idle.server.receive(forever)
	closingRead := closing.server.receive(forever)
	writing, reading := flood(t, busy.client, busy.server)

	cut := p.lose(t, 100)

	set := watched.client.setKeepAlive(t, net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1})
	require.Empty(t, closing.client.send(100, stayOpen).wait(t).Err)
	// The margin ends before the card would give up, which would also end Close.
	requireBetween(t, "Close", closing.client.close(t), 0, closeBound+1500*time.Millisecond)

	wrote := requireFailure(t, writing, syscall.ETIMEDOUT)
	// The cut came at some moment while tc ran, which is long in a busy guest.
	require.Greater(t, wrote.End.Sub(cut.Start), 3*time.Second, "a busy Write failed early")
	requireBetween(t, "a busy Write failed, from its call", wrote.End.Sub(wrote.LastWrite), 0, 10*time.Second)
	read := requireFailure(t, reading, syscall.ETIMEDOUT)
	t.Logf("its reader had %d of %d bytes, and then: %s", read.Bytes, wrote.Bytes, read.Err)
	require.LessOrEqual(t, read.Bytes, wrote.Bytes)

	requireBetween(t, "an idle Read failed, from setting a keepalive of 1 s and 1 s",
		requireFailure(t, watchedRead, syscall.ETIMEDOUT).End.Sub(set.Start), time.Second, defaultIdle*2/3)
	requireBetween(t, "an idle Read failed by default, from its dial",
		requireFailure(t, idleRead, syscall.ETIMEDOUT).End.Sub(idle.dial.Start), defaultIdle, cut.End.Sub(idle.dial.Start)+2*defaultIdle)
	requireFailure(t, idleServerRead, syscall.ETIMEDOUT)
	require.Zero(t, requireFailure(t, closingRead, syscall.ETIMEDOUT).Bytes)
	require.False(t, unwatchedRead.done(), "a Read with keepalive off has ended")

	p.lose(t, 0)
	require.Empty(t, unwatched.server.send(1, stayOpen).wait(t).Err)
	require.Empty(t, unwatchedRead.wait(t).Err, "with keepalive off, a connection outlasts the cut")
	client.connectAfresh(t, l, a4).exchange(t, mib)
}

func (p *pair) testDeviceRemovedUnderTraffic(t *testing.T) {
	l, client := p.serverAndClient(t)
	up, down := client.connect(t, l, a4, sdp.RDMA), client.connect(t, l, a4, sdp.RDMA)
	writing, peerReading := flood(t, up.client, up.server)
	peerWriting, reading := flood(t, down.server, down.client)

	start := time.Now()
	restore := p.a.removeDevice(t)
	// Whether the peer's farewell leaves before its device does is a race.
	for _, ours := range []pending[Outcome]{writing, reading} {
		o := requireFailure(t, ours, syscall.ECONNRESET, syscall.ETIMEDOUT)
		t.Logf("within %v: %s", time.Since(start), o.Err)
	}
	for _, theirs := range []pending[Outcome]{peerWriting, peerReading} {
		t.Logf("on the host that lost it: %s", requireFailure(t, theirs, syscall.ECONNABORTED, syscall.ECONNRESET).Err)
	}

	restore()
	client.awaitRDMA(t, l, a4).exchange(t, mib)
}

package twohosts

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// Each part has processes of its own, since the slabs that one has emptied stay pinned for a while.
func (p *pair) testCapacity(t *testing.T) {
	t.Run("a request before reading its echo", func(t *testing.T) {
		s := p.newService(t, a4)
		eachLibrary(t, func(t *testing.T, lib library) {
			l := s.server.listenWith(t, lib.listen, anywhere, agent.Echo)
			c := conn{lib.dial.Call(t, s.client, l.at(s.host)), s.client}
			require.Equal(t, lib.gets(sdp.RDMA).String(), c.Transport)
			c.send(mib, agent.CloseWrite).Wait(t)
			requireWhole(t, c.receive(agent.Forever), mib)
			c.close(t)
		})
		s.requireNoMoves(t)
	})
	t.Run("a program that is not reading", func(t *testing.T) {
		const about4MB = 3_900_000
		s := p.newService(t, a4)
		k := s.open(t, ours, 1)[0]
		k.client.send(about4MB, agent.CloseWrite).Wait(t)
		for _, end := range s.ends() {
			pinned := agent.Measure.Call(t, end, agent.None{}).Pinned
			t.Logf("%d bytes are pinned", pinned)
			require.Less(t, pinned, about4MB/2, "pinned bytes")
		}
		requireWhole(t, k.server.receive(agent.Forever), about4MB)
		awaitTransport(t, sdp.RDMA, k)
		s.requireNoMoves(t)
	})
}

// ShortConns is a number of connections to an echo server, made one after another.
type ShortConns struct {
	Address string
	Count   int
	Want    sdp.Transport // TCP stands for package net
}

var dialShort = agent.DefineAction("DialShort", func(s ShortConns) error {
	dial := sdp.Dial
	if s.Want == sdp.TCP {
		dial = net.Dial
	}
	for i := range s.Count {
		c, err := agent.Endpoint{Transports: []sdp.Transport{s.Want}}.Checked(dial("tcp", s.Address))
		if err == nil {
			err = errors.Join(agent.NewFlow(c).Exchange(100), c.Close())
		}
		if err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
	}
	return nil
})

// testPorts counts the sockets that short connections leave behind, since each holds a port.
func (p *pair) testPorts(t *testing.T) {
	const conns = 200
	s := p.newService(t, a4)
	left := map[library][2]int{}
	for _, lib := range libraries {
		l := s.server.listenWith(t, lib.listen, anywhere, agent.Echo)
		address := l.at(s.host).Address
		took := dialShort.Start(s.client, ShortConns{address, conns, lib.gets(sdp.RDMA)}).Wait(t).Took()
		left[lib] = [2]int{len(p.b.sockets(t, "dst "+address)), len(p.a.sockets(t, "src "+address))}
		t.Logf("%s: %d connections in %v left %v sockets at the client and the server", lib.name, conns, took, left[lib])
	}
	require.Greater(t, left[control][0], conns/2, "package net's sockets in TIME_WAIT must show")
	require.LessOrEqual(t, left[ours][0], left[control][0], "at the client")
	require.LessOrEqual(t, left[ours][0]+left[ours][1], left[control][0]+left[control][1], "at both ends")
}

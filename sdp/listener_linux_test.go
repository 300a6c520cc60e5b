package sdp

import (
	"context"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/verbs"
)

var threeTransports = []Transport{TCP, SharedMemory, RDMA}

// requireTurnedAway checks that a dial is refused, or its connection reset.
func requireTurnedAway(t *testing.T, r *rig, ln net.Listener) {
	t.Helper()
	c, err := r.dialer().Dial("tcp", ln.Addr().String())
	if err == nil {
		_, err = own(t, c, err, r.allowed[0]).Read(make([]byte, 1))
	}
	var errno syscall.Errno
	require.ErrorAs(t, err, &errno)
	require.Contains(t, []syscall.Errno{syscall.ECONNREFUSED, syscall.ECONNRESET}, errno)
}

func TestMaxConnsCoversEveryTransport(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	ln := r.listenWith(t, &ListenConfig{MaxConns: 3, stack: r.server.stack})
	accepted := map[Transport]net.Conn{}
	for _, transport := range threeTransports {
		r.allowed = []Transport{transport}
		_, accepted[transport] = r.connect(t, ln, transport)
	}
	for i, leaving := range threeTransports {
		for _, transport := range threeTransports {
			r.allowed = []Transport{transport}
			requireTurnedAway(t, r, ln)
		}
		require.NoError(t, accepted[leaving].Close())
		coming := threeTransports[(i+1)%3]
		r.allowed = []Transport{coming}
		r.connect(t, ln, coming)
	}
}

func TestATransportThatIsNotAllowedIsTurnedAway(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	for _, allowed := range threeTransports {
		r.allowed = []Transport{allowed}
		ln := r.listen(t)
		_, err := net.Listen("tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EADDRINUSE, "TCP must hold the port")
		for _, transport := range threeTransports {
			if r.allowed = []Transport{transport}; transport != allowed {
				requireTurnedAway(t, r, ln)
			}
		}
		requireNoArrival(t, ln)
	}
}

func TestAFullBacklogMakesADialWait(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	lc := r.listenConfig()
	lc.Backlog = 2
	ln := r.listenWith(t, lc)
	d := r.dialer()
	for range 3 { // one more is on offer to Accept
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, RDMA)
	}
	d.Timeout = 500 * time.Millisecond
	_, err := d.Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, context.DeadlineExceeded)

	s, err := ln.Accept()
	own(t, s, err, RDMA)
	c, err := r.dialer().Dial("tcp", ln.Addr().String())
	own(t, c, err, RDMA)
}

func TestAcceptTakesTheTransportsInTurn(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	ln := r.listenWith(t, &ListenConfig{stack: r.server.stack})
	const each = 100
	for _, transport := range threeTransports {
		r.allowed = []Transport{transport}
		for range each {
			c, err := r.dialer().Dial("tcp", ln.Addr().String())
			own(t, c, err, transport)
		}
	}
	got := map[Transport]int{}
	for range each {
		c, err := ln.Accept()
		require.NoError(t, err)
		got[TransportOf(c)]++
		require.NoError(t, c.Close())
		time.Sleep(time.Millisecond) // a slow server is the case in which fairness matters
	}
	for _, transport := range threeTransports {
		assert.Greater(t, got[transport], each/10, "%v was starved: %v", transport, got)
	}
}

func TestAListenerServesOnlyItsAddress(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	other := serverAddr.Next().Next()
	r.server.card.AddDevice("fake1", other)
	for _, c := range []struct{ network, host string }{{"tcp", "127.0.0.1"}, {"tcp", other.String()}, {"tcp6", "::"}} {
		ln, err := (&ListenConfig{stack: r.server.stack}).Listen(context.Background(), c.network, net.JoinHostPort(c.host, "0"))
		require.NoError(t, err)
		defer ln.Close()
		address := net.JoinHostPort(r.host, strconv.Itoa(ln.Addr().(*net.TCPAddr).Port))
		for _, transport := range threeTransports {
			r.allowed = []Transport{transport}
			_, err := r.dialer().Dial("tcp", address)
			require.ErrorIs(t, err, syscall.ECONNREFUSED, "%v to a listener on %v", transport, c)
		}
	}
}

func TestConnectionsAreSpreadOverWorkersAndVectors(t *testing.T) {
	t.Setenv("SDP_WORKERS", " 3 ")
	t.Setenv("SDP_TOS", "0x6A")
	t.Setenv("SDP_MAX_PINNED", "2 mb")
	fromEnv := func(c *cm.Config) { *c = cm.Config{} }
	r := fakeSetup{card: fake.Options{Vectors: 4}, tweak: fromEnv}.rig(t, RDMA)
	ln := r.listen(t)
	for range 6 {
		r.connect(t, ln, RDMA)
	}
	stats := r.server.stats()
	assert.Equal(t, map[string][]int{"fake0": {2, 2, 2}}, stats.Workers)
	assert.Equal(t, map[int]int{0: 2, 1: 2, 2: 2}, r.server.card.Live().CQsByVector)
	assert.EqualValues(t, 2<<20, stats.PinnedBudget)
	assert.Equal(t, fake.DialParams{TOS: 106, HasTOS: true, AckTimeout: 17, Retry: 6}, r.client.card.LastDial())
}

func TestEachInlineLimit(t *testing.T) {
	for _, inline := range []int{0, 16, 32, 48, 96, 101, 216, 236, 512} {
		r := fakeSetup{card: fake.Options{Inline: inline}}.rig(t, RDMA)
		c, s := r.pair(t)
		for size := 1; size < 520; size++ {
			data, got := testkit.Pattern(size, size), make([]byte, size)
			_, err := c.Write(data)
			require.NoError(t, err)
			_, err = io.ReadFull(s, got)
			require.NoError(t, err)
			require.Equal(t, data, got)
		}
		assert.Equal(t, inline >= 32, r.client.card.Calls().Inline > 0)
	}
}

func TestALinkLocalAddressKeepsItsZone(t *testing.T) {
	r := deviceRig(t, RDMA, "SDP_TEST_ADDR")
	devices, err := verbs.Devices()
	require.NoError(t, err)
	iface, err := net.InterfaceByName(devices[0].Ports[0].Interface)
	require.NoError(t, err)
	addrs, err := iface.Addrs()
	require.NoError(t, err)
	i := slices.IndexFunc(addrs, func(a net.Addr) bool { return a.(*net.IPNet).IP.IsLinkLocalUnicast() })
	require.GreaterOrEqual(t, i, 0, "%s has no link-local address", iface.Name)
	r.host, r.allowed = addrs[i].(*net.IPNet).IP.String()+"%"+iface.Name, nil

	var ln net.Listener
	testkit.Eventually(t, "the address to pass duplicate detection", func() bool {
		ln, err = Listen("tcp", net.JoinHostPort(r.host, "0"))
		return err == nil
	})
	defer ln.Close()
	for _, transport := range threeTransports {
		require.NoError(t, ln.(*Listener).TransportErr(transport))
	}
	c, err := Dial("tcp", net.JoinHostPort(r.host, strconv.Itoa(ln.Addr().(*net.TCPAddr).Port)))
	own(t, c, err, SharedMemory)
}

func TestWhatControlForbidsNoTransportAllows(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	r.host = "::"
	listen := func(set func(fd int) error) *Listener {
		return r.listenWith(t, &ListenConfig{stack: r.server.stack, Control: func(_, _ string, raw syscall.RawConn) (err error) {
			require.NoError(t, raw.Control(func(fd uintptr) { err = set(int(fd)) }))
			return err
		}})
	}
	ln := listen(func(fd int) error { return syscall.SetsockoptInt(fd, syscall.IPPROTO_IPV6, syscall.IPV6_V6ONLY, 1) })
	for _, transport := range threeTransports {
		r.allowed = []Transport{transport}
		_, err := r.dialer().Dial("tcp", netip.AddrPortFrom(serverAddr, ln.l.bound.Port()).String())
		require.ErrorIs(t, err, syscall.ECONNREFUSED, transport)
	}

	ln = listen(func(fd int) error { return syscall.BindToDevice(fd, "lo") })
	require.NoError(t, ln.TransportErr(TCP))
	for _, transport := range []Transport{SharedMemory, RDMA, Rsocket} {
		require.ErrorContains(t, ln.TransportErr(transport), "only TCP can be bound to interface lo")
	}
}

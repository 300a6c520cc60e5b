package sdp

import (
	"context"
	"io"
	"net"
	"net/netip"
	"os"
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

// requireRefusedOrReset checks that a dial is refused, or its connection reset.
func requireRefusedOrReset(t *testing.T, fx *fixture, ln net.Listener) {
	t.Helper()
	c, err := fx.dialer().Dial("tcp", ln.Addr().String())
	if err == nil {
		_, err = own(t, c, err, fx.allowed[0]).Read(make([]byte, 1))
	}
	var errno syscall.Errno
	require.ErrorAs(t, err, &errno)
	require.Contains(t, []syscall.Errno{syscall.ECONNREFUSED, syscall.ECONNRESET}, errno)
}

func TestMaxConnsAppliesToEveryTransport(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listenWith(t, &ListenConfig{MaxConns: 3, stack: fx.server.stack})
	accepted := map[Transport]net.Conn{}
	for _, transport := range threeTransports {
		fx.allowed = []Transport{transport}
		_, accepted[transport] = fx.connect(t, ln, transport)
	}
	for i, leaving := range threeTransports {
		for _, transport := range threeTransports {
			fx.allowed = []Transport{transport}
			requireRefusedOrReset(t, fx, ln)
		}
		require.NoError(t, accepted[leaving].Close())
		coming := threeTransports[(i+1)%3]
		fx.allowed = []Transport{coming}
		fx.connect(t, ln, coming)
	}
}

func TestATransportThatIsNotAllowedIsRefused(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	for _, allowed := range threeTransports {
		fx.allowed = []Transport{allowed}
		ln := fx.listen(t)
		_, err := net.Listen("tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EADDRINUSE, "TCP must hold the port")
		for _, transport := range threeTransports {
			if fx.allowed = []Transport{transport}; transport != allowed {
				requireRefusedOrReset(t, fx, ln)
			}
		}
		requireNoArrival(t, ln)
	}
}

func TestAFullBacklogMakesADialWait(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	lc := fx.listenConfig()
	lc.Backlog = 2
	ln := fx.listenWith(t, lc)
	d := fx.dialer()
	for range 3 { // one more is held ready for Accept
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, RDMA)
	}
	d.Timeout = 500 * time.Millisecond
	_, err := d.Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, context.DeadlineExceeded)

	s, err := ln.Accept()
	own(t, s, err, RDMA)
	c, err := fx.dialer().Dial("tcp", ln.Addr().String())
	own(t, c, err, RDMA)
}

func TestAcceptTakesTheTransportsInTurn(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listenWith(t, &ListenConfig{stack: fx.server.stack})
	const each = 100
	for _, transport := range threeTransports {
		fx.allowed = []Transport{transport}
		for range each {
			c, err := fx.dialer().Dial("tcp", ln.Addr().String())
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
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	other := serverAddr.Next().Next()
	fx.server.fake.AddDevice("fake1", other)
	for _, c := range []struct{ network, host string }{{"tcp", "127.0.0.1"}, {"tcp", other.String()}, {"tcp6", "::"}} {
		ln, err := (&ListenConfig{stack: fx.server.stack}).Listen(context.Background(), c.network, net.JoinHostPort(c.host, "0"))
		require.NoError(t, err)
		defer ln.Close()
		address := net.JoinHostPort(fx.host, strconv.Itoa(ln.Addr().(*net.TCPAddr).Port))
		for _, transport := range threeTransports {
			fx.allowed = []Transport{transport}
			_, err := fx.dialer().Dial("tcp", address)
			require.ErrorIs(t, err, syscall.ECONNREFUSED, "%v to a listener on %v", transport, c)
		}
	}
}

func TestConnectionsAreSpreadOverWorkersAndVectors(t *testing.T) {
	t.Setenv("SDP_WORKERS", " 3 ")
	t.Setenv("SDP_TOS", "0x6A")
	t.Setenv("SDP_MAX_PINNED", "2 mb")
	fromEnv := func(c *cm.Config) { *c = cm.Config{} }
	fx := fakeSetup{device: fake.Options{Vectors: 4}, configure: fromEnv}.fixture(t, RDMA)
	ln := fx.listen(t)
	for range 6 {
		fx.connect(t, ln, RDMA)
	}
	stats := fx.server.stats()
	assert.Equal(t, map[string][]int{"fake0": {2, 2, 2}}, stats.Workers)
	assert.Len(t, fx.server.fake.Live().CQsByVector, 3, "each worker has a vector of its own")
	assert.EqualValues(t, 2<<20, stats.PinnedBudget)
	assert.Equal(t, fake.DialParams{TOS: 106, HasTOS: true, AckTimeout: 17, Retry: 6, RNRRetry: 3}, fx.client.fake.LastDial())
}

func TestEachInlineLimit(t *testing.T) {
	for _, inline := range []int{0, 16, 32, 48, 96, 101, 216, 236, 512} {
		fx := fakeSetup{device: fake.Options{Inline: inline}}.fixture(t, RDMA)
		c, s := fx.pair(t)
		for size := 1; size < 520; size++ {
			data, got := testkit.Pattern(size, size), make([]byte, size)
			_, err := c.Write(data)
			require.NoError(t, err)
			_, err = io.ReadFull(s, got)
			require.NoError(t, err)
			require.Equal(t, data, got)
		}
		assert.Equal(t, inline >= 32, fx.client.fake.Calls().Inline > 0)
	}
}

func TestALinkLocalAddressKeepsItsZone(t *testing.T) {
	fx := deviceFixture(t, RDMA, "SDP_TEST_ADDR")
	devices, err := verbs.Devices()
	require.NoError(t, err)
	iface, err := net.InterfaceByName(devices[0].Ports[0].Interface)
	require.NoError(t, err)
	addrs, err := iface.Addrs()
	require.NoError(t, err)
	i := slices.IndexFunc(addrs, func(a net.Addr) bool { return a.(*net.IPNet).IP.IsLinkLocalUnicast() })
	require.GreaterOrEqual(t, i, 0, "%s has no link-local address", iface.Name)
	fx.host, fx.allowed = addrs[i].(*net.IPNet).IP.String()+"%"+iface.Name, nil

	var ln net.Listener
	testkit.Eventually(t, "the address to pass duplicate detection", func() bool {
		ln, err = Listen("tcp", net.JoinHostPort(fx.host, "0"))
		return err == nil
	})
	defer ln.Close()
	check := func(ln net.Listener) {
		for _, transport := range threeTransports {
			require.NoError(t, ln.(*Listener).TransportErr(transport))
		}
		c, err := Dial("tcp", net.JoinHostPort(fx.host, strconv.Itoa(ln.Addr().(*net.TCPAddr).Port)))
		own(t, c, err, SharedMemory)
	}
	check(ln)

	// An ordinary socket gives its zone as an interface that it is bound to, and a Multipath one not at all.
	for _, multipath := range []bool{false, true} {
		var plain net.ListenConfig
		plain.SetMultipathTCP(multipath)
		activator := must[net.Listener](t)(plain.Listen(t.Context(), "tcp", net.JoinHostPort(fx.host, "0")))
		f := must[*os.File](t)(activator.(*net.TCPListener).File())
		ln := must[net.Listener](t)(FileListener(f))
		check(ln)
		closeAll(t, f, activator, ln)
		require.ErrorIs(t, ln.Close(), net.ErrClosed)
	}
}

func TestWhatControlForbidsNoTransportAllows(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	fx.host = "::"
	listen := func(set func(fd int) error) *Listener {
		return fx.listenWith(t, &ListenConfig{stack: fx.server.stack, Control: func(_, _ string, raw syscall.RawConn) (err error) {
			require.NoError(t, raw.Control(func(fd uintptr) { err = set(int(fd)) }))
			return err
		}})
	}
	ln := listen(func(fd int) error { return syscall.SetsockoptInt(fd, syscall.IPPROTO_IPV6, syscall.IPV6_V6ONLY, 1) })
	for _, transport := range threeTransports {
		fx.allowed = []Transport{transport}
		_, err := fx.dialer().Dial("tcp", netip.AddrPortFrom(serverAddr, ln.l.config.Addr.Port()).String())
		require.ErrorIs(t, err, syscall.ECONNREFUSED, transport)
	}

	ln = listen(func(fd int) error { return syscall.BindToDevice(fd, "lo") })
	require.NoError(t, ln.TransportErr(TCP))
	for _, transport := range []Transport{SharedMemory, RDMA, Rsocket} {
		require.ErrorContains(t, ln.TransportErr(transport), "only TCP can be bound to interface lo")
	}
}

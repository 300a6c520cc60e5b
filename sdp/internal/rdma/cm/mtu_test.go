package cm

import (
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// listenLimiting listens with connections that are MTULimiters, and counts the requests.
func (fx *fixture) listenLimiting(config transport.ListenConfig, limit int, canLower bool) (transport.Listener, *atomic.Int32) {
	var requests atomic.Int32
	return fx.listenWith(config, func([]byte) (Conn, Reason) {
		requests.Add(1)
		return &testConn{node: fx.server, maxMTU: limit, canLowerMTU: canLower}, 0
	}), &requests
}

// dialAfresh gives each attempt a connection of its own, as the transports do.
func (fx *fixture) dialAfresh(route Route) (*testConn, error) {
	conn, err := fx.client.Dial(fx.t.Context(), route, func() Conn { return &testConn{node: fx.client} })
	c, _ := conn.(*testConn)
	return c, err
}

func TestBothEndsGetTheSmallestMTU(t *testing.T) {
	for name, c := range map[string]struct {
		client, server int // the ports'
		route, limit   int
		cannotLower    bool
		iwarp          bool
		want           int
		asked          []int
	}{
		"equal ports":                  {client: 4096, server: 4096, want: 4096},
		"a smaller dialler":            {client: 1024, server: 4096, want: 1024},
		"a smaller acceptor":           {client: 4096, server: 1024, want: 1024, asked: []int{1024}},
		"a limit on the route":         {client: 4096, server: 4096, route: 1500, want: 1024},
		"a route's limit that is met":  {client: 512, server: 4096, route: 2048, want: 512},
		"a route's limit that is high": {client: 4096, server: 512, route: 2048, want: 512, asked: []int{512}},
		"an acceptor's limit":          {client: 4096, server: 2048, limit: 1000, want: 512, asked: []int{512}},
		"a limit above the port's":     {client: 4096, server: 1024, limit: 9000, want: 1024, asked: []int{1024}},
		"a limit below any MTU":        {client: 4096, server: 4096, limit: 128, want: 256, asked: []int{256}},
		"a dialler that can't lower":   {client: 4096, server: 1024, limit: 512, cannotLower: true, want: 4096},
		"iWARP":                        {client: 4096, server: 1024, route: 512, limit: 256, iwarp: true},
	} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{IWARP: c.iwarp})
			fx.client.config.TOS, fx.client.config.HasTOS = 106, true
			fx.client.fake.SetMTU(c.client)
			fx.server.fake.SetMTU(c.server)
			// A rejected request must not use up the one slot.
			ln, requests := fx.listenLimiting(transport.ListenConfig{Backlog: 1}, c.limit, !c.cannotLower)
			var asked []int
			client, err := fx.dialAfresh(Route{Remote: service, MaxMTU: c.route, OnLowerMTU: func(mtu int) { asked = append(asked, mtu) }})
			require.NoError(t, err)
			assert.Equal(t, []int{c.want, c.want}, []int{client.ep.MTU(), fx.accept(ln).ep.MTU()})
			assert.Equal(t, c.asked, asked)
			assert.EqualValues(t, 1+len(c.asked), requests.Load())
			assert.Equal(t, fake.DialParams{TOS: 106, HasTOS: true, AckTimeout: 17, Retry: endpoint.Retries}, fx.client.fake.LastDial())
			assert.Empty(t, fx.server.faults)
		})
	}
}

func TestASmallerMTUKeepsTheSourceAddress(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.server.fake.SetMTU(1024)
	ln, _ := fx.listenLimiting(transport.ListenConfig{Addr: service6}, 0, true)
	source := netip.AddrPortFrom(clientAddr6, 7000)
	client, err := fx.dialAfresh(Route{Local: source, Remote: service6})
	require.NoError(t, err)
	_, remote := fx.accept(ln).ep.Addrs()
	assert.Equal(t, source, remote)
	assert.Equal(t, 1024, client.ep.MTU())
}

func TestADialFailsIfItCannotLowerTheMTU(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	_, requests := fx.listenLimiting(transport.ListenConfig{}, 0, true)
	_, err := fx.dial(Route{MaxMTU: 255})
	require.ErrorIs(t, err, syscall.EINVAL)
	require.ErrorContains(t, err, "lowering the RDMA path MTU from 4096 to 255")
	assert.Zero(t, requests.Load())
	fx.client.awaitIDs(t, 0)
}

func TestAListenerCannotKeepADialGoingRound(t *testing.T) {
	for name, c := range map[string]struct {
		rejects [][]byte
		offered []int
	}{
		"the same again": {[][]byte{mtuReject(1024), mtuReject(1024)}, []int{4096, 1024}},
		"a larger one":   {[][]byte{mtuReject(512), mtuReject(2048)}, []int{4096, 512}},
		"the largest":    {[][]byte{mtuReject(4096)}, []int{4096}},
		"an odd one":     {[][]byte{mtuReject(1000)}, []int{4096}},
		"none":           {[][]byte{MTUTooLarge.Bytes()}, []int{4096}},
		"ever smaller": {
			[][]byte{mtuReject(2048), mtuReject(1024), mtuReject(512), mtuReject(256), mtuReject(128)},
			[]int{4096, 2048, 1024, 512, 256},
		},
	} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{})
			peer := faketest.NewPeer(t, fx.network, fake.Options{})
			addr := netip.AddrPortFrom(peer.Addr, 80)
			id, err := peer.Manager.NewID()
			require.NoError(t, err)
			require.NoError(t, id.Bind(addr, false))
			require.NoError(t, id.Listen(1))
			result := start(func() error {
				_, err := fx.dialAfresh(Route{Remote: addr})
				return err
			})
			for i, reject := range c.rejects {
				event := peer.Next()
				require.Equal(t, verbs.EventConnectRequest, event.Type)
				assert.Equal(t, c.offered[i], event.ID.PathMTU())
				require.NoError(t, event.ID.Reject(reject))
			}
			err = receive(t, result)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			require.ErrorContains(t, err, "it takes no path MTU that we offered")
		})
	}
}

const goldenMTUReject = "SDPN\x09\x01\x04\x00"

func TestGoldenMTUReject(t *testing.T) {
	assert.Equal(t, []byte(goldenMTUReject), mtuReject(1024))
	assert.Equal(t, 1024, parseMTUReject([]byte(goldenMTUReject)))
}

func FuzzMTUReject(f *testing.F) {
	for _, seed := range []string{goldenMTUReject, goldenMTUReject[:7], "SDPN\x09\x01\xff\xff", "SDPN\x07\x01\x04\x00"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if mtu := parseMTUReject(data); mtu != 0 {
			require.Contains(t, []int{256, 512, 1024, 2048, 4096}, mtu)
			again := mtuReject(mtu)
			again[5] = data[5] // the listener's version may be any
			require.Equal(t, data[:len(again)], again)
		}
	})
}

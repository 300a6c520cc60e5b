package fake

import (
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/verbs"
)

// sendLarge sends a message of n bytes, for which the peer has posted a receive.
func sendLarge(from, to *end, n int) {
	data, room := []byte(strings.Repeat("x", n)), make([]byte, n)
	into := verbs.RecvRequest{Data: room, LKey: must(to.pd.Register(room, verbs.AccessLocal)).LKey()}
	require.NoError(to.tb, to.qp.PostRecv([]verbs.RecvRequest{into}))
	require.NoError(from.tb, from.post(verbs.SendRequest{Data: data, LKey: must(from.pd.Register(data, verbs.AccessLocal)).LKey(), Signal: true}))
}

func expectPasses(from, to *end, n int) {
	from.tb.Helper()
	sendLarge(from, to, n)
	from.expectCompletions(verbs.StatusSuccess)
	to.expectCompletions(verbs.StatusSuccess)
}

func expectLost(from, to *end, n int) {
	from.tb.Helper()
	sendLarge(from, to, n)
	from.expectCompletions()
	time.Sleep(from.host.timing.Load().Send)
	from.expectCompletions(verbs.StatusRetryExceeded)
	to.expectCompletions()
}

func TestLargePacketsAreLost(t *testing.T) {
	for name, limit := range map[string]func(*Host){
		"a smaller port": func(h *Host) { h.SetMTU(1024) },
		"a path's limit": func(h *Host) { h.DropPacketsOver(1024) },
	} {
		for _, o := range []Options{{}, {Deferred: true}} {
			run(t, name+" at the receiver", o, func(r *fixture) {
				limit(r.b.host)
				r.connect()
				require.Equal(r, []int{4096, 4096}, []int{r.a.id.PathMTU(), r.b.id.PathMTU()})
				expectPasses(r.a, r.b, 1024)
				expectLost(r.a, r.b, 1025)
			})
			run(t, name+" at the sender", o, func(r *fixture) {
				limit(r.b.host)
				r.connect()
				expectPasses(r.b, r.a, 1024)
				expectLost(r.b, r.a, 1025)
			})
		}
		run(t, name+" on iWARP", Options{IWARP: true}, func(r *fixture) {
			limit(r.b.host)
			r.connect()
			require.Zero(r, r.a.id.PathMTU())
			expectPasses(r.a, r.b, 9000)
		})
	}
	run(t, "until the fault ends", Options{}, func(r *fixture) {
		r.connect()
		r.b.host.DropPacketsOver(1024)
		require.Equal(r, 4096, must(r.b.id.PortMTU()))
		sendLarge(r.a, r.b, 9000)
		r.b.expectCompletions()
		r.b.host.DropPacketsOver(0)
		r.b.expectCompletions(verbs.StatusSuccess)
	})
}

func TestASmallPathMTUSplitsLargeSends(t *testing.T) {
	run(t, "from the dialler's port", Options{MTU: 1024}, func(r *fixture) {
		r.b.host.SetMTU(4096)
		r.connect()
		require.Equal(r, []int{1024, 4096}, []int{r.b.id.PathMTU(), must(r.b.id.PortMTU())})
		expectPasses(r.b, r.a, 9000)
	})
	run(t, "from a copied route", Options{}, func(r *fixture) {
		r.b.host.DropPacketsOver(1024)
		r.a.resolve(service)
		first := r.a.id
		r.a.id = must(r.a.cm.NewID())
		require.NoError(r, r.a.id.ResolveAddr(netip.AddrPort{}, service, 0))
		r.a.expect(verbs.EventAddrResolved, 0)
		require.ErrorIs(r, r.a.id.CopyRoute(first, 255), syscall.EINVAL)
		require.NoError(r, r.a.id.CopyRoute(first, 1500))
		r.a.expect(verbs.EventRouteResolved, 0)
		r.a.createQP()
		require.NoError(r, r.a.id.Connect(verbs.ConnParams{}))
		r.b.takeRequest()
		require.NoError(r, r.b.id.Accept(verbs.ConnParams{}))
		r.a.expect(verbs.EventEstablished, 0)
		expectPasses(r.a, r.b, 9000)
		require.Empty(r, r.net.Violations())
		require.ErrorIs(r, first.CopyRoute(r.a.id, 256), syscall.EINVAL, "a route can't be changed")
	})
}

//go:build linux && cgo

package verbs

import (
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// resolveAddr returns an id that has a traffic class and an address, but no route yet.
func resolveAddr(t *testing.T, m *Manager, dst netip.AddrPort) *ID {
	t.Helper()
	id := own(m.NewID())(t)
	require.NoError(t, id.SetTOS(106))
	require.NoError(t, id.ResolveAddr(netip.AddrPort{}, dst, testkit.Timeout))
	await(t, m, EventAddrResolved)
	if id.Device().IWARP() {
		t.Skip("iWARP has no path MTU")
	}
	return id
}

func TestCopyRouteLowersThePathMTU(t *testing.T) {
	for _, variable := range []string{"SDP_TEST_ADDR", "SDP_TEST_ADDR6"} {
		t.Run(variable, func(t *testing.T) {
			ip := deviceAddr(t, variable)
			m := own(Open())(t)
			dst := listen(t, m, ip).LocalAddr()
			first := resolveAddr(t, m, dst)
			require.NoError(t, first.SetAckTimeout(20)) // well above the delay that a device adds for its own acknowledgements
			require.NoError(t, first.ResolveRoute(testkit.Timeout))
			await(t, m, EventRouteResolved)
			port := must(first.PortMTU())(t)
			require.Equal(t, port, first.PathMTU())
			require.NoError(t, first.Close())

			for limit, want := range map[int]int{256: 256, 1000: 512, 9000: port} {
				id := resolveAddr(t, m, dst)
				require.Zero(t, id.PathMTU())
				require.NoError(t, id.CopyRoute(first, limit))
				require.Same(t, id, await(t, m, EventRouteResolved).ID)
				// The record has come back from the kernel, which must have kept all else.
				path, original := id.cachedInfo().path, first.cachedInfo().path
				path.mtu = original.mtu
				assert.Equal(t, original, path)

				client := newEnd(t, id, 1)
				require.NoError(t, client.Connect(ConnParams{Retry: 6}))
				server := newEnd(t, own(await(t, m, EventConnectRequest).ID, nil)(t), 2)
				assert.Equal(t, []int{want, want, port}, []int{client.PathMTU(), server.PathMTU(), must(server.PortMTU())(t)})
				theirs := server.cachedInfo().path
				assert.Equal(t, [2]int{int(path.traffic_class), int(path.packet_life_time)}, [2]int{int(theirs.traffic_class), int(theirs.packet_life_time)})
				require.NoError(t, server.Accept(ConnParams{}))
				await(t, m, EventEstablished)
				await(t, m, EventEstablished)

				copy(client.mem, testkit.PatternAt(0, len(client.mem)))
				require.NoError(t, server.qp.PostRecv([]RecvRequest{{Data: server.mem, LKey: server.mr.LKey()}}))
				require.NoError(t, client.qp.PostSend([]SendRequest{{Data: client.mem, LKey: client.mr.LKey()}}))
				require.Equal(t, []Completion{{Len: uint32(len(client.mem))}}, server.completions(t, 1))
				require.NoError(t, testkit.Check(0, server.mem))
			}
		})
	}
}

func TestCopyRouteRefusesWhatCannotWork(t *testing.T) {
	dst, dst6 := netip.AddrPortFrom(deviceAddr(t, "SDP_TEST_ADDR"), 80), netip.AddrPortFrom(deviceAddr(t, "SDP_TEST_ADDR6"), 80)
	m := own(Open())(t)
	idle, id, routed := own(m.NewID())(t), resolveAddr(t, m, dst), resolve(t, m, dst)
	for name, err := range map[string]error{
		"from no id":             id.CopyRoute(nil, 256),
		"from an id without one": id.CopyRoute(id, 256),
		"from another address":   id.CopyRoute(resolve(t, m, dst6), 256),
		"too small an MTU":       id.CopyRoute(routed, 255),
		"to an idle id":          idle.CopyRoute(routed, 256),
		"to an id that has one":  routed.CopyRoute(routed, 256),
	} {
		assert.ErrorIs(t, err, syscall.EINVAL, name)
	}
	_, err := idle.PortMTU()
	require.ErrorIs(t, err, syscall.EINVAL)
	require.NoError(t, id.Close())
	_, err = id.PortMTU()
	require.ErrorIs(t, err, os.ErrClosed)
	require.ErrorIs(t, id.CopyRoute(routed, 256), os.ErrClosed)
}

package rdma

import (
	"math"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func TestAnInvalidVariableAtTheFirstUseLeavesNoTrace(t *testing.T) {
	addr := netip.MustParseAddrPort("127.77.0.1:80")
	d := NewDriver(Config{Host: fake.NewNetwork().AddHost(fake.Options{}, addr.Addr())})
	t.Setenv("SDP_MAX_PINNED", "2MiB")
	t.Setenv("SDP_WORKERS", "-1")
	_, err := d.Listen(transport.ListenConfig{Addr: addr})
	require.ErrorContains(t, err, "SDP_WORKERS")

	t.Setenv("SDP_WORKERS", "")
	ln, err := d.Listen(transport.ListenConfig{Addr: addr})
	require.NoError(t, err)
	require.NoError(t, ln.Close())
	var usage transport.Usage
	d.AddUsage(&usage)
	require.EqualValues(t, 2<<20, usage.PinnedBudget)
}

func TestLargerPagesLeaveMoreOfTheLimitForQueues(t *testing.T) {
	const mib = 1 << 20
	for _, c := range []struct {
		limit    uint64
		pageSize int
		want     int64
	}{
		{8 * mib, 4 << 10, 6 * mib}, {8 * mib, 16 << 10, 4 * mib}, {8 * mib, 64 << 10, 2 * mib},
		{64 * mib, 64 << 10, 34 * mib}, {64 << 10, 4 << 10, 48 << 10}, {math.MaxUint64, 64 << 10, maxDefaultPinned},
	} {
		require.Equal(t, c.want, defaultBudget(c.limit, c.pageSize), "%+v", c)
	}
}

func TestRelaxedOrderingIsOnlyForThoseWhoAsk(t *testing.T) {
	for value, want := range map[string]int{"": 0, "on": 1} {
		t.Setenv("SDP_RELAXED_ORDERING", value)
		addr := netip.MustParseAddrPort("127.77.0.1:80")
		host := faketest.AddHost(t, fake.NewNetwork(), fake.Options{}, addr.Addr())
		d, config := NewDriver(Config{Host: host, Peers: &peers.Table{}}), transport.Config{Allowed: settings.RDMA.Only()}
		ln, err := d.Listen(transport.ListenConfig{Config: config, Addr: addr})
		require.NoError(t, err)
		s, err := d.Dial(t.Context(), transport.DialConfig{Config: config, Remote: addr})
		require.NoError(t, err)
		s.Abort()
		require.NoError(t, ln.Close())
		require.Equal(t, [2]int{1, want}, [2]int{host.Made().MRs, host.Made().RelaxedMRs})
	}
}

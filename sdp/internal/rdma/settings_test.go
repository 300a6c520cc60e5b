package rdma

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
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

package provider

import (
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/verbs"
)

// Callers compare these interface values with each other and with nil.
func TestSystemIdentities(t *testing.T) {
	addr := os.Getenv("SDP_TEST_ADDR")
	if addr == "" {
		t.Skip("needs an RDMA device: set SDP_TEST_ADDR to its address")
	}
	closeLater := func(c interface{ Close() error }, err error) {
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, c.Close()) })
	}
	m, err := System().Open()
	closeLater(m, err)
	listener, err := m.NewID()
	closeLater(listener, err)
	require.Equal(t, Device(nil), listener.Device())
	require.NoError(t, listener.Bind(netip.AddrPortFrom(netip.MustParseAddr(addr), 0), false))

	id, err := m.NewID()
	closeLater(id, err)
	require.NoError(t, id.ResolveAddr(netip.AddrPort{}, listener.LocalAddr(), 10*time.Second))
	event, err := m.Next()
	require.NoError(t, err)
	require.Equal(t, verbs.EventAddrResolved, event.Type)
	require.True(t, event.ID == id && event.Listener == nil && id.Device() == listener.Device())

	pd, err := id.Device().NewPD()
	closeLater(pd, err)
	channel, err := id.Device().NewChannel()
	closeLater(channel, err)
	cq, err := channel.NewCQ(0, 0, 1)
	require.True(t, cq == nil && err != nil)
	cq, err = channel.NewCQ(2, 0, 1)
	closeLater(cq, err)
	qp, err := id.NewQP(pd, cq, verbs.QPConfig{SendDepth: 1, RecvDepth: 1})
	closeLater(qp, err)
	require.NoError(t, qp.PostRecv(make([]verbs.RecvRequest, 1)))
}

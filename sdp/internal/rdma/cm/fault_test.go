package cm

import (
	"context"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A stuckConn fails in its first Advance, which comes when the endpoint arms its queue.
type stuckConn struct{ testConn }

func (c *stuckConn) Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error) {
	err := ep.Attach(ctx, c)
	if err == nil {
		_, err = ep.NewQP(ctx, nil, verbs.QPConfig{SendDepth: 1, RecvDepth: 1})
	}
	return verbs.ConnParams{}, err
}

func (*stuckConn) Advance() error { return errTest }

func TestAFailureWhileArmingIsReportedOnce(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.listenWith(transport.ListenConfig{}, func([]byte) (Conn, Reason) { return &stuckConn{}, 0 })
	_, err := fx.dial(Route{})
	require.Error(t, err)
	require.ErrorContains(t, receive(t, fx.server.faults), errTest.Error())
	fx.server.awaitIDs(t, 1)
	assert.Empty(t, fx.server.faults)
}

func TestADeviceThatDoesNotOpenIsReportedWithNoPeer(t *testing.T) {
	fx := newFixture(t, fake.Options{Unchecked: true}) // the second watcher is on purpose
	fx.server.config.Fault = func(remote netip.AddrPort, err error) {
		assert.Zero(t, remote)
		fx.server.faults <- err
	}
	fx.listen(transport.ListenConfig{})

	// A device can have only one watcher, so taking that place keeps it from opening.
	id, err := fx.server.newID()
	require.NoError(t, err)
	defer fx.server.closeID(id)
	require.NoError(t, id.Bind(netip.AddrPortFrom(service.Addr(), 0), false))
	watcher, err := id.Device().Watch()
	require.NoError(t, err)
	defer watcher.Close()

	assert.Equal(t, NoResources, fx.rejection(Route{}).Reason)
	assert.ErrorIs(t, receive(t, fx.server.faults), syscall.EBUSY)
}

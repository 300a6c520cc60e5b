package cm

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func TestAListenerLetsGoOfARemovedDeviceAndIsLost(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	for range 2 {
		ln := fx.listen(transport.ListenConfig{})
		c, err := fx.dial(Route{})
		require.NoError(t, err)
		awaitQueued(t, ln, 1)
		fx.server.fake.RemoveDevice("fake0")
		assert.Equal(t, syscall.ECONNRESET, c.failure(t))
		faults := receive(t, fx.server.faults).Error() + "\n" + receive(t, fx.server.faults).Error()
		assert.Contains(t, faults, "the RDMA device of the listener on "+service.String()+" was removed")
		fx.server.awaitIDs(t, 0)
		require.ErrorIs(t, ln.(*Listener).Err(), transport.ErrLost)

		require.ErrorIs(t, fx.accept(ln).failure(t), syscall.ECONNABORTED)
		_, err = ln.Accept()
		require.ErrorIs(t, err, transport.ErrLost)
		fx.server.fake.RestoreDevice("fake0")
	}
}

// useOnce has a connection come and go.
func (fx *fixture) useOnce(ln transport.Listener) {
	_, s := fx.connect(ln, Route{})
	s.ep.Discard()
}

func TestAUsedDeviceIsWatchedWhileOnlyAWildcardListens(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{Addr: wildcard})
	assert.Equal(t, 1, fx.server.fake.Live().IDs, "no device has been used")
	fx.useOnce(ln)
	fx.server.awaitIDs(t, 2)

	specific := fx.listen(transport.ListenConfig{Addr: netip.AddrPortFrom(service.Addr(), 81)})
	assert.Equal(t, 2, fx.server.fake.Live().IDs, "the new listener's id replaces the watch")
	require.NoError(t, specific.Close())
	assert.Equal(t, 2, fx.server.fake.Live().IDs, "the watch is back")

	require.NoError(t, ln.Close())
	fx.server.awaitIDs(t, 0)
}

func TestAWatchEndsWithItsDeviceAndTheWildcardGoesOn(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	ln := fx.listen(transport.ListenConfig{Addr: wildcard})
	for range 2 {
		fx.useOnce(ln)
		fx.server.awaitIDs(t, 2)
		testkit.Eventually(t, "the second id to be the watch", func() bool {
			fx.server.mu.Lock()
			defer fx.server.mu.Unlock()
			return fx.server.watches["fake0"] != nil && fx.server.watches["fake0"].id != nil
		})
		fx.server.fake.RemoveDevice("fake0")
		fx.server.awaitIDs(t, 1)
		fx.server.fake.RestoreDevice("fake0")
	}
	assert.Empty(t, fx.server.faults)
}

package rdma_test

import (
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
)

func TestEachDeviceCarriesSmallAndLargeMessages(t *testing.T) {
	t.Parallel()
	for _, p := range devicemodel.All() {
		t.Run(p.Name, func(t *testing.T) {
			fx := fakeSetup{device: fake.Playing(p)}.fixture(t, RDMA)
			c, s := fx.pair(t)
			for _, n := range []int{1, 16, 17, 80, 81, 220, 221, 1 << 20} {
				transfer(t, c, s, n)
				transfer(t, s, c, n)
			}
			assert.Equal(t, p.Inline > 0, fx.client.fake.Calls().Inline > 0)
		})
	}
}

func TestAPostThatIsRefusedAfterThePeerHasGoneIsAReset(t *testing.T) {
	t.Run("cxgb4", func(t *testing.T) { testRefusedPost(t, fake.Playing(devicemodel.Named("cxgb4"))) })
	// siw_post_send refuses only while the queue pair is on its way to the error state.
	t.Run("siw", func(t *testing.T) { testRefusedPost(t, fake.Options{IWARP: true, PostAfterError: syscall.ENOTCONN}) })
}

func testRefusedPost(t *testing.T, device fake.Options) {
	fx := fakeSetup{device: device}.fixture(t, RDMA)
	c, s := fx.pair(t)
	transfer(t, c, s, 1)
	fx.server.fake.Stop() // so that the post comes ahead of the event
	defer fx.server.fake.Continue()
	fx.client.fake.Kill()

	_, _ = io.WriteString(s, "x") // It takes the byte before the post fails.
	_, err := s.Read(make([]byte, 1))
	require.Equal(t, syscall.ECONNRESET, err)
	assert.Empty(t, fx.server.faults)
}

// A card's queues are outside the budget, so the limit can be reached while the budget has room.
func TestQueuesThatFillTheLockedMemoryLimitFailOnlyTheNextDial(t *testing.T) {
	const limit = 8 << 20
	device := fake.Playing(devicemodel.Named("mlx5-64k"))
	fx := fakeSetup{device: device, budget: limit / 4 * 3}.fixture(t, RDMA)
	fx.client.fake.SetMaxPinned(limit)
	ln := fx.listen(t)
	c, s := fx.connect(t, ln, RDMA)
	for range 59 {
		fx.connect(t, ln, RDMA)
	}
	_, err := fx.dial(ln)
	require.ErrorIs(t, err, mem.ErrNoMemory)
	transfer(t, c, s, 1<<20)

	c.abort()
	testkit.Eventually(t, "its queues to go", func() bool { return fx.client.fake.Live().CQs == 59 })
	fx.connect(t, ln, RDMA)
}

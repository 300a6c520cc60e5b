package rdma_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestPinnedMemoryFollowsTraffic(t *testing.T) {
	fx := fakeSetup{device: ordinary, budget: 6 << 20, configure: tickEvery(30 * time.Millisecond)}.fixture(t, RDMA)
	c, s := fx.pair(t)
	for range 100 {
		transfer(t, c, s, 64)
		transfer(t, s, c, 400)
	}
	require.EqualValues(t, baseSlab, fx.server.pinned(), "small messages need no growth")

	for range 2 {
		testkit.Eventually(t, "a window of 1 MiB", func() bool {
			transfer(t, c, s, 4<<20)
			return fx.server.pinned() >= baseSlab+18*64<<10
		})
		testkit.Eventually(t, "memory to come back", func() bool {
			transfer(t, c, s, 1) // a trickle must not keep it
			return fx.server.pinned() == baseSlab && fx.client.pinned() == baseSlab
		})
	}
	testkit.Eventually(t, "both ends to grow", func() bool {
		transfer(t, c, s, 4<<20)
		return min(fx.server.pinned(), fx.client.pinned()) > baseSlab
	})
	testkit.Eventually(t, "an idle connection to shrink", func() bool { return fx.server.pinned()+fx.client.pinned() == 2*baseSlab })
	testkit.Eventually(t, "the budget to agree", func() bool { return fx.server.usage().PinnedBytes == baseSlab })
}

func TestOnlyOneDialWaitsForAStoppedPeersMemory(t *testing.T) {
	f := fakeSetup{device: ordinary, budget: 1 << 20, configure: tickEvery(time.Hour)}
	fx := f.fixture(t, RDMA)
	c, s := fx.pair(t)
	transfer(t, s, c, 4<<20)
	fx.server.fake.Stop()
	defer fx.server.fake.Continue()

	third := *fx
	third.server = fakeSetup{device: ordinary}.node(t, fx.network, clientAddr.Next())
	ln := third.listen(t)
	for {
		c, err := fx.dial(ln)
		if err != nil {
			require.ErrorIs(t, err, syscall.ENOMEM)
			break
		}
		own(t, c, err, RDMA)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second) // less than a recall may take
	defer cancel()
	_, err := fx.client.Dial(ctx, fx.dialConfig(ln.addr))
	require.ErrorIs(t, err, syscall.ENOMEM)
}

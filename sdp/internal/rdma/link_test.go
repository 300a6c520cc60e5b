package rdma_test

import (
	"context"
	"io"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	linkRate      = 200e9
	linkRoundTrip = 100 * time.Microsecond
)

// shareOfLink moves n bytes in writes of a size, and returns their rate as a share of the link's.
// Both programs do all that they can between two events of the link, which takes no virtual time.
func shareOfLink(t *testing.T, link *fake.Link, from, to transport.Stream, size, n int) float64 {
	out, in := make([]byte, size), make([]byte, size)
	start, deadline := link.Now(), time.Now().Add(testkit.Timeout)
	for rest, got := out, 0; got < n; {
		wrote := must[int](t)(from.Write(rest))
		if rest = rest[wrote:]; len(rest) == 0 {
			rest = out
		}
		read := must[int](t)(to.Read(in))
		if got += read; wrote == 0 && read == 0 && (rdma.Registering(from) || rdma.Registering(to) || !link.Step()) {
			require.True(t, time.Now().Before(deadline), "nothing is on its way")
			runtime.Gosched() // for a worker, or a registration, which takes no virtual time either
		}
	}
	return float64(8*n) / (link.Now() - start).Seconds() / linkRate
}

// movablePair returns the ends of a connection that keeps its messages, as one with a companion does.
func (fx *fixture) movablePair(t *testing.T) (client, server transport.Path) {
	fx = fx.allowing(RDMA, settings.TCP)
	ln := fx.listenWith(t, transport.ListenConfig{
		Prove: func(_ context.Context, _ transport.Channel, p transport.Path) (transport.Stream, error) {
			return p, nil
		},
	})
	config := fx.dialConfig(ln.addr)
	config.Wait = testkit.Timeout
	claim := must[transport.Claim](t)(fx.client.Claim(t.Context(), config))
	client = ownPath(t, must[transport.Stream](t)(claim.Connect(t.Context())).(transport.Path))
	return client, ownPath(t, must[transport.Stream](t)(ln.Accept()).(transport.Path))
}

func TestOneConnectionFillsAFastLink(t *testing.T) {
	// The fake's checksums would take most of the time, and other tests check these buffers.
	fx := fakeSetup{device: fake.Options{Unchecked: true}, configure: tickEvery(time.Hour)}.fixture(t, RDMA)
	c, s := fx.movablePair(t)
	require.Equal(t, RDMA, c.Transport())
	link := fx.network.UseLink(linkRate, linkRoundTrip)

	before := shareOfLink(t, link, c, s, 64<<10, rdma.FastAfter-1<<20)
	assert.Less(t, before, 0.5, "the model should hold back a connection with the smaller buffers")
	assert.Less(t, fx.server.pinned(), int64(2<<20))
	testkit.Eventually(t, "the largest buffers", func() bool {
		shareOfLink(t, link, c, s, 64<<10, 16<<20)
		return fx.server.pinned() > 5<<20
	})
	for _, size := range []int{16 << 10, 64 << 10, 1 << 20} {
		share := shareOfLink(t, link, c, s, size, 96<<20)
		t.Logf("writes of %d KiB: %.1f%% of the link, and %.1f%% with the smaller buffers", size>>10, 100*share, 100*before)
		assert.GreaterOrEqual(t, share, 0.9)
		assert.Less(t, share, 1.0)
	}
}

func TestTheLargestBuffersCarryTheRightBytes(t *testing.T) {
	t.Run("fake", func(t *testing.T) {
		growToTheLargest(t, fakeSetup{device: ordinary, configure: tickEvery(time.Hour)}.fixture(t, RDMA))
	})
	t.Run("device", func(t *testing.T) {
		addr, err := netip.ParseAddr(os.Getenv("SDP_TEST_ADDR"))
		if err != nil {
			t.Skip("SDP_TEST_ADDR does not give the address of an RDMA device")
		}
		// With so long a tick, even a software device is fast enough.
		n := node{addr: addr}
		n.Driver = rdma.NewDriver(rdma.Config{Peers: &peers.Table{}, Manager: cm.Config{Fault: n.onFault, MemoryTick: time.Hour, Account: &faketest.Account{}}})
		growToTheLargest(t, &fixture{server: n, client: n, want: RDMA, allowed: RDMA.Only()})
	})
}

func growToTheLargest(t *testing.T, fx *fixture) {
	c, s := fx.pair(t)
	out, in := make([]byte, 1<<20), make([]byte, 1<<20)
	for range rdma.FastAfter / len(out) { // The peer takes each whole before it reads.
		must[int](t)(c.Write(out))
		must[int](t)(io.ReadFull(s, in))
	}
	testkit.Eventually(t, "the largest buffers", func() bool {
		transfer(t, c, s, 6<<20+1)
		return fx.server.usage().PinnedBytes > 6<<20
	})
	for _, size := range []int{1, 256<<10 + 32, 256<<10 + 33, 6 << 20} {
		transfer(t, c, s, size)
		transfer(t, s, c, size)
	}
}

func TestLargeCopiesLeaveTheLockToTheOtherDirection(t *testing.T) {
	if min(runtime.GOMAXPROCS(0), runtime.NumCPU()) < 2 {
		t.Skip("nothing can look during a copy without a second processor")
	}
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.pair(t)
	var stop atomic.Bool
	var sent, got testkit.Stream
	done := make(chan error, 2)
	go func() {
		var err error
		for buffer := make([]byte, 64<<10); err == nil && !stop.Load(); {
			_, _ = sent.Read(buffer)
			_, err = c.Write(buffer)
		}
		done <- c.stream.CloseWrite()
	}()
	go func() {
		_, err := io.Copy(&got, s)
		done <- err
	}()
	var sawRead, sawWrite bool
	for deadline := time.Now().Add(testkit.Timeout); (!sawRead || !sawWrite) && time.Now().Before(deadline); runtime.Gosched() {
		reading, _ := rdma.Copying(s.stream)
		_, writing := rdma.Copying(c.stream)
		sawRead, sawWrite = sawRead || reading, sawWrite || writing
	}
	stop.Store(true)
	require.NoError(t, <-done)
	require.NoError(t, <-done)
	assert.True(t, sawRead, "the lock was never free during a Read's copy")
	assert.True(t, sawWrite, "the lock was never free during a Write's copy")
	assert.Equal(t, sent.Offset(), got.Offset())
}

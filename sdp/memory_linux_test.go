package sdp

import (
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
)

// baseSlab is the memory of up to eight idle connections.
const baseSlab = 64 << 10

func tickEvery(d time.Duration) func(*cm.Config) {
	return func(c *cm.Config) { c.MemoryTick = d }
}

func (n node) pinned() int64 { return n.fake.Live().Pinned }

// fill writes until the peer has taken want bytes and takes no more.
func fill(t *testing.T, c net.Conn, data []byte, want int) {
	t.Helper()
	_, err := c.Write(data[:want])
	require.NoError(t, err)
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	n, err := c.Write(data[want:])
	require.Error(t, err)
	require.Zero(t, n)
}

// capacity is how far an rdma writer gets ahead of its reader.
const capacity = 4 << 20

func TestAStalledReaderPinsNothingExtra(t *testing.T) {
	fx := fakeSetup{device: ordinary, configure: tickEvery(20 * time.Millisecond)}.fixture(t, RDMA)
	c, s := fx.pair(t)
	data := testkit.Pattern(1, 6<<20)
	shrunk := func() bool { return fx.server.pinned() == baseSlab }
	fill(t, c, data, capacity)
	testkit.Eventually(t, "the receives to shrink", shrunk)
	assert.Positive(t, c.Stats().CreditStalls)

	require.NoError(t, s.SetReadBuffer(5<<20))
	require.NoError(t, c.SetWriteDeadline(time.Time{}))
	fill(t, c, data[capacity:], 1<<20)
	testkit.Eventually(t, "the receives to shrink again", shrunk)

	require.NoError(t, c.Close())
	got, err := io.ReadAll(s)
	require.NoError(t, err)
	require.Equal(t, data[:5<<20], got)
}

func TestNewConnectionsCallMemoryBack(t *testing.T) {
	const budget = 3 << 20
	fx := fakeSetup{device: ordinary, budget: budget, configure: tickEvery(time.Hour)}.twoHosts(t)
	ln := fx.listen(t)
	c, s := fx.connect(t, ln, RDMA)
	transfer(t, c, s, 8<<20)
	transfer(t, s, c, 8<<20)
	require.Greater(t, fx.server.pinned(), int64(1<<20))

	var last net.Conn
	for range budget/(8<<10) - 1 {
		last, _ = fx.connect(t, ln, RDMA)
	}
	fx.connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"no-memory": 1}, fx.client.stats().Fallbacks)
	transfer(t, c, s, 1<<20) // slower, but it works

	d := fx.dialer()
	d.Transports = []Transport{RDMA}
	_, err := d.Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorContains(t, err, "SDP_MAX_PINNED")

	require.NoError(t, last.Close())
	testkit.Eventually(t, "room for a connection", func() bool {
		c, err := d.Dial("tcp", ln.Addr().String())
		return err == nil && TransportOf(own(t, c, err, RDMA)) == RDMA
	})
}

func TestBusyConnectionsShareALockedMemoryLimit(t *testing.T) {
	device := ordinary
	device.MaxPinned, device.Deferred = 512<<10, true // far less than the budget
	fx := fakeSetup{device: device, configure: tickEvery(20 * time.Millisecond)}.fixture(t, RDMA)
	ln := fx.listen(t)
	var wg sync.WaitGroup
	for range 12 {
		c, s := fx.connect(t, ln, RDMA)
		wg.Go(func() { transfer(t, c, s, 2<<20) })
		wg.Go(func() { transfer(t, s, c, 2<<20) })
	}
	wg.Wait()
	assert.Positive(t, fx.server.stats().Transports[RDMA].MemoryStalls)
}

// The reader holds bounce buffers, but the peer needs them back in order to send
// the credits that the other direction runs on.
func TestASlowReaderDoesNotHoldUpTheOtherDirection(t *testing.T) {
	eachFixture(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		_, err := c.Write(testkit.Pattern(2, 100<<10))
		require.NoError(t, err)
		var wg sync.WaitGroup
		wg.Go(func() {
			for b := make([]byte, 1); ; time.Sleep(time.Millisecond) {
				if _, err := s.Read(b); err != nil {
					return
				}
			}
		})
		transfer(t, s, c, 4<<20)
		assert.Less(t, s.Stats().BytesRead, uint64(100<<10))
		require.NoError(t, s.Close())
		wg.Wait()
	})
}

func TestRsocketKeepsWithinTheAccount(t *testing.T) {
	t.Parallel()
	each := int64(192<<10 + os.Getpagesize())
	a := faketest.ConfinedAccount(t, 3*each*3/2)
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	fx.server.useRDMA(fx.server.fake, cm.Config{MaxPinned: 1 << 30, MemoryTick: 20 * time.Millisecond, Account: a})
	ln := fx.allowing(Rsocket, TCP).listen(t)
	var last net.Conn
	for range 3 {
		last, _ = fx.connect(t, ln, Rsocket)
	}
	assert.Equal(t, 3*each, a.Taken())
	fx.allowing(Rsocket, TCP).connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"no-memory": 1}, fx.client.stats().Fallbacks)

	outward := Dialer{Transports: fx.allowed, stack: fx.server.stack}
	_, err := outward.Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorContains(t, err, "memory limit")

	require.NoError(t, last.Close())
	testkit.Eventually(t, "the charge to come back", func() bool { return a.Taken() == 2*each })
	fx.connect(t, ln, Rsocket)
}

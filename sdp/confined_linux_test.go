package sdp

import (
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
)

// ownWindow is what an rdma connection takes unread without the account's help.
const ownWindow = 8 << 10

// An account is that of a confined process.
type account struct{ limit, taken atomic.Int64 }

func (a *account) Confined() bool { return true }
func (a *account) Limit() int64   { return a.limit.Load() }
func (a *account) Return(n int64) { a.taken.Add(-n) }

func (a *account) Take(n int64) bool {
	if a.taken.Add(n) <= a.Limit() {
		return true
	}
	a.Return(n)
	return false
}

// confinedFixture has a confined server, whose account must be empty in the end.
func confinedFixture(t *testing.T, want Transport, limit int64) (*fixture, *account) {
	t.Parallel()
	a := &account{}
	a.limit.Store(limit)
	t.Cleanup(func() { testkit.Eventually(t, "the account to be empty", func() bool { return a.taken.Load() == 0 }) })
	fx := fakeSetup{device: ordinary}.fixture(t, want)
	fx.server.useRDMA(fx.server.fake, cm.Config{
		MaxPinned: 1 << 30, MemoryTick: 20 * time.Millisecond, Account: a,
	})
	return fx, a
}

func TestStalledReadersKeepWithinTheAccount(t *testing.T) {
	const conns, limit = 100, 2 << 20
	fx, a := confinedFixture(t, RDMA, limit)
	ln, data := fx.listen(t), testkit.Pattern(3, 300<<10)
	var servers []net.Conn
	var writers sync.WaitGroup
	for range conns {
		c, s := fx.connect(t, ln, RDMA)
		servers = append(servers, s)
		writers.Go(func() {
			_, err := c.Write(data)
			assert.NoError(t, err)
		})
	}
	written := func() int64 { return int64(fx.client.stats().Transports[RDMA].BytesWritten) }
	testkit.Eventually(t, "the writers to stall", func() bool { return written() > conns*ownWindow+limit/2-ownWindow })
	time.Sleep(50 * time.Millisecond)
	assert.LessOrEqual(t, written(), conns*ownWindow+a.taken.Load())
	assert.LessOrEqual(t, a.taken.Load(), int64(limit/2))

	c, s := fx.connect(t, ln, RDMA)
	transfer(t, c, s, 1<<20)
	transfer(t, s, c, 1<<20)

	got := make([]byte, len(data))
	for _, s := range servers {
		must[int](t)(io.ReadFull(s, got))
		require.Equal(t, data, got)
	}
	writers.Wait()
}

func TestUnreadBytesAreChargedOnlyUntilTheyAreRead(t *testing.T) {
	fx, a := confinedFixture(t, RDMA, 0)
	c, s := fx.pair(t)
	data := testkit.Pattern(4, 300<<10)
	fill(t, c, data, ownWindow)

	a.limit.Store(6 << 20)
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(testkit.Timeout)))
	fill(t, c, data[ownWindow:], 256<<10-ownWindow)
	assert.EqualValues(t, 256<<10-ownWindow, a.taken.Load())

	// They still count when the connection is down.
	require.NoError(t, c.Close())
	testkit.Eventually(t, "the queue pair to go", func() bool { return fx.server.fake.Live().QPs == 0 })
	assert.EqualValues(t, 256<<10-ownWindow, a.taken.Load())
	assert.Equal(t, data[:256<<10], must[[]byte](t)(io.ReadAll(s)))
	assert.Zero(t, a.taken.Load())
}

func TestAWindowThatThePeerCanNoLongerUseIsNotCharged(t *testing.T) {
	fx, a := confinedFixture(t, RDMA, 2<<20)
	c, s := fx.pair(t)
	transfer(t, c, s, 1<<20)
	require.NoError(t, c.CloseWrite())
	testkit.Eventually(t, "the charge to come back", func() bool { return a.taken.Load() == 0 })
	transfer(t, s, c, 1000)
}

func TestIdleConnectionsLeaveRoomForUnreadBytes(t *testing.T) {
	const limit = 2 << 20
	fx, a := confinedFixture(t, RDMA, limit)
	ln := fx.listen(t)
	for range 20 {
		c, s := fx.connect(t, ln, RDMA)
		transfer(t, c, s, 300<<10)
		assert.LessOrEqual(t, fx.server.pinned(), int64(3*baseSlab+limit/2))
	}
	testkit.Eventually(t, "buffers to come back", func() bool { return fx.server.pinned() == 3*baseSlab })
	assert.Positive(t, a.taken.Load(), "busy connections got no larger window")
	assert.LessOrEqual(t, a.taken.Load(), int64(limit/4))
	c, _ := fx.connect(t, ln, RDMA)
	fill(t, c, testkit.Pattern(5, 300<<10), 256<<10)
}

func TestAnEmptyAccountOnlySlowsAConnection(t *testing.T) {
	fx, _ := confinedFixture(t, RDMA, 0)
	c, s := fx.pair(t)
	transfer(t, c, s, 1<<20)
	transfer(t, s, c, 1<<20)
	assert.EqualValues(t, baseSlab, fx.server.pinned())
}

func TestAConnectionThatIsNeverAcceptedReturnsItsCharge(t *testing.T) {
	for _, want := range []Transport{RDMA, Rsocket} {
		t.Run(want.String(), func(t *testing.T) {
			fx, a := confinedFixture(t, want, 6<<20)
			ln := fx.listen(t)
			for range 3 {
				c, err := fx.dialer().Dial("tcp", ln.Addr().String())
				must[int](t)(own(t, c, err, want).Write(make([]byte, 60<<10)))
				require.NoError(t, c.Close())
			}
			testkit.Eventually(t, "the queue pairs to go", func() bool { return fx.server.fake.Live().QPs == 0 })
			assert.Positive(t, a.taken.Load())
		})
	}
}

func TestRsocketKeepsWithinTheAccount(t *testing.T) {
	each := int64(192<<10 + os.Getpagesize())
	fx, a := confinedFixture(t, Rsocket, 2*3*each)
	ln := fx.allowing(Rsocket, TCP).listen(t)
	var last net.Conn
	for range 3 {
		last, _ = fx.connect(t, ln, Rsocket)
	}
	assert.Equal(t, 3*each, a.taken.Load())
	fx.allowing(Rsocket, TCP).connect(t, ln, TCP)
	assert.Equal(t, map[string]uint64{"no-memory": 1}, fx.client.stats().Fallbacks)

	outward := Dialer{Transports: fx.allowed, stack: fx.server.stack}
	_, err := outward.Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorContains(t, err, "memory limit")

	require.NoError(t, last.Close())
	testkit.Eventually(t, "the charge to come back", func() bool { return a.taken.Load() == 2*each })
	fx.connect(t, ln, Rsocket)
}

package rdma_test

import (
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
)

// ownWindow is what an rdma connection takes unread without the account's help.
const ownWindow = 8 << 10

// confinedFixture has a confined server, whose account must be empty in the end.
func confinedFixture(t *testing.T, want settings.Transport, limit int64) (*fixture, *faketest.Account) {
	return accountFixture(t, want, faketest.ConfinedAccount(t, limit))
}

const accountTick = 20 * time.Millisecond

// accountFixture has a server that draws on a, and whose memory ticks quickly.
func accountFixture(t *testing.T, want settings.Transport, a *faketest.Account) (*fixture, *faketest.Account) {
	fx := fakeSetup{device: ordinary}.fixture(t, want)
	configure := func(c *cm.Config) { c.MemoryTick, c.Account = accountTick, a }
	fx.server = fakeSetup{device: ordinary, configure: configure}.node(t, fx.network, clientAddr.Next())
	return fx, a
}

func TestStalledReadersKeepWithinTheAccount(t *testing.T) {
	eachAccount(t, 2<<20, stallReaders)
}

func stallReaders(t *testing.T, fx *fixture, a *faketest.Account) {
	const conns = 100
	portion := a.Limit() * 2 / 3
	ln, data := fx.listen(t), testkit.Pattern(3, 300<<10)
	var clients, servers []*conn
	var writers sync.WaitGroup
	for range conns {
		c, s := fx.connect(t, ln, RDMA)
		clients, servers = append(clients, c), append(servers, s)
		writers.Go(func() {
			_, err := c.Write(data)
			assert.NoError(t, err)
		})
	}
	written := func() (n int64) {
		for _, c := range clients {
			n += c.written.Load()
		}
		return n
	}
	// A writer that finishes leaves unused the room that it was granted for speed.
	testkit.Eventually(t, "the writers to stall", func() bool {
		return a.Taken() > portion-ownWindow && written() > conns*ownWindow+portion-a.Limit()/4
	})
	time.Sleep(50 * time.Millisecond)
	testkit.Eventually(t, "the receives to shrink", func() bool { return fx.server.pinned() == (conns+7)/8*baseSlab })
	assert.LessOrEqual(t, written(), conns*ownWindow+a.Taken())
	assert.LessOrEqual(t, a.Taken(), portion)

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
	data := testkit.Pattern(4, capacity+1)
	fill(t, c, data, ownWindow)

	a.SetLimit(6 << 20)
	fill(t, c, data[ownWindow:], capacity-ownWindow)
	charged := func() bool { return a.Taken() == capacity-ownWindow }
	testkit.Eventually(t, "only the unread bytes to be charged", charged)

	// They still count when the connection is down.
	c.close()
	fx.server.awaitNoQPs(t)
	testkit.Eventually(t, "the charge to stay", charged)
	assert.Equal(t, data[:capacity], must[[]byte](t)(io.ReadAll(s)))
	assert.Zero(t, a.Taken())
}

func TestAWindowThatThePeerCanNoLongerUseIsNotCharged(t *testing.T) {
	fx, a := confinedFixture(t, RDMA, 2<<20)
	c, s := fx.pair(t)
	transfer(t, c, s, 1<<20)
	require.NoError(t, c.stream.CloseWrite())
	testkit.Eventually(t, "the charge to come back", func() bool { return a.Taken() == 0 })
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
	assert.Positive(t, a.Taken(), "busy connections got no larger window")
	assert.LessOrEqual(t, a.Taken(), int64(limit/4))
	c, _ := fx.connect(t, ln, RDMA)
	must[int](t)(c.Write(make([]byte, limit*2/3-limit/4)))
}

func TestAnEmptyAccountOnlySlowsAConnection(t *testing.T) {
	fx, _ := confinedFixture(t, RDMA, 0)
	c, s := fx.pair(t)
	transfer(t, c, s, 1<<20)
	transfer(t, s, c, 1<<20)
	assert.EqualValues(t, baseSlab, fx.server.pinned())
}

func TestAConnectionThatIsNeverAcceptedReturnsItsCharge(t *testing.T) {
	t.Parallel()
	for protocol, want := range map[string]settings.Transport{"rdma": RDMA, "rsocket": Rsocket} {
		t.Run(protocol, func(t *testing.T) {
			fx, a := confinedFixture(t, want, 6<<20)
			ln := fx.listen(t)
			for range 3 {
				s, err := fx.dial(ln)
				c := own(t, s, err, want)
				must[int](t)(c.Write(make([]byte, 60<<10)))
				c.close()
			}
			fx.server.awaitNoQPs(t)
			assert.Positive(t, a.Taken())
		})
	}
}

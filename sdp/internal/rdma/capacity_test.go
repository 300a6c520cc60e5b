package rdma_test

import (
	"io"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// capacity is how far a writer gets ahead of its reader.
	capacity = 4 << 20
	// smallestAccount is the least that a process with memory to spare has.
	smallestAccount = 6 << 20
)

// eachAccount runs a test with a confined server and with one that is not.
func eachAccount(t *testing.T, limit int64, test func(*testing.T, *fixture, *faketest.Account)) {
	t.Parallel()
	t.Run("confined", func(t *testing.T) {
		fx, a := confinedFixture(t, RDMA, limit)
		test(t, fx, a)
	})
	t.Run("unconfined", func(t *testing.T) {
		fx, a := accountFixture(t, RDMA, &faketest.Account{})
		a.SetLimit(limit)
		test(t, fx, a)
	})
}

func awaitCharge(t *testing.T, a *faketest.Account, want int64) {
	t.Helper()
	testkit.Eventually(t, "the charge to settle", func() bool { return a.Taken() == want })
}

func TestAWriterFillsTheCapacityBeforeAccept(t *testing.T) {
	t.Parallel()
	for name, size := range map[string]int{"small writes": 100, "one write": capacity} {
		t.Run(name, func(t *testing.T) {
			eachAccount(t, smallestAccount, func(t *testing.T, fx *fixture, a *faketest.Account) {
				ln := fx.listen(t)
				stream, err := fx.dial(ln)
				c, data := own(t, stream, err, RDMA), testkit.Pattern(6, capacity)
				for p := range slices.Chunk(data, size) {
					must[int](t)(c.Write(p))
				}
				fill(t, c, data, 0)
				testkit.Eventually(t, "the receives to shrink", func() bool { return fx.server.pinned() == baseSlab })
				awaitCharge(t, a, capacity-ownWindow)

				got := make([]byte, capacity)
				must[int](t)(io.ReadFull(ln.accept(t, RDMA), got))
				require.Equal(t, data, got)
				awaitCharge(t, a, 0)
			})
		})
	}
}

func TestReceivesGrowWhileBytesPileUp(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.pair(t)
	for rest, deadline := make([]byte, capacity), time.Now().Add(testkit.Timeout); len(rest) > 0; runtime.Gosched() {
		require.True(t, time.Now().Before(deadline), "%d bytes did not fit", len(rest))
		// Messages stay small for as long as a registration takes, which depends on the host.
		if !rdma.Registering(c.stream) && !rdma.Registering(s.stream) {
			rest = rest[must[int](t)(c.stream.Write(rest)):]
		}
	}
	fill(t, c, make([]byte, 1), 0)
	assert.Less(t, fx.client.fake.Calls().Sent, capacity/(8<<10), "the smallest receives would take 8,700 messages")
	assert.Less(t, fx.server.pinned(), int64(512<<10))
}

func TestAReaderThatStopsLeavesTheWholeCapacity(t *testing.T) {
	eachAccount(t, smallestAccount, func(t *testing.T, fx *fixture, a *faketest.Account) {
		c, s := fx.pair(t)
		transfer(t, c, s, 3<<20)
		data := make([]byte, capacity+1)
		fill(t, c, data, capacity)
		must[int](t)(io.ReadFull(s, data[:1<<20]))
		fill(t, c, data, 1<<20)

		s.close()
		awaitCharge(t, a, 0)
	})
}

// The reader's last bytes are too few to be worth an update of their own.
func TestAFewBytesReadOnTheWayLeaveTheWholeCapacity(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	data := make([]byte, capacity+1)
	for _, first := range []int{4 << 10, 250 << 10, 500 << 10} {
		c, s := fx.pair(t)
		transfer(t, c, s, 4<<10)
		must[int](t)(c.Write(data[:first]))
		must[int](t)(io.ReadFull(s, data[:3000]))
		must[int](t)(c.Write(data[:capacity-first]))
	}
}

func TestSetReadBufferFixesTheCapacity(t *testing.T) {
	eachAccount(t, 64<<20, func(t *testing.T, fx *fixture, _ *faketest.Account) {
		for _, size := range []int{20_000, 1 << 20, 5 << 20} {
			c, s := fx.pair(t)
			s.stream.Tune(transport.Tuning{ReadBuffer: size})
			fill(t, c, make([]byte, size+1), size)
		}
	})
}

func TestWithNoMemoryLimitAReaderThatKeepsUpNeedsNoAccount(t *testing.T) {
	fx, a := accountFixture(t, RDMA, &faketest.Account{})
	a.SetLimit(1)
	c, s := fx.pair(t)
	transfer(t, c, s, 4<<10)
	must[int](t)(c.Write(make([]byte, 192<<10)))
}

// The ticks that come while the first bytes wait must not make the connection forget them.
func TestAReaderThatStartsLateNeedsNoAccountEither(t *testing.T) {
	fx, a := accountFixture(t, RDMA, &faketest.Account{})
	a.SetLimit(1)
	c, s := fx.pair(t)
	data := make([]byte, 192<<10)
	must[int](t)(c.Write(data[:4<<10]))
	time.Sleep(5 * accountTick)
	must[int](t)(io.ReadFull(s, data[:4<<10]))
	must[int](t)(c.Write(data))
}

package endpoint

import (
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// withEachLimit runs a test on both ways of sleeping.
func withEachLimit(t *testing.T, test func(t *testing.T, limit time.Duration)) {
	t.Run("with a limit", func(t *testing.T) { test(t, time.Hour) })
	t.Run("with none", func(t *testing.T) { test(t, transport.NoLimit) })
}

func (e *end) lockAndBlock(limit time.Duration) (over bool) {
	e.locked(func() { over = e.Block(limit) })
	return over
}

// block returns once a goroutine is asleep in Block. The channel gets its result.
func (e *end) block(limit time.Duration) <-chan bool {
	result := make(chan bool, 1)
	go func() { result <- e.lockAndBlock(limit) }()
	e.eventually("the caller to block", e.blocked.Load)
	return result
}

func (e *end) hasUnread() (has bool) {
	e.locked(func() { has = e.h.unread > 0 })
	return has
}

// readByBlocking takes one message, which arrives while the reader is asleep.
func (e *end) readByBlocking(limit time.Duration) {
	reader := start(func() {
		for !e.hasUnread() { // A worker's Wake can end the next Block too, and so can its timer.
			e.lockAndBlock(limit)
		}
	})
	e.eventually("the caller to block", e.blocked.Load)
	e.peer.Send(nil)
	receive(e.t, reader)
	e.locked(func() {
		require.Equal(e.t, 1, e.h.unread)
		e.h.unread = 0
		e.Advance()
	})
}

func TestABlockedReaderNeedsNoHandOff(t *testing.T) {
	withEachLimit(t, testABlockedReaderNeedsNoHandOff)
}

func testABlockedReaderNeedsNoHandOff(t *testing.T, limit time.Duration) {
	const rounds = 100
	fx := newFixture(t, fake.Options{})
	e := fx.unarmed()
	e.readByBlocking(limit)
	before := fx.host.Calls()
	for range rounds {
		e.readByBlocking(limit)
	}
	want := before
	if limit == transport.NoLimit {
		want.Wait += rounds
	} else {
		want.Block, want.Events = want.Block+rounds, want.Events+rounds
	}
	want.Arm, want.Poll, want.PostRecv = want.Arm+rounds, want.Poll+rounds, want.PostRecv+rounds
	assert.Equal(t, want, fx.host.Calls())
}

func TestTheWorkerGetsTheChannelBackWhenTheReaderGoes(t *testing.T) {
	withEachLimit(t, testTheWorkerGetsTheChannelBackWhenTheReaderGoes)
}

func testTheWorkerGetsTheChannelBackWhenTheReaderGoes(t *testing.T, limit time.Duration) {
	e := newFixture(t, fake.Options{}).open()
	for range 3 {
		e.readByBlocking(limit)
		e.eventually("the timer to stop", func() bool { return !e.polling.onTimer })
		require.False(t, e.worker.muted.Load())
		e.peer.Send(nil)
		e.eventually("the message", func() bool { return e.h.unread == 1 })
		e.locked(func() { e.h.unread = 0 })
	}
}

func TestBlockEnds(t *testing.T) {
	withEachLimit(t, testBlockEnds)
}

func testBlockEnds(t *testing.T, limit time.Duration) {
	for name, end := range map[string]func(*end){
		"by Wake":      func(e *end) { e.Wake(transport.In) },
		"by a failure": func(e *end) { e.fail(net.ErrClosed) },
		"when another caller takes the completion": func(e *end) {
			e.locked(func() {
				e.peer.Send(nil)
				e.Poll()
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := newFixture(t, fake.Options{}).unarmed()
			reader := e.block(limit)
			end(e)
			assert.True(t, receive(t, reader))
		})
	}
	t.Run("by an earlier Wake", func(t *testing.T) {
		e := newFixture(t, fake.Options{}).unarmed()
		e.Wake(transport.In)
		receive(t, start(func() { assert.True(t, e.lockAndBlock(limit)) }))
	})
	t.Run("at once if there are bytes", func(t *testing.T) {
		e := newFixture(t, fake.Options{}).unarmed()
		e.locked(func() { e.h.unread = 1 })
		receive(t, start(func() { assert.True(t, e.lockAndBlock(limit)) }))
	})
	t.Run("when it has lasted from one tick to the next", func(t *testing.T) {
		e := newFixture(t, fake.Options{}).unarmed()
		reader := e.block(limit)
		require.True(t, e.onTick())
		require.True(t, e.blocked.Load())
		e.onTick()
		assert.False(t, receive(t, reader))
		assert.False(t, e.worker.muted.Load())
	})
	t.Run("at its limit, and Wait takes over", func(t *testing.T) {
		e := newFixture(t, fake.Options{}).unarmed()
		require.False(t, e.lockAndBlock(time.Millisecond))
		reader := e.park(transport.In)
		e.peer.Send(nil)
		receive(t, reader)
	})
}

func TestAWriterIsWokenBesideABlockedReader(t *testing.T) {
	withEachLimit(t, testAWriterIsWokenBesideABlockedReader)
}

func testAWriterIsWokenBesideABlockedReader(t *testing.T, limit time.Duration) {
	e := newFixture(t, fake.Options{}).unarmed()
	reader, writer := e.block(limit), e.park(transport.Out)
	require.False(t, e.worker.muted.Load())
	e.Wake(transport.In)
	receive(t, reader)
	assert.False(t, e.lockAndBlock(limit), "the writer needs the worker")

	e.locked(func() { e.h.writable = true })
	e.peer.Send(nil)
	receive(t, writer)
}

func TestAChannelThatIsSharedIsNotMuted(t *testing.T) {
	withEachLimit(t, testAChannelThatIsSharedIsNotMuted)
}

func testAChannelThatIsSharedIsNotMuted(t *testing.T, limit time.Duration) {
	fx := newFixture(t, fake.Options{})
	fx.group.Workers = 1
	first := fx.unarmed()
	reader := first.block(limit)
	second := fx.open()
	second.peer.Send(nil)
	second.eventually("the newcomer's message", func() bool { return second.h.unread == 1 })

	first.peer.Send(nil)
	receive(t, reader)
	first.eventually("its own message", func() bool { return first.h.unread == 1 })
	first.locked(func() { first.h.unread = 0 })
	assert.False(t, first.lockAndBlock(limit))
	assert.False(t, first.worker.muted.Load())
}

// An unmuted channel has two takers, and either may get any event.
func TestABlockedReaderPassesOnAnotherEndpointsEvent(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.group.Workers = 1
	first := fx.unarmed()
	reader := first.block(transport.NoLimit)
	second := fx.open()
	second.worker.mu.Lock()
	second.worker.setMuted(true) // so that the worker loses
	second.worker.mu.Unlock()
	second.peer.Send(nil)
	second.eventually("the newcomer's message", func() bool { return second.h.unread == 1 })
	receive(t, reader)
}

// The program blocks, parks, polls and turns away at random, against the worker's real timer.
func TestNoMessageIsMissedBetweenBlockAndTheWorker(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	for range 1000 {
		sent := start(func() { e.peer.Send(nil) })
		n, limit := random.IntN(100), []time.Duration{time.Microsecond, time.Hour, transport.NoLimit}[random.IntN(3)]
		if n == 0 {
			testkit.Eventually(t, "the worker to take the message", e.hasUnread)
		}
		receive(t, start(func() {
			for !e.hasUnread() {
				switch {
				case n < 10:
					e.Ready(transport.In)
				case n < 20 || !e.lockAndBlock(limit):
					e.Wait(transport.In)
				}
			}
		}))
		receive(t, sent)
		e.locked(func() {
			require.True(t, e.polling.armed && !e.worker.muted.Load() || e.polling.onTimer)
			e.h.unread = 0
			e.Advance()
		})
	}
}

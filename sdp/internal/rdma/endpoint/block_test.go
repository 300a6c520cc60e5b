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

func (e *end) lockAndBlock(limit time.Duration) (over bool) {
	e.locked(func() { over = e.Block(limit) })
	return over
}

// block returns once a goroutine is asleep in Block. The channel gets its result.
func (e *end) block() <-chan bool {
	result := make(chan bool, 1)
	go func() { result <- e.lockAndBlock(time.Hour) }()
	e.eventually("the caller to block", e.blocked.Load)
	return result
}

func (e *end) hasUnread() (has bool) {
	e.locked(func() { has = e.h.unread > 0 })
	return has
}

// readByBlocking takes one message, which arrives while the reader is asleep.
func (e *end) readByBlocking() {
	reader := start(func() {
		for !e.hasUnread() { // A worker's Wake can end the next Block too.
			assert.True(e.t, e.lockAndBlock(time.Hour))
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
	const rounds = 100
	fx := newFixture(t, fake.Options{})
	e := fx.unarmed()
	e.readByBlocking()
	before := fx.host.Calls()
	for range rounds {
		e.readByBlocking()
	}
	want := before
	want.Block, want.Events, want.Arm = want.Block+rounds, want.Events+rounds, want.Arm+rounds
	want.Poll, want.PostRecv = want.Poll+rounds, want.PostRecv+rounds
	assert.Equal(t, want, fx.host.Calls())
}

func TestTheWorkerGetsTheChannelBackWhenTheReaderGoes(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	for range 3 {
		e.readByBlocking()
		e.eventually("the timer to stop", func() bool { return !e.polling.onTimer })
		require.False(t, e.worker.muted.Load())
		e.peer.Send(nil)
		e.eventually("the message", func() bool { return e.h.unread == 1 })
		e.locked(func() { e.h.unread = 0 })
	}
}

func TestBlockEnds(t *testing.T) {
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
			reader := e.block()
			end(e)
			assert.True(t, receive(t, reader))
		})
	}
	t.Run("by an earlier Wake", func(t *testing.T) {
		e := newFixture(t, fake.Options{}).unarmed()
		e.Wake(transport.In)
		receive(t, start(func() { assert.True(t, e.lockAndBlock(time.Hour)) }))
	})
	t.Run("at once with a limit of 0, having polled and armed", func(t *testing.T) {
		fx := newFixture(t, fake.Options{})
		e := fx.unarmed()
		e.peer.Send(nil)
		require.True(t, e.lockAndBlock(0))
		e.locked(func() { e.h.unread = 0 })
		require.False(t, e.lockAndBlock(0))
		e.locked(func() { assert.True(t, e.polling.armed) })
		assert.Zero(t, fx.host.Calls().Block)
	})
	t.Run("at its limit, and Wait takes over", func(t *testing.T) {
		e := newFixture(t, fake.Options{}).unarmed()
		require.False(t, e.lockAndBlock(time.Millisecond))
		reader := e.park(transport.In)
		e.peer.Send(nil)
		receive(t, reader)
	})
}

// The reader's deadline may have passed before the bytes were sent.
func TestAWakeIsNotHiddenByBytesThatFollowIt(t *testing.T) {
	e := newFixture(t, fake.Options{}).unarmed()
	e.Wake(transport.In)
	require.True(t, e.lockAndBlock(time.Hour))
	e.locked(func() { assert.True(t, e.Woken(), "before Block") })

	e.readByBlocking()
	e.locked(func() { assert.False(t, e.Woken()) })

	reader := e.block()
	e.locked(func() {
		e.Wake(transport.In)
		e.peer.Send(nil)
	})
	receive(t, reader)
	e.locked(func() { assert.True(t, e.Woken(), "during Block") })
}

func TestAWriterIsWokenBesideABlockedReader(t *testing.T) {
	e := newFixture(t, fake.Options{}).unarmed()
	reader, writer := e.block(), e.park(transport.Out)
	require.False(t, e.worker.muted.Load())
	e.Wake(transport.In)
	receive(t, reader)
	assert.False(t, e.lockAndBlock(time.Hour), "the writer needs the worker")

	e.locked(func() { e.h.writable = true })
	e.peer.Send(nil)
	receive(t, writer)
}

func TestAChannelThatIsSharedIsNotMuted(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.group.Workers = 1
	first := fx.unarmed()
	reader := first.block()
	second := fx.open()
	second.peer.Send(nil)
	second.eventually("the newcomer's message", func() bool { return second.h.unread == 1 })

	first.peer.Send(nil)
	receive(t, reader)
	first.eventually("its own message", func() bool { return first.h.unread == 1 })
	first.locked(func() { first.h.unread = 0 })
	assert.False(t, first.lockAndBlock(time.Hour))
	assert.False(t, first.worker.muted.Load())
}

// The program blocks, parks, polls and turns away at random, against the worker's real timer.
func TestNoMessageIsMissedBetweenBlockAndTheWorker(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	for range 1000 {
		sent := start(func() { e.peer.Send(nil) })
		n, limit := random.IntN(100), []time.Duration{time.Microsecond, time.Hour}[random.IntN(2)]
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

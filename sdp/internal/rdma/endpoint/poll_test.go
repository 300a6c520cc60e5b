package endpoint

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// unarmed returns an open endpoint that its worker has left unarmed, because the
// program is polling. The worker's timer never runs, so that the test does the ticking.
func (fx *fixture) unarmed() *end {
	e := fx.open()
	e.worker.mu.Lock()
	e.worker.interval = minTickInterval // as if the timer were running already
	e.worker.mu.Unlock()

	require.False(fx.t, e.Ready(transport.In))
	e.peer.Send(nil)
	e.eventually("the worker to take the event", func() bool { return e.h.unread == 1 })
	e.locked(func() {
		require.False(fx.t, e.polling.armed)
		require.True(fx.t, e.polling.onTimer)
		e.h.unread = 0
	})
	return e
}

func TestTheWorkerTakesCompletionsWhileTheProgramIsAway(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	for n := 1; n <= 2*recvDepth; n++ {
		e.peer.Send(nil)
		e.eventually("the message", func() bool { return e.h.unread == n })
	}
	e.locked(func() {
		assert.True(t, e.polling.armed)
		assert.False(t, e.polling.onTimer, "an idle endpoint must not keep the timer running")
	})
}

func TestOnePollTakesMoreThanABatch(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.locked(func() {
		for range 2*len(e.polling.batch) + 1 {
			e.peer.Send(nil)
		}
		e.Poll()
		assert.Equal(t, 2*len(e.polling.batch)+1, e.h.unread)
	})
}

func TestTicksArmTheQueueOnceTheProgramStopsPolling(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	e := fx.unarmed()
	arms := fx.host.Calls().Arm
	for range 3 {
		e.Ready(transport.In)
		require.True(t, e.onTick())
	}
	assert.Equal(t, arms, fx.host.Calls().Arm, "a program that polls needs no event")
	assert.True(t, e.h.readerExpectedInLastCall)

	assert.False(t, e.onTick())
	assert.Equal(t, arms+1, fx.host.Calls().Arm)
	assert.False(t, e.h.readerExpectedInLastCall, "the handler must hear that the reader has gone")
	e.peer.Send(nil)
	e.eventually("the message", func() bool { return e.h.unread == 1 })
}

func TestWaitFindsACompletionThatCameBeforeItArmed(t *testing.T) {
	e := newFixture(t, fake.Options{}).unarmed()
	e.peer.Send(nil)
	receive(t, start(func() { e.Wait(transport.In) }))
	e.locked(func() { assert.Equal(t, 1, e.h.unread) })
}

func TestTheQueueStaysArmedForWhateverWaits(t *testing.T) {
	for name, wait := range map[string]func(*end){
		"a parked writer": func(e *end) { e.park(transport.Out) },
		"a close":         func(e *end) { e.startClose() },
		"unsent bytes": func(e *end) {
			e.locked(func() {
				e.h.unsent = true
				e.ArmIfUnsent()
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := newFixture(t, fake.Options{}).unarmed()
			wait(e)
			for n := 1; n <= 3; n++ {
				e.locked(e.NoteRead) // which by itself would leave the queue unarmed
				e.peer.Send(nil)
				e.eventually("the message", func() bool { return e.h.unread == n })
			}
		})
	}
}

func TestAdvanceWakesOnlyTheSideThatCanGoOn(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	reader, writer := e.park(transport.In), e.park(transport.Out)
	e.peer.Send(nil)
	receive(t, reader)
	e.locked(func() {
		assert.True(t, e.polling.waiting[transport.Out])
		e.h.writable = true
		e.Advance()
	})
	receive(t, writer)
}

func TestWakeEndsTheCurrentWaitOrTheNext(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	reader := e.park(transport.In)
	e.Wake(transport.In)
	receive(t, reader)

	e.Wake(transport.Out)
	receive(t, start(func() { e.Wait(transport.Out) }))
}

// The program polls, parks and turns away at random, against the worker's real timer.
func TestARunningEndpointIsAlwaysArmedOrOnTheTimer(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	for range 1000 {
		if random.IntN(2) == 0 {
			e.Ready(transport.Side(random.IntN(2)))
		}
		e.peer.Send(nil)
		switch n := random.IntN(100); {
		case n == 0:
			time.Sleep(time.Duration(random.Int64N(int64(3 * minTickInterval))))
			fallthrough
		case n == 1:
			e.eventually("the worker to take the message", func() bool { return e.h.unread > 0 })
		case n < 50:
			receive(t, start(func() { e.Wait(transport.In) }))
			fallthrough
		default:
			for !e.Ready(transport.In) {
				require.Equal(t, open, e.stateNow())
			}
		}
		e.locked(func() {
			require.True(t, e.polling.armed || e.polling.onTimer)
			require.Equal(t, 1, e.h.unread)
			e.h.unread = 0
		})
	}
	e.eventually("the timer to stop", func() bool {
		e.worker.mu.Lock()
		defer e.worker.mu.Unlock()
		return e.polling.armed && !e.polling.onTimer && e.worker.interval == 0
	})
}

package endpoint

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func TestKeepAliveProbesALivePeerUntilItIsTurnedOff(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.peer.Host.Stop() // its device still answers
	e.locked(func() { e.SetKeepAlive(time.Millisecond, time.Millisecond) })
	e.eventually("several probes", func() bool { return e.h.probes >= 5 })
	e.locked(func() {
		e.SetKeepAlive(0, 0)
		e.h.probes = 0
		e.onKeepAlive() // as if the timer had been about to run
		assert.Zero(t, e.h.probes)
		assert.Equal(t, open, e.state)
	})
}

func TestKeepAliveWaitsForAWholeIdlePeriod(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.locked(func() {
		e.SetKeepAlive(time.Hour, time.Hour)
		e.onKeepAlive()
		assert.Zero(t, e.h.probes)
		e.keepalive.probed -= time.Hour
		e.onKeepAlive()
		assert.Equal(t, 1, e.h.probes)
	})
}

func TestKeepAliveGivesUpAtItsLimit(t *testing.T) {
	const limit = 30 * time.Millisecond
	fx := newFixture(t, fake.Options{})
	fx.host.SetTiming(fake.Timing{Send: 2 * testkit.Timeout}) // so that the device does not give up first
	e := fx.open()
	e.peer.Host.LinkDown()
	began := time.Now()
	e.locked(func() { e.SetKeepAlive(time.Millisecond, limit) })
	require.ErrorIs(t, e.failure(), syscall.ETIMEDOUT)
	assert.GreaterOrEqual(t, time.Since(began), limit)
	require.ErrorContains(t, receive(t, e.faults), "keepalive")
	assert.Equal(t, 1, e.h.probes, "the device repeats the probe by itself")
}

func TestABlockedWriterProbesUntilTheLinkFails(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.host.SetTiming(fake.Timing{Send: time.Millisecond})
	e := fx.open()
	writer := e.park(transport.Out)
	for n := 1; n <= 2; n++ {
		e.expire(&e.keepalive.persist)
		e.eventually("a probe, and the timer for the next", func() bool { return e.h.probes >= n && e.keepalive.persisting })
	}
	e.peer.Host.LinkDown()
	e.expire(&e.keepalive.persist)
	receive(t, writer)
	assert.Equal(t, syscall.ETIMEDOUT, e.failure())
}

func TestProbesStopWhenTheWriterGoesOn(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.park(transport.In)
	e.locked(func() { assert.False(t, e.keepalive.persisting, "a reader does not start the timer") })

	writer := e.park(transport.Out)
	e.Wake(transport.Out)
	receive(t, writer)
	e.locked(func() { e.h.probes = 0 })
	e.expire(&e.keepalive.persist)
	e.eventually("the timer to stop", func() bool { return !e.keepalive.persisting })
	e.locked(func() { assert.Zero(t, e.h.probes) })
}

func TestOnlyLongWaitsAreRoundedUp(t *testing.T) {
	assert.Equal(t, 7*time.Second, roundUp(7*time.Second))
	long := roundUp(8 * time.Second)
	assert.Greater(t, long, 8*time.Second)
	assert.LessOrEqual(t, long, 9*time.Second)
}

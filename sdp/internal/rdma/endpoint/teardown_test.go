package endpoint

import (
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestEachFailureTakesAnOpenEndpointDown(t *testing.T) {
	advanceFails := func(err error) func(*end) {
		return func(e *end) {
			e.locked(func() { e.h.advanceErr = err })
			e.peer.Send(nil)
		}
	}
	for name, c := range map[string]struct {
		cause func(*end)
		want  error
		text  string // of the fault; there is none without it
	}{
		"a reset":   {func(e *end) { e.fail(syscall.ECONNRESET) }, syscall.ECONNRESET, ""},
		"a discard": {(*end).Discard, net.ErrClosed, ""},
		"a flush":   {func(e *end) { assert.NoError(e.t, e.id.Disconnect()) }, syscall.ECONNRESET, ""},
		"a refused completion": {func(e *end) {
			e.locked(func() { e.h.completeErr = errTest })
			e.peer.Send(nil)
		}, errTest, errTest.Error()},
		"a failed verb":         {advanceFails(syscall.EINVAL), syscall.ECONNABORTED, syscall.EINVAL.Error()},
		"a verb with no device": {advanceFails(syscall.EIO), syscall.ECONNABORTED, "fake0 was removed"},
		"a protocol error":      {advanceFails(fmt.Errorf("%w: a lie", syscall.EPROTO)), syscall.EPROTO, "a lie"},
		"a message too long":    {func(e *end) { e.peer.Send([]byte{1}) }, syscall.EPROTO, "too long"},
		"an unanswered send": {func(e *end) {
			e.fx.host.SetTiming(fake.Timing{Send: time.Millisecond})
			e.peer.Host.LinkDown()
			e.locked(func() { e.Check(e.h.Probe()) })
		}, syscall.ETIMEDOUT, syscall.ETIMEDOUT.Error()},
		"a fatal event": {func(e *end) { e.Do(func() { e.onAsyncEvent(verbs.AsyncQPFatal) }) }, syscall.ECONNABORTED, "has failed"},
		"a forbidden write": {func(e *end) {
			assert.NoError(e.t, e.peer.QP.PostSend([]verbs.SendRequest{{Op: verbs.OpWrite, Data: []byte{1}, Inline: true}}))
		}, syscall.EPROTO, "forbids"},
	} {
		t.Run(name, func(t *testing.T) {
			// With no flushes, only the asynchronous event tells of the forbidden write.
			e := newFixture(t, fake.Options{WithholdFlush: name == "a forbidden write"}).open()
			reader, writer := e.park(transport.In), e.park(transport.Out)
			c.cause(e)
			require.ErrorIs(t, e.failure(), c.want)
			if c.text != "" {
				require.ErrorContains(t, receive(t, e.faults), c.text)
			}
			receive(t, reader)
			receive(t, writer)
			testkit.Eventually(t, "a failed side to be ready", func() bool { return e.Ready(transport.Out) })

			e.fail(syscall.EFAULT)
			e.await(released)
			require.ErrorIs(t, e.failure(), c.want, "only the first failure counts")
			assert.Empty(t, e.faults)
			e.Do(func() { t.Error("Do ran on an endpoint that is down") })
		})
	}
}

func TestAQueuedCompletionExplainsAResetBetter(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.locked(func() {
		e.h.completeErr = errTest
		e.peer.Send(nil)
		e.peer.Send(nil)
		e.Fail(syscall.ECONNRESET)
		assert.Equal(t, 1, e.h.unread, "a handler that has refused a completion gets no more")
	})
	assert.Equal(t, errTest, e.failure())
}

func TestNobodyLearnsOfAFaultBeforeItIsReported(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	reporting, mayReturn := make(chan struct{}), make(chan struct{})
	fx.group.Fault = func(netip.AddrPort, error) {
		close(reporting)
		<-mayReturn
	}
	e := fx.open()
	failer := start(func() { e.fail(errTest) })
	receive(t, reporting)
	caller := start(func() { e.Wait(transport.In) })
	select {
	case <-caller:
		t.Error("a caller returned while the report was still being made")
	case <-time.After(20 * time.Millisecond):
	}
	close(mayReturn)
	receive(t, failer)
	receive(t, caller)
}

func TestCloseWithNothingToDeliverGoesDownAtOnce(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.Lock()
	e.Close()
	assert.GreaterOrEqual(t, e.stateNow(), down)
	assert.Equal(t, net.ErrClosed, e.failure())
	assert.Empty(t, e.faults)
	e.peer.Next() // Established
	assert.Equal(t, verbs.EventDisconnected, e.peer.Next().Type)
}

func TestEachWayOutOfClosing(t *testing.T) {
	for name, c := range map[string]struct {
		cause func(*end)
		want  error
	}{
		"delivery": {func(e *end) {
			e.locked(func() { e.h.undelivered = false })
			e.peer.Send(nil)
		}, net.ErrClosed},
		"a reset":        {func(e *end) { e.fail(syscall.ECONNRESET) }, syscall.ECONNRESET},
		"the time limit": {func(e *end) { e.expire(&e.deadline) }, syscall.ETIMEDOUT},
	} {
		t.Run(name, func(t *testing.T) {
			e := newFixture(t, fake.Options{}).open()
			closer := e.startClose()
			c.cause(e)
			require.ErrorIs(t, e.failure(), c.want)
			receive(t, closer)
		})
	}
}

func TestCloseWaitsABoundedTimeAndThenDeliversInTheBackground(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	began := time.Now()
	receive(t, e.startClose())
	assert.GreaterOrEqual(t, time.Since(began), closeTimeout)
	assert.Equal(t, closing, e.stateNow())

	e.locked(func() { e.h.undelivered = false })
	e.peer.Send(nil)
	assert.Equal(t, net.ErrClosed, e.failure())
}

func TestHoldsPutOffTheTeardown(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	e, other := fx.open(), fx.open()
	e.locked(func() {
		e.Hold()
		e.Hold()
		e.Fail(syscall.ECONNRESET)
		e.Drop()
	})
	// A teardown that starts later has time to finish.
	other.Ended(syscall.ECONNRESET)
	testkit.Eventually(t, "the other id to be closed", func() bool { return fx.host.Live().IDs <= 1 })
	assert.Equal(t, down, e.stateNow())
	assert.Equal(t, 1, fx.host.Live().QPs)

	e.locked(e.Drop)
	e.await(released)
	assert.Zero(t, fx.host.Live().QPs)
}

func TestAHoldOnARunningEndpointTearsNothingDown(t *testing.T) {
	e := newFixture(t, fake.Options{}).open()
	e.locked(e.Hold)
	e.locked(e.Drop)
	reader := e.park(transport.In)
	e.peer.Send(nil)
	receive(t, reader)
	assert.Equal(t, open, e.stateNow())
}

func TestUnreadBytesStayChargedUntilTheProgramCloses(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	withUnread := func() *end {
		e := fx.open()
		e.locked(func() {
			require.True(t, e.Memory().RaiseCharge(100, mem.Needed))
			e.h.unread = 30
		})
		return e
	}
	e := withUnread()
	e.fail(syscall.ECONNRESET)
	e.await(released)
	assert.EqualValues(t, 30, fx.account.Taken())
	e.Lock()
	e.Close()
	assert.Equal(t, released, e.stateNow())
	assert.Zero(t, fx.account.Taken())

	e = withUnread()
	e.Discard()
	e.await(released)
	assert.Zero(t, fx.account.Taken())
}

package endpoint

import (
	"context"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/verbs"
)

func TestADiallerOpensWhenItIsEstablished(t *testing.T) {
	e := newFixture(t, fake.Options{}).resolved(hostAddr).attach()
	assert.Equal(t, connecting, e.stateNow())
	assert.Empty(t, e.handshakes)

	e.connect()
	assert.Equal(t, open, e.stateNow())
	require.NoError(t, e.handshake())
	assert.Equal(t, "reply", string(e.h.reply[:5]))
	local, remote := e.Addrs()
	assert.Equal(t, hostAddr, local.Addr())
	assert.Equal(t, e.peer.Addr, remote.Addr())

	e.endSetup(context.Canceled)
	assert.Equal(t, open, e.stateNow(), "it was too late to give up")
}

func TestADiallerThatGivesUpGoesDown(t *testing.T) {
	for name, prepare := range map[string]func(*end){
		"with no handler": func(*end) {},
		"with no queues":  func(e *end) { require.NoError(e.t, e.Attach(e.t.Context(), e.h)) },
		"with a request on its way": func(e *end) {
			require.NoError(e.t, e.attach().id.Connect(verbs.ConnParams{}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := newFixture(t, fake.Options{}).resolved(hostAddr)
			prepare(e)
			e.endSetup(errTest)
			assert.Equal(t, errTest, e.handshake())
			assert.Equal(t, errTest, e.failure())
			assert.Empty(t, e.faults, "the dial reports its own failure")
		})
	}
}

func TestAReplyThatTheHandlerRefusesFailsTheDial(t *testing.T) {
	e := newFixture(t, fake.Options{}).resolved(hostAddr).attach()
	e.h.establishedErr = errTest
	e.connect()
	assert.Equal(t, errTest, e.handshake())
	assert.Equal(t, down, e.stateNow())
	e.peer.Next() // Established
	assert.Equal(t, verbs.EventDisconnected, e.peer.Next().Type)
}

func TestAReplyToAFailedDialDisconnectsThePeer(t *testing.T) {
	e := newFixture(t, fake.Options{}).resolved(hostAddr).attach()
	e.fail(errTest) // the setup's hold keeps the id open
	e.connect()
	assert.Equal(t, errTest, e.handshake())
	assert.Nil(t, e.h.reply)
	e.peer.Next() // Established
	assert.Equal(t, verbs.EventDisconnected, e.peer.Next().Type)
}

func TestAnEndpointThatIsDownExpectsNoPeer(t *testing.T) {
	e := newFixture(t, fake.Options{}).resolved(hostAddr).attach()
	e.fail(errTest)
	assert.Equal(t, errTest, e.ExpectPeer())
	assert.Equal(t, down, e.stateNow())
}

func TestAnAcceptorOpensOnlyWhenTheDiallerConfirms(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	e := fx.accepting()
	e.Established(fx.next(e.id, verbs.EventEstablished).PrivateData)
	assert.Equal(t, accepting, e.stateNow())
	assert.Empty(t, e.handshakes)

	e.peer.Send(nil)
	require.NoError(t, e.handshake())
	e.locked(func() {
		assert.Equal(t, open, e.state)
		assert.Nil(t, e.notify, "there is no need for rdma_notify")
	})
}

func TestDataMayOvertakeTheEndOfTheHandshake(t *testing.T) {
	fx := newFixture(t, fake.Options{LateEstablished: true})
	fx.host.SetTiming(fake.Timing{Resend: testkit.Timeout})
	e := fx.accepting()
	e.peer.Send(nil)
	require.NoError(t, e.handshake())
	assert.Zero(t, fx.host.Calls().Notify, "rdma_notify is the last resort")

	e.expire(&e.notify)
	e.Established(fx.next(e.id, verbs.EventEstablished).PrivateData)
	assert.Equal(t, 1, fx.host.Calls().Notify)
	assert.Equal(t, open, e.stateNow())
}

func TestAnAcceptorTimesOutWithoutConfirmation(t *testing.T) {
	e := newFixture(t, fake.Options{}).accepting()
	e.expire(&e.deadline)
	require.ErrorIs(t, e.handshake(), syscall.ETIMEDOUT)
	require.ErrorContains(t, receive(t, e.faults), "never finished its handshake")
}

func TestAnAcceptorPollsBeforeItTimesOut(t *testing.T) {
	e := newFixture(t, fake.Options{}).accepting()
	e.worker.remove(e.Endpoint) // as if the worker had not run yet
	e.peer.Send(nil)
	e.expire(&e.deadline)
	require.NoError(t, e.handshake())
	assert.Equal(t, open, e.stateNow())
}

func TestAnAcceptorThatIsResetBeforeConfirmationHasNoConnection(t *testing.T) {
	e := newFixture(t, fake.Options{}).accepting()
	e.fail(syscall.ECONNRESET)
	assert.Equal(t, syscall.ECONNRESET, e.handshake())
}

func TestAnAcceptorThatIsResetAfterConfirmationKeepsTheBytes(t *testing.T) {
	e := newFixture(t, fake.Options{}).accepting()
	e.locked(func() { // the connection manager's event overtakes the completion
		e.peer.Send(nil)
		e.Fail(syscall.ECONNRESET)
		assert.Equal(t, 1, e.h.unread)
	})
	require.NoError(t, e.handshake())
	assert.Equal(t, syscall.ECONNRESET, e.failure())
}

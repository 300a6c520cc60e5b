package rdma_test

import (
	"io"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// holdCommands stops both ends' firmware until release is called, or the test ends.
func (fx *fixture) holdCommands(t *testing.T) (release func()) {
	server, client := fx.server.fake.HoldCommands(), fx.client.fake.HoldCommands()
	release = func() { server(); client() }
	t.Cleanup(release)
	return release
}

func (n node) awaitCommands(t *testing.T, least int) {
	t.Helper()
	testkit.Eventually(t, "commands to run side by side", func() bool {
		running, _ := n.fake.Commands()
		return running >= least
	})
}

func TestConnectionsWorkAndEndWhileTheFirmwareIsStuck(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	c, s := fx.connect(t, ln, RDMA)
	release := fx.holdCommands(t)
	defer release()

	// Each end wants larger buffers, and does without.
	transfer(t, c, s, 1<<20)
	transfer(t, s, c, 1<<20)
	fx.client.awaitCommands(t, 1)
	assert.EqualValues(t, baseSlab, fx.client.pinned())

	must[int](t)(c.Write([]byte("last")))
	c.close()
	assert.Equal(t, "last", string(must[[]byte](t)(io.ReadAll(s))))
}

func TestSetUpRunsInParallelAndApartFromTeardown(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.listen(t)
	fx.connect(t, ln, RDMA) // which keeps the device open
	var old []*conn
	for range 40 {
		c, _ := fx.connect(t, ln, RDMA)
		old = append(old, c)
	}
	// These leave registered memory behind, so that the dials need only queues.
	for _, c := range old[20:] {
		c.close()
	}
	testkit.Eventually(t, "the closed ones to go", func() bool { return fx.client.fake.Live().CQs == 21 })
	release := fx.client.fake.HoldCommands()
	defer release()
	for _, c := range old[:20] {
		c.close()
	}
	fx.client.awaitCommands(t, 4)

	var dials sync.WaitGroup
	for range 15 {
		dials.Go(func() {
			if s, err := fx.dial(ln); assert.NoError(t, err) {
				s.Close()
			}
		})
	}
	fx.client.awaitCommands(t, 4+8)
	release()
	dials.Wait()
	_, most := fx.client.fake.Commands()
	assert.LessOrEqual(t, most, 4+8+4, "each holds a thread: teardown, set-up and the handshakes' channels")
}

func TestBurstsRegisterNothingInTheSteadyState(t *testing.T) {
	const tick = 100 * time.Millisecond
	fx := fakeSetup{device: ordinary, configure: tickEvery(tick)}.fixture(t, RDMA)
	c, s := fx.pair(t)
	testkit.Eventually(t, "a burst after a pause to register nothing", func() bool {
		before := fx.server.fake.Made().MRs + fx.client.fake.Made().MRs
		time.Sleep(5 * tick) // in which the connection gives its buffers back
		transfer(t, c, s, 8<<20)
		return before == fx.server.fake.Made().MRs+fx.client.fake.Made().MRs
	})
	assert.Greater(t, fx.server.pinned(), int64(1<<20))
}

// The peer's Close counts on this, and so does its watch for stalls.
func TestWhatTheDeviceAcknowledgesAfterAStallIsStillReceived(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.movablePair(t)
	fx.client.fake.SetTiming(fake.Timing{Send: testkit.Timeout})
	fx.server.fake.DropPacketsOver(300)
	release := fx.client.fake.HoldCommands()
	defer release()
	failed := make(chan struct{})
	c.Watch(transport.Watch{Stall: 40 * time.Millisecond, Active: func() {}, Failed: func() { close(failed) }})
	require.Equal(t, 400, must[int](t)(c.Write(make([]byte, 400))))

	fx.client.awaitCommands(t, 1) // the disconnect
	require.Zero(t, must[int](t)(c.Write([]byte("x"))))
	require.Equal(t, 4, must[int](t)(s.Write([]byte("late"))))
	release()
	<-failed
	remains := c.Detach()
	assert.EqualValues(t, 4, remains.Received)
	assert.Equal(t, transport.Stalled, remains.Move)
	assert.Len(t, remains.Unacknowledged, 400)
}

func TestALostDisconnectIsSentAgain(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.pair(t)
	release := fx.client.fake.HoldCommands()
	defer release()
	c.close()
	fx.client.fake.LinkDown()
	release()
	fx.client.awaitNoQPs(t)
	time.Sleep(250 * time.Millisecond) // for which an idle device, and its last id, would stay open anyway
	fx.client.fake.LinkUp()
	fx.server.awaitNoQPs(t)
	_, err := s.Write([]byte("x"))
	require.ErrorIs(t, err, transport.ErrPeerClosed)
}

func TestACardMayBeNotReadyForAMoment(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.pair(t)
	fx.server.fake.BeNotReady(endpoint.RNRRetries)
	transfer(t, c, s, 1)

	fx.server.fake.BeNotReady(endpoint.RNRRetries + 1)
	must[int](t)(c.Write([]byte("x")))
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.EPROTO)
}

func TestAnIdleConnectionProbesWhenItsBondFailsOver(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	fx.client.fake.AddDevice("fake1")
	c, _ := fx.pair(t)
	fx.client.fake.SetTiming(fake.Timing{Send: time.Millisecond})
	fx.client.fake.LinkDown()
	fx.client.fake.FailOver(clientAddr, "fake1")
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
}

func TestTheDeviceKeepsTryingForAsLongAsStallAllows(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	for stall, exponent := range map[time.Duration]uint8{2 * time.Second: 17, 4 * time.Second: 18, time.Minute: 21} {
		ln := fx.listenWith(t, transport.ListenConfig{Config: transport.Config{Stall: stall}})
		config := fx.dialConfig(ln.addr)
		config.Stall = stall
		s, err := fx.client.Dial(t.Context(), config)
		own(t, s, err, RDMA)
		assert.Equal(t, exponent, fx.client.fake.LastDial().AckTimeout)
		assert.Equal(t, exponent, fx.server.fake.LastAccept().AckTimeout)
	}
}

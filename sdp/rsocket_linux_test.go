package sdp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

func TestConformanceFakeRsocket(t *testing.T) {
	for name, f := range map[string]fakeSetup{
		"ordinary":  {device: ordinary},
		"no inline": {device: fake.Options{Deferred: true, WithholdFlush: true, LateEstablished: true}},
	} {
		t.Run(name, func(t *testing.T) { f.fixture(t, Rsocket).conform(t, nil) })
	}
}

func TestConformanceDeviceRsocket(t *testing.T) {
	conformOnDevice(t, deviceFixture(t, Rsocket, "SDP_TEST_ADDR"))
}

// allowing returns the same two nodes with other transports allowed.
func (fx fixture) allowing(transports ...Transport) *fixture {
	fx.allowed = transports
	return &fx
}

func TestRsocketIsChosenOnlyWhenItMustBe(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	remote := fx.allowing(RDMA, Rsocket, TCP) // the default, between two hosts
	both := remote.listen(t)
	remote.connect(t, both, RDMA)
	fx.connect(t, both, Rsocket)

	c, s := fx.allowing().connect(t, fx.listen(t), Rsocket) // a default Dial
	transfer(t, c, s, 300<<10)

	_, err := fx.dialer().Dial("tcp", fx.allowing(RDMA).listen(t).Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, cm.NotOffered.String())
}

func TestRsocketCloseNeedsNothingFromAStoppedPeer(t *testing.T) {
	fx := fakeSetup{device: fake.Options{Deferred: true}}.fixture(t, Rsocket)
	c, s := fx.pair(t)
	fx.server.fake.Stop()
	sent := testkit.Pattern(1, 1<<20)
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
	n := 0
	for err := error(nil); err == nil; {
		var k int
		k, err = c.Write(sent[n:][:7])
		n += k
	}
	require.NoError(t, c.Close())
	testkit.Eventually(t, "the closed end to be freed", func() bool { return fx.client.stats().PinnedBytes == 0 })
	fx.server.fake.Continue()
	testkit.Eventually(t, "unread bytes to leave the ring", func() bool { return fx.server.stats().PinnedBytes == 0 })
	var got bytes.Buffer
	_, err := s.WriteTo(&got)
	require.NoError(t, err)
	require.Positive(t, n)
	require.Equal(t, sent[:n], got.Bytes())
}

func TestRsocketResetComesAfterTheAcceptedBytes(t *testing.T) {
	for name, end := range map[string]func(*fixture, *Conn){
		"killed":  func(fx *fixture, _ *Conn) { fx.client.fake.Kill() },
		"aborted": func(_ *fixture, c *Conn) { _, _ = c.SetLinger(0), c.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: fake.Options{Deferred: name == "aborted"}}.fixture(t, Rsocket)
			c, s := fx.pair(t)
			_, err := c.Write(testkit.Pattern(1, 5000))
			require.NoError(t, err)
			end(fx, c)
			got, err := io.ReadAll(s)
			require.ErrorIs(t, err, syscall.ECONNRESET)
			require.Equal(t, testkit.Pattern(1, 5000), got)
		})
	}
}

func TestRsocketKeepAliveFindsALinkFailure(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	c, _ := fx.pair(t)
	require.NoError(t, c.SetKeepAlivePeriod(time.Millisecond))
	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
}

func TestRsocketRoundTripsAreCheap(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, Rsocket)
	c, s := fx.pair(t)
	turns := func(n int, b []byte) (err error) {
		for i := 0; i < n && err == nil; i++ {
			if _, err = c.Write(b); err == nil {
				_, err = io.ReadFull(s, b)
			}
			c, s = s, c
		}
		return err
	}
	require.NoError(t, turns(1000, make([]byte, 64)))
	calls := fx.client.fake.Calls()
	assert.GreaterOrEqual(t, calls.Inline, 500)
	assert.Less(t, calls.Signalled, calls.Sent/4)
	// A run is just long enough for credit, or for a buffer, to come back each way.
	for n, b := range map[int][]byte{128: make([]byte, 64), 8: make([]byte, 20000)} {
		var err error
		testkit.AllocatesNothing(t, fmt.Sprint(len(b), " bytes"), 5, func() { err = errors.Join(err, turns(n, b)) })
		require.NoError(t, err)
	}
}

func TestAListenerThatRequiresTheProofSaysThatItLacksRsocket(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	lc := fx.listenConfig()
	lc.Verify = VerifyRequire
	for _, other := range []Transport{RDMA, TCP} {
		lc.Transports = []Transport{Rsocket, other}
		ln := fx.listenWith(t, lc)
		require.NoError(t, ln.TransportErr(other))
		require.ErrorContains(t, ln.TransportErr(Rsocket), "SDP_VERIFY=require")
	}
	lc.Transports = []Transport{Rsocket}
	_, err := lc.Listen(t.Context(), "tcp", fx.host+":0")
	require.ErrorContains(t, err, "SDP_VERIFY=require")
}

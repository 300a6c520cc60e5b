package sdp

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// eachFakeDevice runs a test on fake devices that deliver at once and later.
func eachFakeDevice(t *testing.T, test func(t *testing.T, fx *fixture)) {
	for name, device := range map[string]fake.Options{
		"prompt":   ordinary,
		"deferred": {Deferred: true, WithholdFlush: true},
	} {
		t.Run(name, func(t *testing.T) { test(t, fakeSetup{device: device}.fixture(t, RDMA)) })
	}
}

func TestCloseNeedsNothingFromAStoppedPeer(t *testing.T) {
	eachFakeDevice(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		fx.server.fake.Stop()
		data := testkit.Pattern(3, 64<<10)
		for i := range 1024 {
			_, err := c.Write(data[i : i+1])
			require.NoError(t, err, "a resting connection has room for 1 KiB")
		}
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		n, err := c.Write(data[1024:])
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, c.Close())
		fx.client.fake.Kill()

		fx.server.fake.Continue()
		got, err := io.ReadAll(s)
		require.NoError(t, err)
		require.Equal(t, data[:1024+n], got)
	})
}

func TestTheHandshakesLastPacketIsLost(t *testing.T) {
	t.Parallel()
	for _, transport := range []Transport{RDMA, Rsocket} {
		lossy := func(t *testing.T) *fixture {
			soon := func(c *cm.Config) { c.HandshakeTimeout = 2 * time.Second }
			fx := fakeSetup{device: fake.Options{LateEstablished: true}, configure: soon}.fixture(t, transport)
			fx.server.fake.SetTiming(fake.Timing{Send: testkit.Timeout, Resend: time.Hour})
			return fx
		}
		t.Run(transport.String()+"/the kernel is told, but not at once", func(t *testing.T) {
			t.Parallel()
			fx, start := lossy(t), time.Now()
			c, s := fx.pair(t)
			testkit.Eventually(t, "Notify", func() bool { return fx.server.fake.Calls().Notify == 1 })
			require.GreaterOrEqual(t, time.Since(start), 2*time.Second)
			transfer(t, s, c, 100_000)
		})
		t.Run(transport.String()+"/an abort is a reset, not a refusal", func(t *testing.T) {
			fx := lossy(t)
			c, s := fx.pair(t)
			transfer(t, s, c, 100_000)
			fx.server.fake.Kill()
			_, err := c.Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
		t.Run(transport.String()+"/a loan does not hide an abort", func(t *testing.T) {
			c, s := fakeSetup{device: fake.Options{LateEstablished: true}}.fixture(t, transport).pair(t)
			transfer(t, c, s, 1)
			_, err := c.Write([]byte{1})
			require.NoError(t, err)
			var lent []byte
			testkit.Eventually(t, "a loan", func() bool {
				lent, err = s.c.stream.Peek()
				return len(lent) > 0 || err != nil
			})
			require.NoError(t, err)
			defer s.c.stream.Consume(len(lent))
			require.NoError(t, s.SetLinger(0))
			require.NoError(t, s.Close())
			testkit.Eventually(t, "the reset", func() bool {
				_, err = c.Write([]byte{1})
				return err != nil
			})
			require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
			require.NotErrorIs(t, err, syscall.ETIMEDOUT)
		})
		t.Run(transport.String()+"/a close is the end of the stream", func(t *testing.T) {
			c, s := lossy(t).pair(t)
			_, err := s.Write([]byte("bye"))
			require.NoError(t, err)
			require.NoError(t, s.Close())
			got, err := io.ReadAll(c)
			require.NoError(t, err)
			require.Equal(t, "bye", string(got))
		})
	}
}

// streamUntil has c write to s, breaks something, and returns both ends' errors.
func streamUntil(t *testing.T, c, s net.Conn, fault func()) (readErr, writeErr error) {
	data, wrote := testkit.Pattern(4, 1<<20), make(chan error, 1)
	go func() {
		for {
			if _, err := c.Write(data); err != nil {
				wrote <- err
				return
			}
		}
	}()
	got := make([]byte, len(data))
	for i := 0; readErr == nil; i++ {
		if i == 2 {
			fault()
		}
		n := 0
		for k := 0; n < len(got) && readErr == nil; n += k {
			k, readErr = s.Read(got[n:])
		}
		require.Equal(t, data[:n], got[:n])
	}
	return readErr, <-wrote
}

func TestAKilledPeerIsAResetNeverAnEnd(t *testing.T) {
	eachFakeDevice(t, func(t *testing.T, fx *fixture) {
		c, s := fx.pair(t)
		readErr, _ := streamUntil(t, c, s, fx.client.fake.Kill)
		require.ErrorIs(t, readErr, syscall.ECONNRESET)
		_, err := s.Read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
		_, err = s.Write([]byte{1})
		require.ErrorIs(t, err, syscall.EPIPE)
	})
}

func TestALinkFailureFailsBusyAndIdleConnections(t *testing.T) {
	t.Parallel()
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, s := fx.pair(t)
	quiet, _ := fx.pair(t)
	unprobed, other := fx.pair(t)
	for _, conn := range []*Conn{s, quiet} {
		require.NoError(t, conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second}))
	}
	require.NoError(t, unprobed.SetKeepAlivePeriod(time.Second))
	for _, conn := range []*Conn{c, unprobed, other} {
		require.NoError(t, conn.SetKeepAlive(false))
	}

	readErr, writeErr := streamUntil(t, c, s, fx.server.fake.LinkDown)
	require.ErrorIs(t, readErr, syscall.ETIMEDOUT)
	require.ErrorIs(t, writeErr, syscall.ETIMEDOUT)
	_, err := quiet.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)

	fx.server.fake.LinkUp()
	transfer(t, unprobed, other, 1000)
}

func TestABlockedWriterLearnsOfALinkFailureWithoutKeepAlive(t *testing.T) {
	t.Parallel()
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	c, _ := fx.pair(t)
	require.NoError(t, c.SetKeepAlive(false))
	fill(t, c, make([]byte, capacity+1), capacity)
	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(testkit.Timeout)))
	_, err := c.Write([]byte{1})
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
}

func TestKeepAliveGivesUpAfterItsProbes(t *testing.T) {
	t.Parallel()
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	fx.client.fake.SetTiming(fake.Timing{Send: time.Hour})
	c, _ := fx.pair(t)
	require.NoError(t, c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}))

	// A stopped process is not a dead host.
	fx.server.fake.Stop()
	defer fx.server.fake.Continue()
	sent := fx.client.fake.Calls().Sent
	testkit.Eventually(t, "two probes", func() bool { return fx.client.fake.Calls().Sent >= sent+2 })

	fx.server.fake.LinkDown()
	defer fx.server.fake.LinkUp()
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.ErrorContains(t, err, "keepalive")
}

func TestARemovedDeviceIsLetGoAndUsedAgain(t *testing.T) {
	eachFakeDevice(t, func(t *testing.T, fx *fixture) {
		bound := fx.listen(t)
		wildcard, err := fx.listenConfig().Listen(context.Background(), "tcp4", ":0")
		require.NoError(t, err)
		defer wildcard.Close()
		c, s := fx.connect(t, bound, RDMA)

		readErr, writeErr := streamUntil(t, c, s, func() { fx.server.fake.RemoveDevice("fake0") })
		require.ErrorContains(t, readErr, "fake0 was removed")
		require.Error(t, writeErr)
		testkit.Eventually(t, "only the wildcard listener to be left", func() bool {
			return assert.ObjectsAreEqual(fake.Resources{IDs: 1, Managers: 2}, fx.server.fake.Live()) // with the channel for handshakes
		})

		fx.server.fake.RestoreDevice("fake0")
		for _, ln := range []net.Listener{bound, wildcard} {
			address := &net.TCPAddr{IP: serverAddr.AsSlice(), Port: ln.Addr().(*net.TCPAddr).Port}
			testkit.Eventually(t, "the listener to be back", func() bool {
				c, err = fx.dialer().Dial("tcp", address.String())
				return err == nil
			})
			own(t, c, err, RDMA)
			s, err = ln.Accept()
			transfer(t, c, own(t, s, err, RDMA), 1<<20)
		}
	})
}

package sdp

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func TestDialsWithAShortTimeoutLearnThatAHostIsSilent(t *testing.T) {
	t.Parallel()
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln, d := fx.listen(t), fx.dialer()
	connectBy(t, d, ln, RDMA)
	fx.server.fake.LinkDown()
	d.Timeout = 3 * time.Second // RDMA gets half, which is less than a known host's wait.
	for range 30 {
		connectBy(t, d, ln, TCP)
	}
	assert.EqualValues(t, 2, fx.client.stats().DialWaits)
	fx.server.fake.LinkUp()
	fx.awaitDial(t, ln, RDMA)
}

// awaitDial dials until it gets the transport.
func (fx *fixture) awaitDial(t *testing.T, ln net.Listener, want Transport) {
	testkit.Eventually(t, "a dial to get "+want.String(), func() bool {
		c, s := must[net.Conn](t)(fx.dialer().Dial("tcp", ln.Addr().String())), must[net.Conn](t)(ln.Accept())
		defer c.Close()
		defer s.Close()
		return TransportOf(c) == want
	})
}

func TestDialWaitWinsOverTheVariable(t *testing.T) {
	t.Setenv("SDP_DIAL_WAIT", "30s")
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln, d := fx.listen(t), fx.dialer()
	fx.client.fake.FailARP(true)
	d.DialWait = -1
	connectBy(t, d, ln, TCP)
	assert.Zero(t, fx.client.stats().DialWaits)
	d.DialWait = 20 * time.Millisecond
	connectBy(t, d, ln, TCP)
	connectBy(t, d, ln, TCP)
	assert.EqualValues(t, 2, fx.client.stats().DialWaits)

	d.DialWait = 0
	time.AfterFunc(100*time.Millisecond, func() { fx.client.fake.FailARP(false) })
	connectBy(t, d, ln, RDMA)
	assert.EqualValues(t, 2, fx.client.stats().DialWaits, "that wait was not in vain")
}

func TestRepeatedDialsToAPlainServerMakeNoQueuePair(t *testing.T) {
	for _, verify := range []Verify{VerifyAuto, VerifyOff} {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		ln, d, start := fx.plainListener(t), fx.dialer(), time.Now()
		d.Verify = verify
		for range 100 {
			connectBy(t, d, ln, TCP)
		}
		assert.LessOrEqual(t, fx.client.fake.Made().QPs, 2+int(time.Since(start)/time.Second))
		assert.Equal(t, map[string]uint64{"no-listener": 100}, fx.client.stats().Fallbacks)
		assert.Zero(t, fx.client.stats().DialWaits)

		require.NoError(t, ln.Close())
		_, err := d.Dial("tcp", ln.Addr().String())
		require.Error(t, err)
		connectBy(t, d, fx.listenAgain(t, ln.Addr()), RDMA)
	}
}

// listenAgain starts a server where another has been.
func (fx *fixture) listenAgain(t *testing.T, at net.Addr) net.Listener {
	ln := must[net.Listener](t)(fx.listenConfig().Listen(t.Context(), "tcp", at.String()))
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

func TestAChannelThatBreaksBacksOffOnlyOnceTheProofIsWritten(t *testing.T) {
	const expecting, held = 2, 5
	for name, c := range map[string]struct {
		answers    []byte
		serverEnds bool // with the channel, as a killed one does
		triesAgain bool
	}{
		"at once":                        {nil, false, true},
		"before Held":                    {[]byte{expecting}, false, true},
		"after the proof":                {[]byte{expecting, held}, false, false},
		"after the proof, with TCP gone": {[]byte{expecting, held}, true, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			ln := fx.plainListener(t)
			fx.squat(t, ln.Addr(), settings.RDMA, func(ctx context.Context, channel transport.Channel, _ transport.Path) (transport.Stream, error) {
				for _, kind := range c.answers {
					_ = channel.Receive(ctx, make([]byte, 20))
					_ = channel.Send(append([]byte{kind}, make([]byte, 19)...))
				}
				if len(c.answers) < 2 {
					return nil, io.EOF
				}
				if s, err := ln.Accept(); assert.NoError(t, err) {
					_, _ = s.Read(make([]byte, 40))
					if c.serverEnds {
						_ = ln.Close() // First, since the dial goes on as soon as its connection has closed.
					}
					_ = s.Close()
				}
				return nil, io.EOF
			})
			conn, err := fx.dialer().Dial("tcp", ln.Addr().String())
			if c.serverEnds {
				require.Error(t, err)
			} else {
				own(t, conn, err, TCP)
			}
			assert.Equal(t, map[string]uint64{"no-answer": 1}, fx.client.stats().FailedProofs)
			a := attempt{remote: addrPort(ln.Addr().(*net.TCPAddr))}
			assert.Equal(t, c.triesAgain, fx.client.peers.Failure(a.listenerKey(fx.client.drivers[1]), 0) == nil)
		})
	}
}

func TestEveryDialAfterARestartGetsTheFastTransport(t *testing.T) {
	for want, fx := range map[Transport]*fixture{
		RDMA: fakeSetup{device: ordinary}.twoHosts(t), SharedMemory: localFixture(SharedMemory).allowing(SharedMemory, TCP),
	} {
		at := must[*net.TCPAddr](t)(net.ResolveTCPAddr("tcp", reservedAddr(t, addrPort(fx.plainListener(t).Addr().(*net.TCPAddr)).Addr())))
		var life, served atomic.Int32 // life is odd from when Listen has returned until just before Close
		var clients sync.WaitGroup
		ctx, stop := context.WithCancel(t.Context())
		for range 4 {
			clients.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
					began := life.Load()
					c, err := fx.dialer().Dial("tcp", at.String())
					if began%2 == 1 && life.Load() == began {
						if served.Add(1); assert.NoError(t, err) {
							assert.Equal(t, want, TransportOf(c))
						}
					}
					if err == nil {
						_ = c.Close()
					}
				}
			})
		}
		for i := range 20 {
			ln := fx.listenAgain(t, at)
			go func() {
				for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
					_ = c.Close()
				}
			}()
			served.Store(0)
			life.Add(1)
			testkit.Eventually(t, "some dials", func() bool { return served.Load() >= 8 })
			life.Add(1)
			assert.NoError(t, ln.Close())
			time.Sleep(time.Duration(i%3) * time.Millisecond)
		}
		stop()
		clients.Wait()
	}
}

// The kernel rejects a request that was waiting when its listener went, as after setuid, with no
// reason. That is also how another program's listener answers.
func TestAListenerThatHasJustGoneCostsNoWait(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln, made := fx.plainListener(t), make(chan *cm.Listener, 1)
	config := transport.ListenConfig{Addr: addrPort(ln.Addr().(*net.TCPAddr)), Backlog: 1}
	m := cm.New(fx.server.fake, cm.Config{Fault: fx.server.log.fault})
	made <- must[*cm.Listener](t)(m.Listen(config, func([]byte) (cm.Conn, cm.Reason) {
		assert.NoError(t, (<-made).Close())
		return nil, 0
	}))
	fx.connect(t, ln, TCP)
	assert.Empty(t, made)
	assert.Empty(t, fx.client.stats().FailedProofs)
	assert.Equal(t, map[string]uint64{"no-listener": 1}, fx.client.stats().Fallbacks)
}

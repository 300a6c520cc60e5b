package sdp

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Each proof that a liar draws out of a dialler is a connection of stray bytes at the real server.
func TestALiarCantEscapeTheBackOff(t *testing.T) {
	const expecting, held = 2, 5
	for name, c := range map[string]struct {
		timeout time.Duration
		prove   transport.VerifyFunc
	}{
		"by saying that it shares its port": {0, func(ctx context.Context, c transport.Channel, _ transport.Path) (transport.Stream, error) {
			for _, kind := range []byte{expecting, held} {
				_ = c.Receive(ctx, make([]byte, 20))
				_ = c.Send(append([]byte{kind, 1}, make([]byte, 18)...))
			}
			return nil, io.EOF
		}},
		"by outwaiting a dial that has a timeout": {1900 * time.Millisecond, liar(expecting, held)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			ln, d := fx.plainListener(t), fx.dialer()
			fx.squat(t, ln.Addr(), settings.RDMA, c.prove)
			d.Timeout = c.timeout
			for range 2 {
				conn, err := d.Dial("tcp", ln.Addr().String())
				own(t, conn, err, TCP)
			}
			assert.Equal(t, map[string]uint64{"no-answer": 1}, fx.client.stats().FailedProofs)
		})
	}
}

// A back-off sends dials to TCP, where this listener resets them.
func TestACancelledDialDoesNotCutOffAFirstReleaseListenerWithoutTCP(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.plainListener(t)
	fx.squat(t, ln.Addr(), settings.RDMA, nil)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		first, err := ln.AcceptTCP()
		if !assert.NoError(t, err) {
			return
		}
		defer companion.Reset(first)
		time.AfterFunc(20*time.Millisecond, cancel) // By then the dial is waiting for the reset.
		if second, err := ln.AcceptTCP(); err == nil {
			companion.Reset(second)
		}
	}()
	if c, err := fx.dialer().DialContext(ctx, "tcp", ln.Addr().String()); err == nil {
		defer c.Close()
	}
	c, err := fx.dialer().Dial("tcp", ln.Addr().String())
	own(t, c, err, RDMA)
}

// A gatedDriver's listeners call gate before each proof, with its number from 1.
type gatedDriver struct {
	transport.Driver
	transport.Claimer
	gate func(ctx context.Context, n int32, c transport.Channel) transport.Channel
}

func (n node) gateProofs(driver int, gate func(context.Context, int32, transport.Channel) transport.Channel) {
	n.drivers[driver] = gatedDriver{n.drivers[driver], n.drivers[driver].(transport.Claimer), gate}
}

func (d gatedDriver) Listen(config transport.ListenConfig) (transport.Listener, error) {
	prove, proofs := config.Prove, new(atomic.Int32)
	config.Prove = func(ctx context.Context, c transport.Channel, path transport.Path) (transport.Stream, error) {
		return prove(ctx, d.gate(ctx, proofs.Add(1), c), path)
	}
	return d.Driver.Listen(config)
}

// A deafChannel tells the listener of no message but the first, and answers the second with Missing.
type deafChannel struct {
	transport.Channel
	used bool
}

func (c *deafChannel) Receive(ctx context.Context, p []byte) error {
	const missing = 6
	if err := c.Channel.Receive(ctx, p); err != nil || !c.used {
		c.used = true
		return err
	}
	_ = c.Send(append([]byte{missing}, make([]byte, 19)...))
	return io.ErrUnexpectedEOF
}

func TestAListenerWithoutTCPKeepsDiallersOffTCP(t *testing.T) {
	t.Run("after a failed proof", func(t *testing.T) {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		fx.server.gateProofs(1, func(_ context.Context, n int32, c transport.Channel) transport.Channel {
			if n == 1 {
				return &deafChannel{Channel: c}
			}
			return c
		})
		ln := fx.allowing(RDMA).listen(t)
		c, err := fx.dialer().Dial("tcp", ln.Addr().String())
		own(t, c, err, TCP)
		connectBy(t, fx.dialer(), ln, RDMA)
	})
	t.Run("with TCP_DEFER_ACCEPT", func(t *testing.T) {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		lc := fx.allowing(RDMA).listenConfig()
		lc.Control = setOption(unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT)
		connectBy(t, fx.dialer(), fx.listenWith(t, lc), RDMA)
	})
}

// In a burst, the last dials wait behind the proofs of the others.
func TestADialWaitsLongerForAListenerThatAnswersOthers(t *testing.T) {
	t.Parallel()
	fx, _ := shmAndTCP()
	waiting := make(chan struct{})
	fx.server.gateProofs(0, func(_ context.Context, n int32, c transport.Channel) transport.Channel {
		if n == 1 {
			close(waiting)
			time.Sleep(proofPatience * 3 / 2)
		}
		return c
	})
	ln, d := fx.listen(t), fx.dialer()
	d.Verify = VerifyRequire
	got := make(chan Transport, 1)
	go func() {
		defer close(got)
		if c, err := d.Dial("tcp", ln.Addr().String()); assert.NoError(t, err) {
			got <- TransportOf(c)
			_ = c.Close()
		}
	}()
	<-waiting
	connectBy(t, d, ln, SharedMemory)
	assert.Equal(t, SharedMemory, <-got)
}

func TestAFixedWaitCoversASlowProof(t *testing.T) {
	t.Parallel()
	fx, _ := shmAndTCP()
	fx.server.gateProofs(0, func(_ context.Context, _ int32, c transport.Channel) transport.Channel {
		time.Sleep(proofPatience * 3 / 2)
		return c
	})
	d := fx.dialer()
	d.DialWait = time.Minute
	connectBy(t, d, fx.listen(t), SharedMemory)
}

func TestADialWithoutTCPGivesTheProofAllItsTime(t *testing.T) {
	t.Parallel()
	fx, _ := shmAndTCP()
	fx.server.gateProofs(0, func(ctx context.Context, _ int32, c transport.Channel) transport.Channel {
		<-ctx.Done()
		return c
	})
	ln, d := fx.listen(t), fx.allowing(SharedMemory).dialer()
	d.Verify, d.Timeout = VerifyRequire, 100*time.Millisecond
	_, err := d.Dial("tcp", ln.Addr().String())
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

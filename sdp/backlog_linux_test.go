package sdp

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/backlog"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// fullListener returns a listener whose backlog has no room.
func (fx *fixture) fullListener(t *testing.T) *Listener {
	lc := fx.listenConfig()
	lc.Backlog = 1
	ln, d := fx.listenWith(t, lc), fx.dialer()
	fit := 2 // one is queued and one is held ready for Accept; some transports take more
	if fx.want == SharedMemory {
		fit++ // the kernel queues one more than it is asked to
	}
	for dialled := 0; ; dialled++ {
		if dialled == fit {
			d.Timeout = 50 * time.Millisecond
		}
		c, err := d.Dial("tcp", ln.Addr().String())
		if err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			return ln
		}
		own(t, c, err, fx.want)
	}
}

// startDials starts n dials, and returns a function that checks that all get in.
func (fx *fixture) startDials(t *testing.T, ln net.Listener, n int) (acceptAll func()) {
	var dials sync.WaitGroup
	for range n {
		dials.Go(func() {
			if c, err := fx.dialer().DialContext(t.Context(), "tcp", ln.Addr().String()); assert.NoError(t, err) {
				assert.Equal(t, fx.want, TransportOf(c))
				assert.NoError(t, c.Close())
			}
		})
	}
	return func() {
		var server sync.WaitGroup
		server.Go(func() {
			for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
				assert.NoError(t, c.Close())
			}
		})
		dials.Wait()
		assert.NoError(t, ln.Close())
		server.Wait()
	}
}

func TestDialsThatWaitForRoomShareTheirTries(t *testing.T) {
	const dials = 100
	for _, want := range []Transport{RDMA, Rsocket} {
		t.Run(want.String(), func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.fixture(t, want)
			ln := fx.fullListener(t)
			before, start := fx.client.fake.Made().IDs, time.Now()
			acceptAll := fx.startDials(t, ln, dials)
			time.Sleep(200 * time.Millisecond)
			// Each may try once, and the head of the queue once in its shortest pause.
			assert.LessOrEqual(t, fx.client.fake.Made().IDs-before, dials+int(time.Since(start)/(10*time.Millisecond)))
			acceptAll()
		})
	}
}

func TestDialsThatWaitForRoomAllGetIn(t *testing.T) {
	eachFastTransport(t, func(t *testing.T, fx *fixture) {
		acceptAll := fx.startDials(t, fx.fullListener(t), 10)
		time.Sleep(20 * time.Millisecond)
		acceptAll()
	})
}

// awaitQueuedDial returns once an RDMA dial is waiting for room at ln.
func awaitQueuedDial(t *testing.T, ln net.Listener) {
	key := backlog.Key{Transport: settings.RDMA, Addr: addrPort(ln.Addr().(*net.TCPAddr))}
	testkit.Eventually(t, "a line to form", func() bool { return backlog.RetrySoon(key) })
}

func TestDialsThatWaitForASilentHostFailTogether(t *testing.T) {
	const dials = 10
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln, results := fx.fullListener(t), make(chan error, dials)
	dial := func() {
		_, err := fx.dialer().DialContext(t.Context(), "tcp", ln.Addr().String())
		results <- err
	}
	go dial()
	awaitQueuedDial(t, ln)
	for range dials - 1 {
		go dial()
	}
	fx.client.fake.SetTiming(fake.Timing{Connect: 300 * time.Millisecond})
	time.Sleep(50 * time.Millisecond) // lets the other dials join the queue

	fx.server.fake.LinkDown()
	require.ErrorIs(t, <-results, syscall.ETIMEDOUT)
	// A try that starts from now on outlasts the test, and one that started earlier fails by itself.
	fx.client.fake.SetTiming(fake.Timing{Connect: 10 * testkit.Timeout})
	const established = 2
	testkit.Eventually(t, "all the others to try", func() bool { return fx.client.fake.Live().QPs+len(results) >= established+dials-1 })
}

func TestADialOnADeadPathHoldsUpNoOther(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.fullListener(t)
	acceptAll := fx.startDials(t, ln, 1)
	awaitQueuedDial(t, ln)

	from := netip.MustParseAddr("127.77.0.3")
	lost := fakeSetup{device: ordinary}.node(t, fx.network, from)
	lost.fake.LinkDown()
	go func() {
		d := Dialer{Transports: fx.allowed, stack: lost.stack, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))}
		_, _ = d.DialContext(t.Context(), "tcp", ln.Addr().String())
	}()
	testkit.Eventually(t, "the dial to try outside the line", func() bool { return lost.fake.Live().QPs == 1 })
	acceptAll()
}

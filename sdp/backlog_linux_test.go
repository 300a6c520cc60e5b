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
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// fullListener returns a listener whose backlog has no room.
func (r *rig) fullListener(t *testing.T) *Listener {
	lc := r.listenConfig()
	lc.Backlog = 1
	ln, d := r.listenWith(t, lc), r.dialer()
	for dialled := 0; ; dialled++ {
		if dialled == 2 { // one is queued and one is on offer to Accept; some transports take more
			d.Timeout = 50 * time.Millisecond
		}
		c, err := d.Dial("tcp", ln.Addr().String())
		if err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			return ln
		}
		own(t, c, err, r.want)
	}
}

// An idCounter counts the ids that are made on a host: one for each try of a dial.
type idCounter struct {
	provider.Host
	mu  sync.Mutex
	ids int
}

func (h *idCounter) Open() (provider.Manager, error) {
	m, err := h.Host.Open()
	return countedManager{m, h}, err
}

func (h *idCounter) add(n int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ids += n
	return h.ids
}

type countedManager struct {
	provider.Manager
	counter *idCounter
}

func (m countedManager) NewID() (provider.ID, error) {
	m.counter.add(1)
	return m.Manager.NewID()
}

// startDials starts n dials, and returns a function that checks that all get in.
func (r *rig) startDials(t *testing.T, ln net.Listener, n int) (acceptAll func()) {
	var dials sync.WaitGroup
	for range n {
		dials.Go(func() {
			if c, err := r.dialer().DialContext(t.Context(), "tcp", ln.Addr().String()); assert.NoError(t, err) {
				assert.Equal(t, r.want, TransportOf(c))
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
			r := fakeSetup{card: ordinary}.rig(t, want)
			counter := &idCounter{Host: r.client.card}
			r.client.useRDMA(counter, cm.Config{MaxPinned: 1 << 30, Account: unconfined{}})
			ln := r.fullListener(t)
			before, start := counter.add(0), time.Now()
			acceptAll := r.startDials(t, ln, dials)
			time.Sleep(200 * time.Millisecond)
			// Each may try once, and the head of the line once in its shortest pause.
			assert.LessOrEqual(t, counter.add(0)-before, dials+int(time.Since(start)/(10*time.Millisecond)))
			acceptAll()
		})
	}
}

func TestDialsThatWaitForRoomAllGetIn(t *testing.T) {
	eachFastRig(t, func(t *testing.T, r *rig) {
		acceptAll := r.startDials(t, r.fullListener(t), 10)
		time.Sleep(20 * time.Millisecond)
		acceptAll()
	})
}

// awaitLine returns once an RDMA dial is waiting for room at ln.
func awaitLine(t *testing.T, ln net.Listener) {
	key := backlog.Key{Transport: settings.RDMA, Addr: addrPort(ln.Addr().(*net.TCPAddr))}
	testkit.Eventually(t, "a line to form", func() bool { return backlog.RetrySoon(key) })
}

func TestDialsThatWaitForASilentHostFailTogether(t *testing.T) {
	const dials = 10
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	ln, results := r.fullListener(t), make(chan error, dials)
	dial := func() {
		_, err := r.dialer().DialContext(t.Context(), "tcp", ln.Addr().String())
		results <- err
	}
	go dial()
	awaitLine(t, ln)
	for range dials - 1 {
		go dial()
	}
	r.client.card.SetTiming(fake.Timing{Connect: 300 * time.Millisecond})
	time.Sleep(50 * time.Millisecond) // for them to join

	r.server.card.LinkDown()
	require.ErrorIs(t, <-results, syscall.ETIMEDOUT)
	// A try that starts from now on outlasts the test, and one that started earlier fails by itself.
	r.client.card.SetTiming(fake.Timing{Connect: 10 * testkit.Timeout})
	const established = 2
	testkit.Eventually(t, "all the others to try", func() bool { return r.client.card.Live().QPs+len(results) >= established+dials-1 })
}

func TestADialOnADeadPathHoldsUpNoOther(t *testing.T) {
	r := fakeSetup{card: ordinary}.rig(t, RDMA)
	ln := r.fullListener(t)
	acceptAll := r.startDials(t, ln, 1)
	awaitLine(t, ln)

	from := netip.MustParseAddr("127.77.0.3")
	lost := fakeSetup{card: ordinary}.node(t, r.network, from)
	lost.card.LinkDown()
	go func() {
		d := Dialer{Transports: r.allowed, stack: lost.stack, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))}
		_, _ = d.DialContext(t.Context(), "tcp", ln.Addr().String())
	}()
	testkit.Eventually(t, "the dial to try outside the line", func() bool { return lost.card.Live().QPs == 1 })
	acceptAll()
}

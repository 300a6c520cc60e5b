package sdp

import (
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

func TestIWARPNeverListensOnAnotherProgramsPort(t *testing.T) {
	t.Setenv("SDP_DEVICE", "fake0")
	fx := fakeSetup{device: fake.Options{IWARP: true}}.twoHosts(t)
	other := must[net.Listener](t)(net.Listen("tcp", reservedAddr(t, serverAddr)))
	address := other.Addr().String()
	_, err := fx.listenConfig().Listen(t.Context(), "tcp", address)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	assert.Zero(t, fx.server.fake.Made(), "the device was asked before TCP")

	require.NoError(t, other.Close())
	ln := fx.listenAt(t, fx.listenConfig(), address)
	require.NoError(t, ln.TransportErr(RDMA))
	fx.connect(t, ln, RDMA)
	assert.Equal(t, []netip.AddrPort{netip.MustParseAddrPort(address)}, fx.server.fake.TakenFromTCP())
}

// On a card with no port mapper, the proof's TCP connection would go to the card.
func TestIWARPAloneAsksForNoTCPConnection(t *testing.T) {
	t.Setenv("SDP_DEVICE", "fake0")
	fx := fakeSetup{device: fake.Options{IWARP: true}}.fixture(t, RDMA)
	ln := fx.listen(t)
	require.NoError(t, ln.l.rawTCP.Close())
	fx.allowing(RDMA, TCP).connect(t, ln, RDMA)
}

func TestIWARPGetsAFirstMessageThatLiesUnreadToAccept(t *testing.T) {
	fx := fakeSetup{device: fake.Options{IWARP: true, Deferred: true, MissesFirst: true}}.fixture(t, RDMA)
	ln := fx.listen(t)
	require.NoError(t, ln.SetDeadline(time.Now().Add(5*time.Second)))
	fx.connect(t, ln, RDMA)

	time.Sleep(100 * time.Millisecond)
	sent := fx.client.fake.Calls().Sent
	time.Sleep(250 * time.Millisecond)
	assert.Equal(t, sent, fx.client.fake.Calls().Sent, "the probes must end once the acceptor has answered")
}

// The connections stay open, and nothing is written on them. Software iWARP gives a request
// only 10 s, so they come in several bursts that even a starved guest can answer.
func TestDeviceTakesBurstsOfDials(t *testing.T) {
	const bursts, size = 5, 16
	fx := deviceFixture(t, RDMA, "SDP_TEST_ADDR")
	ln := fx.listen(t)
	for range bursts {
		var dials sync.WaitGroup
		for range size {
			dials.Go(func() {
				if c, err := fx.dialer().Dial("tcp", ln.Addr().String()); assert.NoError(t, err) {
					t.Cleanup(func() { _ = c.Close() })
				}
			})
		}
		if dials.Wait(); t.Failed() {
			return
		}
		require.NoError(t, ln.SetDeadline(time.Now().Add(testkit.Timeout)))
		for range size {
			c, err := ln.Accept()
			own(t, c, err, RDMA)
		}
	}
}

func TestDeviceDialsPastASourcePortThatTCPHas(t *testing.T) {
	fx := deviceFixture(t, RDMA, "SDP_TEST_ADDR")
	ln := fx.listen(t)
	c, _ := fx.connect(t, ln, RDMA)
	next := *c.LocalAddr().(*net.TCPAddr) // Dials take their ports in turn.
	next.Port = min(next.Port+1, 65535)
	if next.String() != c.LocalAddr().String() {
		defer must[*net.TCPListener](t)(net.ListenTCP("tcp", &next)).Close()
	}
	fx.connect(t, ln, RDMA)
}

// The runtime signals threads to preempt them, and software iWARP connects inside a system call.
func TestDeviceDialsOutlastSignals(t *testing.T) {
	fx := deviceFixture(t, RDMA, "SDP_TEST_ADDR")
	done := make(chan struct{})
	var signalling sync.WaitGroup
	defer signalling.Wait()
	defer close(done)
	signalling.Go(func() {
		for !isDone(done) {
			threads, _ := os.ReadDir("/proc/self/task")
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				_ = syscall.Tgkill(os.Getpid(), id, syscall.SIGURG) // fails if the thread has ended
			}
			time.Sleep(time.Millisecond)
		}
	})
	ln := fx.listen(t)
	for i := range 20 {
		// With its port given, a dial can't start again from another.
		d := fx.dialer()
		d.LocalAddr = &net.TCPAddr{IP: net.ParseIP(fx.host), Port: 20000 + i}
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, RDMA)
	}
}

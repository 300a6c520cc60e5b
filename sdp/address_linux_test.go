package sdp

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func portOf(a net.Addr) int { return a.(*net.TCPAddr).Port }

func lastEphemeralPort(t *testing.T) (high int) {
	_, err := fmt.Sscan(string(must[[]byte](t)(os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range"))), new(int), &high)
	require.NoError(t, err)
	return high
}

// dialFrom connects from a port, once its last user has let go of it, and closes
// the client's end.
func (fx *fixture) dialFrom(t *testing.T, ln net.Listener, from net.Addr) (server net.Conn) {
	d := fx.dialer()
	d.LocalAddr = from
	var c net.Conn
	var err error
	testkit.Eventually(t, "the port to be free", func() bool {
		c, err = d.Dial("tcp", ln.Addr().String())
		return !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL)
	})
	require.NoError(t, own(t, c, err, fx.want).Close())
	server, err = ln.Accept()
	return own(t, server, err, fx.want)
}

func TestAReusedPortGetsAnotherRemoteAddr(t *testing.T) {
	eachRDMATransport(t, func(t *testing.T, fx *fixture) {
		ln := fx.listen(t)
		c, first := fx.connect(t, ln, fx.want)
		require.NoError(t, c.Close())
		seen := map[string]bool{first.RemoteAddr().String(): true}
		for range 2 {
			remote := fx.dialFrom(t, ln, c.LocalAddr()).RemoteAddr()
			require.NotContains(t, seen, remote.String())
			assert.Equal(t, first.RemoteAddr().(*net.TCPAddr).IP, remote.(*net.TCPAddr).IP)
			seen[remote.String()] = true
		}
		require.NoError(t, first.Close())
		assert.Equal(t, c.LocalAddr().String(), fx.dialFrom(t, ln, c.LocalAddr()).RemoteAddr().String())
	})
}

func TestTransportsDoNotShareARemoteAddr(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.allowing(SharedMemory, RDMA).listen(t)
	local := fx.allowing(SharedMemory)
	local.want = SharedMemory
	from := net.TCPAddrFromAddrPort(netip.AddrPortFrom(clientAddr, 0))
	first := local.dialFrom(t, ln, from)
	second := fx.dialFrom(t, ln, first.RemoteAddr())
	assert.NotEqual(t, first.RemoteAddr().String(), second.RemoteAddr().String())
}

func TestRDMASourcePortsLieAboveTCPs(t *testing.T) {
	high := lastEphemeralPort(t)
	if high > math.MaxUint16-1000 {
		t.Skip("this host's ephemeral range leaves too few ports above it")
	}
	eachRDMATransport(t, func(t *testing.T, fx *fixture) {
		ln := fx.listen(t)
		next := func(port int) int { return high + 1 + (port-high)%(math.MaxUint16-high) }
		c, _ := fx.connect(t, ln, fx.want)
		port := portOf(c.LocalAddr())
		require.Greater(t, port, high)
		c, _ = fx.connect(t, ln, fx.want)
		require.Equal(t, next(port), portOf(c.LocalAddr()))

		// A port that is taken is passed over.
		d := fx.dialer()
		d.LocalAddr = &net.TCPAddr{Port: next(next(port))}
		c, err := d.Dial("tcp", ln.Addr().String())
		own(t, c, err, fx.want)
		c, err = fx.dialer().Dial("tcp", ln.Addr().String())
		assert.Greater(t, portOf(own(t, c, err, fx.want).LocalAddr()), high)
		assert.NotEqual(t, portOf(d.LocalAddr), portOf(c.LocalAddr()))
	})
}

func TestADialThatRacesWithCloseIsRefusedOrReset(t *testing.T) {
	eachRDMATransport(t, func(t *testing.T, fx *fixture) {
		// Close comes at any time within what a few dials take.
		start, warm := time.Now(), fx.listen(t)
		const dials = 4
		for range 2 * dials {
			fx.connect(t, warm, fx.want)
		}
		span := time.Since(start) / 2
		for range testkit.Size(150, 30) {
			ln := fx.listen(t)
			var all sync.WaitGroup
			for range dials {
				all.Go(func() {
					c, err := fx.dialer().Dial("tcp", ln.Addr().String())
					if err == nil {
						defer c.Close()
						assert.Equal(t, fx.want, TransportOf(c))
						assert.NoError(t, c.SetDeadline(time.Now().Add(testkit.Timeout)))
						_, err = c.Read(make([]byte, 1))
					}
					if !errors.Is(err, syscall.ECONNREFUSED) {
						assert.ErrorIs(t, err, syscall.ECONNRESET)
					}
				})
			}
			for until := time.Now().Add(rand.N(span)); time.Now().Before(until); {
				time.Sleep(time.Until(until) - time.Millisecond) // timers are too coarse for the rest
			}
			require.NoError(t, ln.Close())
			all.Wait()
		}
	})
}

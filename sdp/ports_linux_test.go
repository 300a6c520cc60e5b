package sdp

import (
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

// reservedAddr returns an address at which only this test will listen. A socket
// that is bound with SO_REUSEADDR keeps the port from being handed out.
func reservedAddr(t *testing.T, host netip.Addr) string {
	t.Helper()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = syscall.Close(fd) })
	require.NoError(t, syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1))
	require.NoError(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: host.As4()}))
	bound, err := syscall.Getsockname(fd)
	require.NoError(t, err)
	return netip.AddrPortFrom(host, uint16(bound.(*syscall.SockaddrInet4).Port)).String()
}

func TestSoftwareIWARPGetsThePortOnlyIfItIsAlone(t *testing.T) {
	t.Setenv("SDP_DEVICE", "fake0")
	fx := fakeSetup{device: fake.Options{IWARP: true}}.fixture(t, RDMA)
	fx.server.fake.CheckBinds(func(addr netip.AddrPort) error { // as siw, which listens on TCP
		ln, err := net.Listen("tcp", addr.String())
		if err != nil {
			return err
		}
		return ln.Close()
	})

	for _, other := range []Transport{TCP, SharedMemory} {
		fx.allowed = []Transport{RDMA, other}
		ln := fx.listen(t)
		require.ErrorIs(t, ln.TransportErr(RDMA), syscall.EADDRINUSE)
		_, err := net.Listen("tcp", ln.Addr().String())
		require.ErrorIs(t, err, syscall.EADDRINUSE, "TCP must hold the port")
		fx.connect(t, ln, other)
	}

	fx.allowed = []Transport{RDMA}
	ln := fx.listen(t)
	require.NoError(t, ln.TransportErr(RDMA))
	requireNoArrival(t, ln) // nor an error from the TCP socket that was given up
	c, s := fx.connect(t, ln, RDMA)
	transfer(t, c, s, 1000)
	require.NoError(t, ln.Close())
}

func TestListenLooksForAPortThatEveryTransportHas(t *testing.T) {
	for name, c := range map[string]struct {
		address         string
		taken, attempts int
		want            Transport
	}{
		"port 0":       {serverAddr.String() + ":0", 2, 3, RDMA},
		"no port":      {serverAddr.String() + ":", 1, 2, RDMA},
		"all taken":    {serverAddr.String() + ":0", 100, portAttempts, TCP},
		"a given port": {reservedAddr(t, serverAddr), 1, 1, TCP},
	} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			var mu sync.Mutex // The listener goes on trying a port that is taken.
			var tried []netip.AddrPort
			fx.server.fake.CheckBinds(func(addr netip.AddrPort) error {
				mu.Lock()
				defer mu.Unlock()
				if !addr.Addr().IsUnspecified() && !slices.Contains(tried, addr) {
					tried = append(tried, addr)
				}
				if i := slices.Index(tried, addr); i >= 0 && i < c.taken {
					return syscall.EADDRINUSE
				}
				return nil
			})
			var sockets []syscall.RawConn
			lc := fx.listenConfig()
			lc.Control = func(_, _ string, raw syscall.RawConn) error {
				sockets = append(sockets, raw)
				return nil
			}
			ln, err := lc.Listen(t.Context(), "tcp", c.address)
			require.NoError(t, err)
			defer ln.Close()

			mu.Lock()
			ports := slices.Clone(tried)
			mu.Unlock()
			require.Len(t, ports, c.attempts)
			assert.Equal(t, ports[c.attempts-1].String(), ln.Addr().String())
			require.Len(t, sockets, c.attempts)
			for _, raw := range sockets[:c.attempts-1] {
				assert.ErrorIs(t, raw.Control(func(uintptr) {}), net.ErrClosed, "a port that was passed over is still held")
			}
			if c.want == TCP {
				assert.ErrorIs(t, ln.(*Listener).TransportErr(RDMA), syscall.EADDRINUSE)
			}
			fx.connect(t, ln, c.want)
		})
	}
}

func TestATakenRendezvousNameLeavesTCP(t *testing.T) {
	for name, take := range map[string]func(name string) (io.Closer, error){
		"the listener's":      func(name string) (io.Closer, error) { return net.Listen("unix", name) },
		"its advertisement's": func(name string) (io.Closer, error) { return net.ListenPacket("unixgram", name+"?") },
	} {
		t.Run(name, func(t *testing.T) {
			address := reservedAddr(t, netip.MustParseAddr("127.0.0.1"))
			squatter, err := take("@sdpnet/1/" + address)
			require.NoError(t, err)
			defer squatter.Close()

			ln, err := Listen("tcp", address)
			require.NoError(t, err)
			defer ln.Close()
			require.ErrorIs(t, ln.(*Listener).TransportErr(SharedMemory), syscall.EADDRINUSE)
			c, err := Dial("tcp", address)
			own(t, c, err, TCP)
			s, err := ln.Accept()
			transfer(t, c, own(t, s, err, TCP), 1000)
		})
	}
}

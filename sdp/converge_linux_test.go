package sdp

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

func awaitServing(t *testing.T, ln *Listener, want Transport) {
	t.Helper()
	testkit.EventuallyNoError(t, func() error { return ln.TransportErr(want) })
}

// eachWithTCP runs a test on shared memory and on the fake device, with TCP allowed.
func eachWithTCP(t *testing.T, test func(t *testing.T, fx *fixture)) {
	t.Run("shm", func(t *testing.T) {
		fx, _ := shmAndTCP()
		test(t, fx)
	})
	t.Run("fake", func(t *testing.T) { test(t, fakeSetup{device: ordinary}.twoHosts(t)) })
}

func (fx *fixture) listenAt(t *testing.T, lc *ListenConfig, address string) *Listener {
	t.Helper()
	ln := must[net.Listener](t)(lc.Listen(t.Context(), "tcp", address))
	t.Cleanup(func() { _ = ln.Close() })
	return ln.(*Listener)
}

func TestAListenerGetsADeviceThatComesLater(t *testing.T) {
	t.Setenv("SDP_LOG", "info")
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	var out lockedBuffer
	fx.server.log.out = &out
	fx.server.fake.RemoveDevice("fake0")
	ln := fx.listen(t)
	require.Error(t, ln.TransportErr(RDMA))
	testkit.Eventually(t, "the log", func() bool { return strings.Contains(out.String(), "without a transport") })

	fx.server.fake.RestoreDevice("fake0")
	awaitServing(t, ln, RDMA)
	fx.connect(t, ln, RDMA)
	testkit.Eventually(t, "the log", func() bool { return strings.Contains(out.String(), "that was missing") })
	assert.Equal(t, 1, strings.Count(out.String(), `without a transport" address=`+ln.Addr().String()+" transport=rdma"))
	require.NoError(t, ln.Close())
	assert.ErrorIs(t, ln.TransportErr(RDMA), net.ErrClosed)
}

func TestTheLastOfAReusePortGroupGetsEveryTransport(t *testing.T) {
	eachWithTCP(t, func(t *testing.T, fx *fixture) {
		lc := fx.listenConfig()
		lc.Control = setOption(unix.SOL_SOCKET, unix.SO_REUSEPORT)
		old := fx.listenWith(t, lc)
		successor := fx.listenAt(t, lc, old.Addr().String())
		require.ErrorIs(t, successor.TransportErr(fx.want), syscall.EADDRINUSE)
		require.NoError(t, old.Close())
		awaitServing(t, successor, fx.want)
		fx.connect(t, successor, fx.want)
	})
}

func TestAListenerCountsTheClientsThatComeWhileItLacksATransport(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	fx.server.fake.RemoveDevice("fake0")
	ln := fx.allowing(SharedMemory, RDMA, TCP).listen(t)
	fx.allowing(TCP).connect(t, ln, TCP)
	fx.server.fake.RestoreDevice("fake0")
	awaitServing(t, ln, RDMA)
	fx.allowing(TCP).connect(t, ln, TCP)
	fx.connect(t, ln, RDMA)
	assert.Equal(t, map[Transport]uint64{RDMA: 1}, fx.server.stats().Missed)
}

func TestListenOpensTCPLast(t *testing.T) {
	for _, host := range []string{serverAddr.String(), "", "0.0.0.0"} {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		_, port, _ := net.SplitHostPort(reservedAddr(t, serverAddr))
		address, early := net.JoinHostPort(fx.host, port), make(chan error, 1)
		fx.server.fake.CheckBinds(func(addr netip.AddrPort) error {
			if addr.Port() != 0 {
				_, err := net.Dial("tcp", address)
				early <- err
			}
			return nil
		})
		ln := fx.listenAt(t, fx.listenConfig(), net.JoinHostPort(host, port))
		require.ErrorIs(t, <-early, syscall.ECONNREFUSED)
		c, err := fx.dialer().Dial("tcp", address)
		own(t, c, err, RDMA)
		require.NoError(t, errors.Join(c.Close(), ln.Close()))
	}
}

func TestListenOnATakenPortLeavesNothingOpen(t *testing.T) {
	eachWithTCP(t, func(t *testing.T, fx *fixture) {
		plain := fx.plainListener(t)
		_, err := fx.listenConfig().Listen(t.Context(), "tcp", plain.Addr().String())
		_, want := net.Listen("tcp", plain.Addr().String())
		require.EqualError(t, err, want.Error())
		fx.connect(t, plain, TCP)
		assert.Empty(t, fx.client.stats().FailedProofs)
	})
}

func TestFileListener(t *testing.T) {
	eachWithTCP(t, func(t *testing.T, fx *fixture) {
		// As under systemd, a client may come before the server has started.
		activator := fx.plainListener(t)
		early, err := net.Dial("tcp", activator.Addr().String())
		own(t, early, err, TCP)
		f := must[*os.File](t)(activator.File())
		ln := must[net.Listener](t)(fx.listenConfig().fileListener(f))
		defer ln.Close()
		require.NoError(t, errors.Join(f.Close(), activator.Close()))
		s, err := ln.Accept()
		transfer(t, early, own(t, s, err, TCP), 10)
		fx.connect(t, ln, fx.want)
	})
}

func TestFileListenerLeavesOtherFilesToPackageNet(t *testing.T) {
	unixListener := must[*net.UnixListener](t)(net.ListenUnix("unix", &net.UnixAddr{Name: t.TempDir() + "/socket"}))
	defer unixListener.Close()
	f := must[*os.File](t)(unixListener.File())
	ln := must[net.Listener](t)(FileListener(f))
	assert.IsType(t, unixListener, ln)
	require.NoError(t, errors.Join(ln.Close(), f.Close()))

	for _, f := range []*os.File{f, tempFile(t, nil)} {
		ln, err := FileListener(f)
		_, want := net.FileListener(f)
		require.EqualError(t, err, want.Error())
		assert.Nil(t, ln)
	}
}

func TestAListenerFollowsItsAddressToAnotherDevice(t *testing.T) {
	for name, move := range map[string]func(*fake.Host, netip.Addr, string){"moved": (*fake.Host).MoveAddr, "bond": (*fake.Host).FailOver} {
		t.Run(name, func(t *testing.T) {
			fx := fakeSetup{device: ordinary}.twoHosts(t)
			fx.server.fake.AddDevice("fake1")
			lc := fx.listenConfig()
			lc.Devices = []string{"fake0"}
			ln := fx.listenWith(t, lc)
			move(fx.server.fake, serverAddr, "fake1")
			testkit.Eventually(t, "the new device to be refused", func() bool { return errors.Is(ln.TransportErr(RDMA), cm.ErrWrongDevice) })
			move(fx.server.fake, serverAddr, "fake0")
			awaitServing(t, ln, RDMA)
			fx.connect(t, ln, RDMA)
		})
	}
}

func TestAWildcardListenerSaysWhenItHasNoDevice(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	lc := fx.listenConfig()
	lc.Devices = []string{"fake0"}
	ln := fx.listenAt(t, lc, ":0")
	require.NoError(t, ln.TransportErr(RDMA))
	fx.server.fake.RemoveDevice("fake0")
	require.ErrorIs(t, ln.TransportErr(RDMA), verbs.ErrNoDevice)
	fx.server.fake.AddDevice("fake1")
	require.ErrorIs(t, ln.TransportErr(Rsocket), cm.ErrWrongDevice)
	fx.server.fake.RestoreDevice("fake0")
	require.NoError(t, ln.TransportErr(RDMA))
}

func TestAServerThatChangesItsUserCarriesOnOverTCP(t *testing.T) {
	fx := fakeSetup{device: ordinary}.twoHosts(t)
	ln := fx.listen(t)
	c, s := fx.connect(t, ln, RDMA)
	fx.server.fake.ChangeUser()
	require.ErrorIs(t, ln.TransportErr(RDMA), verbs.ErrPermission)
	testkit.Eventually(t, "every id to be closed", func() bool { return fx.server.fake.Live().Managers == 0 })
	transfer(t, s, c, 1<<20)
	fx.connect(t, ln, TCP)
}

func TestAListenerStopsTryingForWhatCannotCome(t *testing.T) {
	for _, cause := range []error{verbs.ErrNotBuilt, syscall.EACCES} {
		fx := fakeSetup{device: ordinary}.twoHosts(t)
		fx.server.fake.FailOpen(cause)
		ln := fx.listen(t)
		require.ErrorIs(t, ln.TransportErr(RDMA), cause)
		require.Equal(t, transport.NotApplicable, transport.ReasonOf(ln.TransportErr(RDMA)))
	}
}

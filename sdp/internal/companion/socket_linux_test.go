package companion

import (
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestADialFromAChosenAddressTakesNoReservedPort(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	require.NoError(t, err)
	defer home.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Skip("only root can give one thread a network namespace:", err)
	}
	defer func() { require.NoError(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)) }()
	require.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_local_reserved_ports", []byte("40000"), 0))
	bindTo := &net.TCPAddr{}
	d := net.Dialer{LocalAddr: bindTo, Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		require.NoError(t, raw.Control(func(fd uintptr) { _, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE) }))
		if err != nil {
			t.Skip("IP_LOCAL_PORT_RANGE came with Linux 6.3:", err)
		}
		return requestPort(raw, 40000, bindTo)
	}}
	_, err = d.Dial("tcp4", "127.0.0.1:1")
	require.ErrorIs(t, err, syscall.EADDRINUSE)
}

// Under sdpctl go a caller's buffer may be on its stack, although the stream's Write lets it escape. So
// the compiler must see that nothing here stores a pointer to it.
func TestAWriteLeavesItsBytesOnTheStack(t *testing.T) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fds[0]) //nolint:errcheck // nothing to flush
	defer unix.Close(fds[1]) //nolint:errcheck // the same
	got := make([]byte, 4)
	require.Zero(t, testing.AllocsPerRun(10, func() {
		first, second := [1]byte{'a'}, [2]byte{'b', 'c'}
		if n, err := (socket{fd: fds[0]}).write(first[:], second[:]); n != 3 || err != nil {
			t.Fatal(n, err)
		}
		if n, _ := unix.Read(fds[1], got); n != 3 || string(got[:n]) != "abc" {
			t.Fatal(got)
		}
	}))
}

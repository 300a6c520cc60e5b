//go:build linux && cgo

package verbs

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func needGuest(t *testing.T) netip.Addr {
	t.Helper()
	if !testkit.InGuest() {
		t.Skip("changes the host's devices: runs only in a guest")
	}
	return deviceAddr(t, "SDP_TEST_ADDR")
}

// start runs a command, and returns a wait for its success.
func start(t *testing.T, command string) (wait func()) {
	t.Helper()
	args := strings.Fields(command)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	return func() {
		t.Helper()
		select {
		case err := <-done:
			require.NoError(t, err, command)
		case <-time.After(testkit.Timeout):
			t.Fatalf("%s did not finish", command)
		}
	}
}

const (
	removeDevice = "rdma link del rxe0"
	addDevice    = "rdma link add rxe0 type rxe netdev eth0"
)

// restoreDevice waits for the addresses too, which the kernel adds in the background.
func restoreDevice(t *testing.T, ip netip.Addr) {
	t.Helper()
	start(t, addDevice)()
	m := own(Open())(t)
	testkit.Eventually(t, "the address to be bound", func() bool {
		id, err := m.NewID()
		if err == nil {
			err = id.Bind(netip.AddrPortFrom(ip, 0), false)
			_ = id.Close()
		}
		return err == nil
	})
	require.NoError(t, m.Close())
}

func TestDeviceRemoval(t *testing.T) {
	ip := needGuest(t)
	m := own(Open())(t)
	listener := listen(t, m, netip.IPv6Unspecified())
	var previous *Device
	var descriptors []int
	for _, busy := range []bool{true, false, true} {
		client, server := connect(t, m, listener, ip)
		exchange(t, client, server)
		device := client.Device()
		require.NotSame(t, previous, device)
		previous = device
		watcher := own(device.Watch())(t)

		var removal func()
		if busy {
			removal = start(t, removeDevice)
			for heard := 0; heard < 2; {
				if must(m.Next())(t).Type == EventDeviceRemoval {
					heard++
				}
			}
			_, err := device.NewPD()
			require.ErrorIs(t, err, unix.ENODEV)
		}
		require.NoError(t, watcher.Close())
		client.close(t)
		server.close(t)
		if !busy { // no id is left to hear of it
			removal = start(t, removeDevice)
		}
		removal()

		_, err := Open()
		require.ErrorIs(t, err, ErrNoDevice)
		restoreDevice(t, ip)
		descriptors = append(descriptors, len(must(os.ReadDir("/proc/self/fd"))(t)))
	}
	require.Equal(t, descriptors[0], descriptors[2])
	client, server := connect(t, m, listener, ip)
	exchange(t, client, server)
}

func TestRemovalSparesOtherDevices(t *testing.T) {
	needGuest(t)
	_, client, server := pair(t)
	for _, command := range []string{
		"ip link add spare0 type dummy", "ip addr add 203.0.113.1/24 dev spare0", "ip link set spare0 up",
		"rdma link add rxe1 type rxe netdev spare0",
	} {
		start(t, command)()
	}
	defer func() { start(t, "ip link del spare0")() }()
	m := own(Open())(t)
	listener := listen(t, m, netip.MustParseAddr("203.0.113.1"))
	require.Equal(t, "rxe1", listener.Device().Name())
	require.NoError(t, listener.Close())
	require.NoError(t, m.Close())
	start(t, "rdma link del rxe1")()
	exchange(t, client, server)
}

// inChild reports whether the caller is a fresh process that runs only this test.
// If not, it runs one, behind the given shell commands in a mount namespace.
func inChild(t *testing.T, setup string) bool {
	t.Helper()
	if os.Getenv("SDP_TEST_CHILD") != "" {
		return true
	}
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "unshare", "--mount", "sh", "-ec", setup+"\nexec \"$@\"", "sh",
		must(os.Executable())(t), "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "SDP_TEST_CHILD=1")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s%s", out, &stderr)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	require.Empty(t, stderr.String())
	return false
}

func TestMissingPieces(t *testing.T) {
	needGuest(t)
	for _, tc := range []struct {
		name, setup string
		want        error
		advice      string
	}{
		{"library", "mount --bind /dev/null /usr/lib/*/librdmacm.so.1", ErrNoLibrary, "apt install"},
		{"provider", "mount -t tmpfs none /etc/libibverbs.d", ErrNoProvider, "ibverbs-providers"},
		{"nodes", "mount -t tmpfs none /dev/infiniband", ErrPermission, "--device"},
		{"device", "mount -t tmpfs none /sys/class/infiniband", ErrNoDevice, "rdma link add"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if !inChild(t, tc.setup) {
				return
			}
			_, err := Open()
			require.ErrorIs(t, err, tc.want)
			require.ErrorContains(t, err, tc.advice)
			_, err = Devices()
			require.ErrorIs(t, err, tc.want)
		})
	}
}

// The process starts short of descriptors and gains them one by one.
func TestDescriptorsRunOutAndReturn(t *testing.T) {
	ip := needGuest(t)
	if !inChild(t, "") {
		return
	}
	limit := uint64(len(must(os.ReadDir("/proc/self/fd"))(t)))
	starve := func(try func() error) {
		t.Helper()
		for n := limit - 1; ; n++ {
			restore := lower(t, unix.RLIMIT_NOFILE, n)
			err := try()
			restore()
			if err == nil {
				require.GreaterOrEqual(t, n, limit, "it must have failed at first")
				return
			}
			require.ErrorIs(t, err, unix.EMFILE)
			require.NotErrorIs(t, err, ErrNoDevice)
		}
	}
	var m *Manager
	starve(func() error { _, err := Devices(); return err })
	starve(func() (err error) { m, err = Open(); return err })
	own(m, nil)(t)
	var id *ID
	starve(func() error {
		id = own(m.NewID())(t)
		return id.Bind(netip.AddrPortFrom(ip, 0), false)
	})
	require.NoError(t, id.Listen(1))
	client, server := connect(t, m, id, ip)
	exchange(t, client, server)
}

func TestLockedMemoryLimit(t *testing.T) {
	_, client, _ := pair(t)
	mem := mapMemory(t, 1<<20)
	header, caps := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	require.NoError(t, unix.Capget(&header, &caps[0]))
	caps[0].Effective &^= 1 << unix.CAP_IPC_LOCK

	failures := make(chan error)
	for _, limit := range []uint64{64 << 10, 0} {
		restore := lower(t, unix.RLIMIT_MEMLOCK, limit)
		go func() {
			runtime.LockOSThread() // never unlocked, so the weakened thread ends
			err := unix.Capset(&header, &caps[0])
			if err == nil {
				_, err = client.pd.Register(mem, AccessLocal)
			}
			failures <- err
		}()
		err := <-failures
		restore()
		require.ErrorIs(t, err, unix.ENOMEM)
		require.ErrorContains(t, err, fmt.Sprintf("RLIMIT_MEMLOCK) is %d KiB", limit>>10))
	}
	own(client.pd.Register(mem, AccessLocal))(t)
}

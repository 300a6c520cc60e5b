package provider

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func TestOnlyRDMAUeventsEndTheWait(t *testing.T) {
	require.True(t, isRDMAUevent([]byte("add@/devices/virtual/infiniband/rxe0\x00ACTION=add\x00SUBSYSTEM=infiniband\x00NAME=rxe0\x00")))
	require.False(t, isRDMAUevent([]byte("add@/devices/virtual/net/infiniband\x00ACTION=add\x00SUBSYSTEM=net\x00")))
}

func TestAUserNamespaceDoesNotWaitForUevents(t *testing.T) {
	const variable = "SDP_TEST_ALONE"
	if os.Getenv(variable) != "" {
		ctx, cancel := context.WithCancel(t.Context())
		cancel() // A wait would report true.
		require.False(t, System().AwaitDevice(ctx))
		return
	}
	if testkit.InGuest() {
		t.Skip("it needs a host with no device, and a guest's chroot allows no user namespace")
	}
	child := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env, child.Stdout = append(os.Environ(), variable+"=1"), t.Output()
	child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET}
	testkit.Need(t, "a user namespace", child.Start())
	require.NoError(t, child.Wait())
}

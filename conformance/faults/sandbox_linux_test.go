package faults

import (
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A Lack describes a system call that the kernel refuses. If the bits of Mask in
// one of its arguments equal Value, the call does nothing and returns Errno.
type Lack struct {
	Call, Argument, Mask, Value uint32
	Errno                       syscall.Errno
}

// simulateLack installs a seccomp filter on all threads. It cannot be removed.
var simulateLack = agent.DefineAction("SimulateLack", func(l Lack) error {
	const (
		load      = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		ifEqual   = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		arguments = 16 // their offset in struct seccomp_data; the low half of each comes first
	)
	filter := []unix.SockFilter{
		{Code: load},
		{Code: ifEqual, K: l.Call, Jf: 4},
		{Code: load, K: arguments + 8*l.Argument},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: l.Mask},
		{Code: ifEqual, K: l.Value, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(l.Errno)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	return unless(errno == 0 && thread == 0, "seccomp: thread %d: %w", thread, errno)
})

// transportErr fails if the latest listener doesn't offer a transport.
var transportErr = agent.DefineAction("TransportErr", func(tr sdp.Transport) error {
	return agent.ListenerOf(agent.Latest).Listener.(*sdp.Listener).TransportErr(tr)
})

func lacks() map[string]Lack {
	const all = ^uint32(0)
	found := map[string]Lack{
		// gVisor takes this for a plain read, which succeeds.
		"MSG_OOB_succeeds": {Call: unix.SYS_RECVFROM, Argument: 3, Mask: unix.MSG_OOB, Value: unix.MSG_OOB},
	}
	for name, l := range map[string]Lack{
		"memfd_create": {Call: unix.SYS_MEMFD_CREATE},
		"F_ADD_SEALS":  {Call: unix.SYS_FCNTL, Argument: 1, Mask: all, Value: unix.F_ADD_SEALS},
		"F_GET_SEALS":  {Call: unix.SYS_FCNTL, Argument: 1, Mask: all, Value: unix.F_GET_SEALS},
		"MADV_REMOVE":  {Call: unix.SYS_MADVISE, Argument: 2, Mask: all, Value: unix.MADV_REMOVE},
		"mremap":       {Call: unix.SYS_MREMAP},
		"ppoll":        {Call: unix.SYS_PPOLL},
		"fstatfs":      {Call: unix.SYS_FSTATFS},
	} {
		for _, l.Errno = range []syscall.Errno{unix.ENOSYS, unix.EINVAL, unix.EPERM} {
			found[name+"_"+unix.ErrnoName(l.Errno)] = l
		}
	}
	// ppoll also returns EINVAL when the descriptor limit is zero, so shared memory
	// works around that error and does not fall back.
	delete(found, "ppoll_EINVAL")
	return found
}

func TestKernelLacksSomething(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		for name, lack := range lacks() {
			for _, role := range []string{"listener", "dialler"} {
				t.Run(fmt.Sprint(name, "/", role), func(t *testing.T) {
					p, e := spawn(t), local(tr, sdp.TCP)
					failure := simulateLack.Start(p, lack).Reply(t).Err
					testkit.Need(t, "seccomp", unless(failure == "", "%s", failure))
					e.Any = true
					f := p.connectAs(role, e)
					p.sendEachWay(f, 100)
					p.sendEachWay(f, burst)
					require.Equal(t, sdp.TCP, sdp.TransportOf(f.Conn))
					if role == "listener" {
						require.NotEmpty(t, transportErr.Start(p, tr).Reply(t).Err)
					} else {
						require.Len(t, p.usage().Stats.Fallbacks, 1)
					}
				})
			}
		}
	}, sdp.SharedMemory)
}

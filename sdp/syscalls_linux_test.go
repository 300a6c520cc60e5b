package sdp

import (
	"os"
	"os/exec"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// forbidIO makes the kernel kill the process if this thread does any I/O.
func forbidIO() error {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}}
	for _, call := range []uint32{
		unix.SYS_READ, unix.SYS_WRITE, unix.SYS_IOCTL, unix.SYS_PPOLL,
		unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_RECVFROM, unix.SYS_RECVMSG,
	} {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_KILL_PROCESS})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(program))); errno != 0 {
		return errno
	}
	return nil
}

func TestPollingMakesNoSystemCall(t *testing.T) {
	const variable = "SDP_TEST_FORBID_IO"
	eachFixture(t, func(t *testing.T, fx *fixture) {
		if os.Getenv(variable) == "" {
			for mode, want := range map[string]string{"poll": "exit status 0", "write": "bad system call"} {
				child := exec.Command(must[string](t)(os.Executable()), "-test.run=^"+t.Name()+"$")
				child.Dir, child.Env = t.TempDir(), append(os.Environ(), variable+"="+mode)
				out, _ := child.CombinedOutput()
				require.Contains(t, child.ProcessState.String(), want, "%s", out)
			}
			return
		}
		c, s := fx.pair(t)
		transfer(t, c, s, 10)
		runtime.LockOSThread()
		require.NoError(t, forbidIO())
		for range 100_000 {
			c.c.stream.Ready(transport.In)
			c.c.stream.Ready(transport.Out)
		}
		if os.Getenv(variable) == "write" {
			_, _ = os.Stderr.WriteString("this shows that the filter works\n")
		}
		unix.Exit(0)
	})
}

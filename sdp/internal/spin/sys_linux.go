package spin

import (
	"encoding/binary"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// WakeSysmon makes the cheapest system call that goes through the scheduler.
func WakeSysmon() { _, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0) }

// ownUsage covers all the threads of the process.
func ownUsage() processUsage {
	var u unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &u) // only a bad argument fails
	return processUsage{user: time.Duration(u.Utime.Nano()), total: time.Duration(u.Utime.Nano() + u.Stime.Nano())}
}

// hostUsage covers the processors that the calling thread may run on.
func hostUsage() limits.Usage {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed) // with none, they never seem contended
	return limits.HostUsage(allowed.IsSet)
}

// pollerFD is the runtime's epoll descriptor, which it opens before its other one.
var pollerFD = sync.OnceValue(func() int32 {
	time.AfterFunc(time.Hour, func() {}).Stop() // the first timer starts the poller
	var fd int32
	for !isPollDescriptor(uintptr(fd)) {
		fd++
	}
	return fd
})

// pollerHasEvents looks at the runtime's poller without taking anything from it.
func pollerHasEvents() bool {
	p := unix.PollFd{Fd: pollerFD(), Events: unix.POLLIN}
	var now unix.Timespec
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return p.Revents&unix.POLLIN != 0
}

// BlockOn is the system call behind a [Blocker]. It holds the thread and its processor until one of
// two descriptors is readable, and says which. It expires after limit, or when the runtime's
// poller has events. The runtime's signal for preemption ends it too, with no reason given.
func BlockOn(first, second int, limit time.Duration) (firstReady, secondReady, expired bool) {
	p := [...]unix.PollFd{
		{Fd: int32(first), Events: unix.POLLIN}, {Fd: int32(second), Events: unix.POLLIN}, {Fd: pollerFD(), Events: unix.POLLIN},
	}
	timeout := unix.NsecToTimespec(int64(limit))
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), uintptr(len(p)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	return p[0].Revents != 0, p[1].Revents != 0, n == 0 || p[2].Revents != 0 || errno != 0 && errno != unix.EINTR
}

// awaitPoller parks until the poller has run, by waiting for an event that is
// already there. With no descriptor free it leaves the polling to the runtime.
func awaitPoller() {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return
	}
	file := os.NewFile(uintptr(fd), "sdpnet")
	defer file.Close()
	raw, err := file.SyscallConn()
	if err != nil {
		return
	}
	// Read forgets earlier events, so ours is raised from inside it.
	raised := false
	_ = raw.Read(func(fd uintptr) bool { // fails at once if the poller has no room
		if raised {
			return true
		}
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, err := unix.Write(int(fd), one[:])
		raised = true
		return err != nil
	})
}

package limits

import (
	"math"

	"golang.org/x/sys/unix"
)

// LockedMemory returns how many bytes the process may lock, and so register with a device.
func LockedMemory() uint64 {
	// CAP_IPC_LOCK lifts the limit, but only in the initial user namespace.
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if all, unknown := AllUsersMapped(); err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && (all || unknown != nil) {
		return math.MaxUint64
	}
	limit := unix.Rlimit{Cur: 8 << 20} // Linux's default
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur
}

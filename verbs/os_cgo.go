//go:build linux && cgo

package verbs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// sysPollable gives Go's poller its own copy of a descriptor that the library
// will close.
func sysPollable(fd int) (*os.File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(dup), "rdma events"), nil
}

func sysCloseFD(fd int) error { return unix.Close(fd) }

func sysFileID(fd int) (fileID, error) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return fileID{uint64(st.Dev), st.Ino, uint64(st.Rdev)}, err //nolint:unconvert // 32 bits on MIPS
}

// sysReplaceWithNull closes the files behind fds by putting /dev/null in their place.
// The numbers stay taken until their owner closes them, and any command on them fails.
func sysReplaceWithNull(fds ...int) error {
	null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	for _, fd := range fds {
		err = errors.Join(err, unix.Dup3(null, fd, unix.O_CLOEXEC))
	}
	return errors.Join(err, unix.Close(null))
}

func sysLockLimit() (bytes uint64, limited bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur, err == nil && limit.Cur != unix.RLIM_INFINITY
}

// sysIdentityChanged compares the process's ids with those that it had at exec.
func sysIdentityChanged() bool {
	const atUID, atEUID, atGID, atEGID = 11, 12, 13, 14
	now := map[uintptr]int{atUID: os.Getuid(), atEUID: os.Geteuid(), atGID: os.Getgid(), atEGID: os.Getegid()}
	vector, _ := unix.Auxv() // empty if the runtime was given none
	for _, entry := range vector {
		if id, ok := now[entry[0]]; ok && uint32(id) != uint32(entry[1]) {
			return true
		}
	}
	return false
}

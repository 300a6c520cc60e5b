package bufpool

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func mapPages(n int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// On older kernels, copy-on-write after a fork would give this process new
	// pages, while the device kept using the pinned ones.
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(os.NewSyscallError("madvise", err), unmapPages(mem))
	}
	return mem, nil
}

func unmapPages(mem []byte) error { return os.NewSyscallError("munmap", unix.Munmap(mem)) }

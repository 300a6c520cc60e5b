package main

import (
	"math"

	"golang.org/x/sys/unix"
)

func readMemlock() memlock {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == noLimit {
		return unlimitedMemlock
	}
	// CAP_IPC_LOCK counts only in the initial user namespace, so the kernel is asked to lock more
	// than the limit. Pages that can't be touched take no memory.
	pages, err := unix.Mmap(-1, 0, int(min(limit.Cur+1, math.MaxInt)), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_LOCKED)
	if err == nil {
		_ = unix.Munmap(pages)
	}
	return memlock{soft: limit.Cur, hard: limit.Max, lifted: err == nil}
}

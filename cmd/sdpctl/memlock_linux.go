package main

import "golang.org/x/sys/unix"

// lockedMemoryLimit returns RLIMIT_MEMLOCK in bytes, or noLimit.
func lockedMemoryLimit() uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return noLimit
	}
	return limit.Cur
}

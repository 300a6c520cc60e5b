package shm

import (
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// The Go runtime dies if it can't map memory. So we take at most half of the mappings
// that a process may have, and a quarter of the address space that it had left
// when it first used shared memory.
var (
	mapped    atomic.Int64
	maxMapped = sync.OnceValue(func() int64 { return limits.Number("/proc/sys/vm/max_map_count", 65530) / 2 })

	mappedBytes    atomic.Int64
	maxMappedBytes = sync.OnceValue(func() int64 {
		limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
		_ = unix.Getrlimit(unix.RLIMIT_AS, &limit)
		free := int64(min(limit.Cur, math.MaxInt)) // MaxInt is the limit on 32-bit systems.
		if pages := limits.Numbers("/proc/self/statm"); len(pages) > 0 {
			free -= pages[0] * int64(os.Getpagesize())
		}
		return free / 4
	})

	errTooManyMappings = fmt.Errorf("this process has as many shared-memory connections as vm.max_map_count "+
		"and its address space (ulimit -v) leave room for: %w", unix.ENOMEM)
)

// mappingsShort reports whether new connections should use another transport. The last quarter
// of each limit is kept for clients that are already in a backlog, because they can no longer
// fall back.
func mappingsShort() bool {
	return mapped.Load() >= maxMapped()-maxMapped()/4 || mappedBytes.Load() >= maxMappedBytes()-maxMappedBytes()/4
}

// countMapping adds a mapping to the counts, and reports whether they are within the limits.
func countMapping(size int) bool {
	n, bytes := mapped.Add(1), mappedBytes.Add(int64(size))
	return n <= maxMapped() && bytes <= maxMappedBytes()
}

func uncountMapping(size int) {
	mapped.Add(-1)
	mappedBytes.Add(-int64(size))
}

package agent

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/sdpnet/sdpnet/sdp"
)

// The commands for the agent's own resources.
var (
	// Measure returns the agent's usage. It fails if Accept has failed in a Serve.
	Measure = Define("Measure", func(None) (Usage, error) {
		if failure := acceptFailure.Load(); failure != nil {
			return Usage{}, *failure
		}
		return ReadUsage()
	})

	// Collect collects garbage, and returns free memory to the system.
	Collect = DefineAction("Collect", func(None) error {
		debug.FreeOSMemory()
		return nil
	})
)

// Usage is what a process holds.
type Usage struct {
	Goroutines, Threads, Descriptors int
	Mappings, FileMappings           int
	Resident, Pinned, Heap           int // bytes; Pinned is the kernel's count
	Open, QueuePairs                 int // connections that the program has, and queue pairs that RDMA workers serve
	Stats                            sdp.Stats
}

// ReadUsage returns the usage of this process.
func ReadUsage() (Usage, error) {
	status, err1 := os.ReadFile("/proc/self/status")
	maps, err2 := os.ReadFile("/proc/self/maps")
	fds, err3 := os.ReadDir("/proc/self/fd")
	err := errors.Join(err1, err2, err3)
	field := func(name string) int {
		_, rest, _ := strings.Cut(string(status), "\n"+name+":")
		number, _, _ := strings.Cut(rest, "\n")
		n, bad := strconv.Atoi(strings.Trim(number, " \tkB"))
		err = errors.Join(err, bad)
		return n
	}
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	u := Usage{
		Goroutines: runtime.NumGoroutine(), Threads: field("Threads"), Descriptors: len(fds),
		Mappings: strings.Count(string(maps), "\n"), FileMappings: strings.Count(string(maps), " /"),
		Resident: field("VmRSS") << 10, Pinned: field("VmPin") << 10, Heap: int(memory.HeapAlloc),
		Stats: sdp.ReadStats(),
	}
	for _, s := range u.Stats.Transports {
		u.Open += int(s.Open)
	}
	for _, loads := range u.Stats.Workers {
		for _, n := range loads {
			u.QueuePairs += n
		}
	}
	return u, err
}

func (u Usage) String() string {
	return fmt.Sprintf("%d goroutines, %d threads, %d descriptors, %d mappings (%d of files), %d KiB pinned, %d KiB of heap",
		u.Goroutines, u.Threads, u.Descriptors, u.Mappings, u.FileMappings, u.Pinned>>10, u.Heap>>10)
}

package faults

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp"
)

// Usage is what a process holds.
type Usage struct {
	Goroutines, Threads, Descriptors int
	Mappings, FileMappings           int
	Resident, Pinned, Heap           int // bytes; Pinned is the kernel's count
	Open, Links                      int // connections that the program has, and that RDMA workers serve
	Stats                            sdp.Stats
}

func measure() (Usage, error) {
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
			u.Links += n
		}
	}
	return u, err
}

func (u Usage) String() string {
	return fmt.Sprintf("%d goroutines, %d threads, %d descriptors, %d mappings (%d of files), %d KiB pinned, %d KiB of heap",
		u.Goroutines, u.Threads, u.Descriptors, u.Mappings, u.FileMappings, u.Pinned>>10, u.Heap>>10)
}

// An end is either of the two processes.
type end struct {
	name    string
	pid     int
	usage   func() Usage
	collect func()
}

func ourEnd(t *testing.T) end {
	return end{"dialler", os.Getpid(), func() Usage {
		u, err := measure()
		require.NoError(t, err)
		return u
	}, debug.FreeOSMemory}
}

func (p *process) end() end {
	return end{"listener", p.cmd.Process.Pid, p.usage, func() { tell(p, "Collect", none) }}
}

func bothEnds(t *testing.T, p *process) [2]end { return [2]end{ourEnd(t), p.end()} }

// collected returns the usage without garbage.
func (e end) collected() Usage {
	e.collect()
	return e.usage()
}

// atRest waits until the end has no connection left, and returns its usage.
func (e end) atRest(t *testing.T) Usage {
	t.Helper()
	eventually(t, func() error {
		u := e.usage()
		return unless(u.Open == 0 && len(u.Stats.Workers) == 0 && u.Stats.PinnedBytes == 0,
			"the %s still has %d connections, workers %v and %d bytes pinned", e.name, u.Open, u.Stats.Workers, u.Stats.PinnedBytes)
	})
	return e.collected()
}

// The runtime and malloc map anonymous memory as they see fit, and the heap keeps
// the room that tables once needed.
const (
	mappingSlack = 48
	heapSlack    = 1 << 20
)

// backTo waits until the end holds no more than it did.
func (e end) backTo(t *testing.T, was Usage) {
	t.Helper()
	var now Usage
	e.atRest(t)
	eventually(t, func() error {
		now = e.collected()
		return unless(now.Goroutines <= was.Goroutines && now.Threads <= was.Threads && now.Descriptors <= was.Descriptors &&
			now.FileMappings <= was.FileMappings && now.Mappings <= was.Mappings+mappingSlack &&
			now.Pinned <= was.Pinned && now.Heap <= was.Heap+heapSlack, "the %s had %v\nand has %v", e.name, was, now)
	})
	t.Logf("the %s had %v; has %v", e.name, was, now)
}

// cpu returns the processor time that the end has used, without waking it.
func (e end) cpu(t *testing.T) time.Duration {
	var used unix.Timespec
	clock := int32(^e.pid<<3 | 2) // as clock_getcpuclockid makes it
	require.NoError(t, unix.ClockGettime(clock, &used))
	return time.Duration(used.Nano())
}

// awaitIdle waits for a spell in which the end uses under 2% of a processor. A
// loaded machine still gives a spinning process far more than that.
func (e end) awaitIdle(t *testing.T) {
	t.Helper()
	const spell = 500 * time.Millisecond
	eventually(t, func() error {
		before := e.cpu(t)
		time.Sleep(spell)
		used := e.cpu(t) - before
		return unless(used < spell/50, "the %s used %v of processor time in %v", e.name, used, spell)
	})
}

// switches counts the times that the end's threads have left a processor, and
// reports whether all are asleep.
func (e end) switches(t *testing.T) (n int, asleep bool) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", e.pid))
	require.NoError(t, err)
	require.NotEmpty(t, threads)
	asleep = true
	for _, file := range threads {
		status, err := os.ReadFile(file)
		require.NoError(t, err)
		asleep = asleep && strings.Contains(string(status), "\nState:\tS")
		n += number(t, file, "voluntary_ctxt_switches:") + number(t, file, "nonvoluntary_ctxt_switches:")
	}
	return n, asleep
}

// awaitSleep waits for a spell in which none of the end's threads runs at all.
func (e end) awaitSleep(t *testing.T, spell time.Duration) {
	t.Helper()
	last, since := -1, time.Now()
	eventually(t, func() error {
		if n, asleep := e.switches(t); n != last || !asleep {
			last, since = n, time.Now()
		}
		return unless(time.Since(since) >= spell, "the %s never sleeps for %v: it has switched %d times", e.name, spell, last)
	})
}

// spareThreads has the runtime start more threads than it will need. It never
// ends one, so otherwise their number would creep up by chance.
func spareThreads() {
	var locked, done sync.WaitGroup
	n := runtime.GOMAXPROCS(0) + 40 // more than the goroutines that any test has in system calls at once
	locked.Add(n)
	for range n {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()
}

func limitLockedMemory(bytes uint64) error {
	return unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: bytes})
}

func run(command string) (string, error) {
	words := strings.Fields(command)
	out, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", command, err, out)
	}
	return string(out), nil
}

// rdmaObjects counts the kernel's objects of each kind that belong to processes
// of this binary.
func rdmaObjects() (map[string]int, error) {
	name, err := os.ReadFile("/proc/self/comm")
	if err != nil {
		return nil, err
	}
	counts := map[string]int{}
	for _, kind := range []string{"qp", "cm_id", "cq", "mr", "pd"} {
		out, err := run("rdma res show " + kind)
		if err != nil {
			return nil, err
		}
		counts[kind] = strings.Count(out, " comm "+strings.TrimSpace(string(name)))
	}
	return counts, nil
}

func noRDMAObjects() error {
	counts, err := rdmaObjects()
	return errors.Join(err, unless(counts["qp"]+counts["cm_id"] == 0, "rdma res show still has %v", counts))
}

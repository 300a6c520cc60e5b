package faults

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// An end is the process at one end of the connections: the test's own, or an agent.
type end struct {
	name    string
	pid     int
	usage   func() agent.Usage
	collect func()
}

func ourEnd(t *testing.T) end {
	return end{"dialler", os.Getpid(), func() agent.Usage {
		u, err := agent.ReadUsage()
		require.NoError(t, err)
		return u
	}, debug.FreeOSMemory}
}

func (p *process) end() end {
	return end{"listener", p.PID, p.usage, func() { agent.Collect.Call(p.t, p, agent.None{}) }}
}

func bothEnds(t *testing.T, p *process) [2]end { return [2]end{ourEnd(t), p.end()} }

// collected collects garbage, and then returns the usage.
func (e end) collected() agent.Usage {
	e.collect()
	return e.usage()
}

// atRest waits until the end has no connection left, and returns its usage.
func (e end) atRest(t *testing.T) agent.Usage {
	t.Helper()
	testkit.EventuallyNoError(t, func() error {
		u := e.usage()
		return unless(u.Open == 0 && len(u.Stats.Workers) == 0 && u.Stats.PinnedBytes == 0,
			"the %s still has %d connections, workers %v and %d bytes pinned", e.name, u.Open, u.Stats.Workers, u.Stats.PinnedBytes)
	})
	return e.collected()
}

// These allow for the anonymous memory that the runtime and malloc map at times of
// their own choosing, and for maps and slices that never shrink.
const (
	mappingSlack = 48
	heapSlack    = 1 << 20
)

// backTo waits until the end holds no more than it did at an earlier measurement.
func (e end) backTo(t *testing.T, was agent.Usage) {
	t.Helper()
	var now agent.Usage
	e.atRest(t)
	testkit.EventuallyNoError(t, func() error {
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

// awaitIdle waits for an interval in which the end uses under 2% of a processor. A
// loaded machine still gives a spinning process far more than that.
func (e end) awaitIdle(t *testing.T) {
	t.Helper()
	const interval = 500 * time.Millisecond
	testkit.EventuallyNoError(t, func() error {
		before := e.cpu(t)
		time.Sleep(interval)
		used := e.cpu(t) - before
		return unless(used < interval/50, "the %s used %v of processor time in %v", e.name, used, interval)
	})
}

// switches counts the context switches of the end's threads, and reports whether
// all of them are asleep.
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

// awaitSleep waits for an interval in which none of the end's threads runs at all.
func (e end) awaitSleep(t *testing.T, interval time.Duration) {
	t.Helper()
	last, since := -1, time.Now()
	testkit.EventuallyNoError(t, func() error {
		if n, asleep := e.switches(t); n != last || !asleep {
			last, since = n, time.Now()
		}
		return unless(time.Since(since) >= interval, "the %s never sleeps for %v: it has switched %d times", e.name, interval, last)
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

var agentSpareThreads = agent.DefineAction("SpareThreads", func(agent.None) error {
	spareThreads()
	return nil
})

func (p *process) spareThreads() { agentSpareThreads.Call(p.t, p, agent.None{}) }

var agentLimitLockedMemory = agent.DefineAction("LimitLockedMemory", limitLockedMemory)

func limitLockedMemory(bytes uint64) error {
	return unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: bytes})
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
		out, err := agent.Output("rdma res show " + kind)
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

package faults

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// Once idleAfter has passed since its last byte was read, a connection may hold
	// at most idleSize bytes for both its ends together.
	idleSize  = 32 << 10
	idleAfter = 10 * time.Second

	burst = 300_000
)

// sharedBytes returns the memory of the memfds that the processes map, whether
// or not its pages count as resident in any of them.
func sharedBytes(t *testing.T, pids ...int) (total int) {
	t.Helper()
	seen := map[uint64]bool{}
	for _, pid := range pids {
		links, err := filepath.Glob(fmt.Sprintf("/proc/%d/map_files/*", pid))
		require.NoError(t, err)
		for _, link := range links {
			if target, _ := os.Readlink(link); !strings.HasPrefix(target, "/memfd:") {
				continue
			}
			var stat syscall.Stat_t
			if err := syscall.Stat(link, &stat); err != syscall.ENOENT && !seen[stat.Ino] {
				require.NoError(t, err)
				seen[stat.Ino] = true
				total += int(stat.Blocks) * 512
			}
		}
	}
	return total
}

func needSharedBytes(t *testing.T) {
	t.Helper()
	links, _ := filepath.Glob("/proc/self/map_files/*")
	testkit.Need(t, "/proc/self/map_files", unless(len(links) > 0, "it is empty"))
	_, err := os.Stat(links[0])
	testkit.Need(t, "root", err)
	if os.Getpagesize() != 4<<10 {
		t.Skip("the bounds are for pages of 4 KiB")
	}
}

// An Opening is what a server sends to each client before it reads. Then it
// closes the connection, or else echoes.
type Opening struct {
	Bytes int64
	Close bool
}

var serveOpening = agent.DefineAction("ServeOpening", func(o Opening) error {
	agent.Serve(agent.ListenerOf(agent.Latest), func(c net.Conn) {
		if agent.NewFlow(c).Send(o.Bytes) == nil && !o.Close {
			agent.EchoConn(c)
		}
		c.Close()
	})
	return nil
})

// A history is what connections did before they went idle.
type history struct {
	connections int
	opening     Opening
	traffic     func(i int, f *agent.Flow) error
	killed      bool // The peer is killed straight after the traffic.
}

func TestIdleMemoryGoesBack(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		needSharedBytes(t)
		few := count(tr, 200, 100)
		together(t, map[string]history{
			"one_burst": {connections: count(tr, 1000, few), traffic: func(_ int, f *agent.Flow) error { return f.Exchange(burst) }},
			"megabytes_unread": {connections: few, traffic: func(_ int, f *agent.Flow) error {
				// How much fits is another test's concern.
				if err := f.SendWithin(2_000_000, 100*time.Millisecond); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
					return err
				}
				return f.Receive(f.Sent())
			}},
			// Both ends sleep before each message, so wake-ups pile up in the sockets.
			"small_messages": {connections: few, traffic: func(i int, f *agent.Flow) (err error) {
				for n := 30 + i%32; n > 0 && err == nil; n-- {
					time.Sleep(time.Millisecond)
					err = f.Exchange(500)
				}
				return err
			}},
			"writer_closed": {connections: few, opening: Opening{Bytes: burst, Close: true},
				traffic: func(_ int, f *agent.Flow) error { return f.Drain() }},
			"writer_killed": {connections: few, opening: Opening{Bytes: burst}, killed: true,
				traffic: func(_ int, f *agent.Flow) error { return f.Receive(burst) }},
		}, func(t *testing.T, h history) {
			if isolate(t, inNewCgroup) {
				checkIdleMemory(t, tr, h)
			}
		})
	}, sdp.SharedMemory)
}

// checkIdleMemory gives connections a history, and waits for their memory to shrink.
func checkIdleMemory(t *testing.T, tr sdp.Transport, h history) {
	g, err := testkit.OwnMemoryCgroup()
	require.NoError(t, err)
	p := spawn(t)
	e, both := p.listen(local(tr)), bothEnds(t, p)
	serveOpening.Call(t, p, h.opening)
	ends := both[:]
	if h.killed {
		ends = both[:1]
	}
	// Allocate what all connections share before the first measurement.
	spareThreads()
	p.spareThreads()
	openMany(t, spawn(t).echo(local(tr)), 1)
	held := func() (shared, heap, kernel int) {
		var pids []int
		for _, end := range ends {
			heap += end.collected().Heap
			pids = append(pids, end.pid)
		}
		if !testkit.Race() { // The race detector's shadow memory has page tables of its own.
			kernel = kernelMemory(t, g)
		}
		return sharedBytes(t, pids...), heap, kernel
	}
	shared0, heap0, kernel0 := held()

	flows := make([]*agent.Flow, h.connections)
	for i := range flows {
		flows[i] = agent.NewFlow(dial(t, e))
	}
	require.NoError(t, inParallel(16, len(flows), func(i int) error { return h.traffic(i, flows[i]) }))
	if h.killed {
		p.Kill()
	}

	// The pause is long, because each measurement runs the garbage collector in both processes.
	for quiet, n := time.Now(), len(flows); ; time.Sleep(500 * time.Millisecond) {
		after := time.Since(quiet)
		shared, heap, kernel := held()
		shared, heap, kernel = (shared-shared0)/n, (heap-heap0)/n, (kernel-kernel0)/n
		report := fmt.Sprintf("after %.1f s each of %d connections holds %d bytes shared, %d of heap and %d in the kernel",
			after.Seconds(), n, shared, heap, kernel)
		if shared+heap+kernel <= idleSize {
			t.Log(report)
			break
		}
		require.Less(t, after, idleAfter, report)
	}

	if h.opening.Bytes == 0 {
		require.NoError(t, inParallel(4, len(flows), func(i int) error { return flows[i].Exchange(buffered) }))
	}
}

func TestIdleProcessNeverWakes(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		together(t, map[string]int64{"all_read": 0}, func(t *testing.T, unread int64) {
			p := spawn(t)
			flows := openMany(t, p.echo(local(tr, sdp.TCP)), 20)
			for _, f := range flows {
				require.NoError(t, f.Exchange(burst))
			}
			dialled := p.connectAs("dialler", local(tr))
			p.sendEachWay(dialled, burst)
			p.send(unread)
			require.NoError(t, dialled.Send(unread))

			// The runtime itself wakes once a minute, and until its scavenger is done.
			interval := 5 * time.Second
			if testkit.Long() {
				interval = 20 * time.Second
			}
			if tr == sdp.RDMA {
				// The kernel's probes of the companions must not reach us either.
				often := net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second}
				agent.SetKeepAlive.Call(t, p, agent.KeepAlive{Config: often})
				require.NoError(t, flows[0].Conn.(*sdp.Conn).SetKeepAliveConfig(often))
			}
			p.end().awaitSleep(t, interval)
			require.NoError(t, errors.Join(flows[0].Exchange(burst), dialled.Receive(unread)))
		})
	}, sdp.SharedMemory, sdp.RDMA)
}

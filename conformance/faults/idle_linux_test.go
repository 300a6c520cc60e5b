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

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// A connection holds at most idleSize for both ends, idleAfter its last byte was read.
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
	need(t, "/proc/self/map_files", unless(len(links) > 0, "it is empty"))
	_, err := os.Stat(links[0])
	need(t, "root", err)
	if os.Getpagesize() != 4<<10 {
		t.Skip("the bounds are for pages of 4 KiB")
	}
}

// Greet has the latest listener send so much to each client and then close, or
// else echo.
func (p *Peer) Greet(greeting Farewell, _ *None) error {
	return p.serve(func(c net.Conn) {
		if newFlow(c).send(greeting.Send) == nil && !greeting.Close {
			echo(c)
		}
		c.Close()
	})
}

// A history is what connections did before they went idle.
type history struct {
	connections int
	greeting    Farewell
	traffic     func(i int, f *flow) error
	killed      bool // the peer, straight afterwards
}

func TestIdleMemoryGoesBack(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		needSharedBytes(t)
		few := count(tr, 200, 100)
		together(t, map[string]history{
			"one_burst": {connections: count(tr, 1000, few), traffic: func(_ int, f *flow) error { return f.exchange(burst) }},
			"megabytes_unread": {connections: few, traffic: func(_ int, f *flow) error {
				// How much fits is another test's concern.
				if err := f.write(2_000_000, 100*time.Millisecond); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
					return err
				}
				return f.receive(f.sent.Load())
			}},
			// Both ends sleep before each message, so wake-ups pile up in the sockets.
			"small_messages": {connections: few, traffic: func(i int, f *flow) (err error) {
				for n := 30 + i%32; n > 0 && err == nil; n-- {
					time.Sleep(time.Millisecond)
					err = f.exchange(500)
				}
				return err
			}},
			"writer_closed": {connections: few, greeting: Farewell{Send: burst, Close: true},
				traffic: func(_ int, f *flow) error { return f.drain() }},
			"writer_killed": {connections: few, greeting: Farewell{Send: burst}, killed: true,
				traffic: func(_ int, f *flow) error { return f.receive(burst) }},
		}, func(t *testing.T, h history) {
			if isolate(t, inNewCgroup) {
				restAfter(t, tr, h)
			}
		})
	}, sdp.SharedMemory)
}

func restAfter(t *testing.T, tr sdp.Transport, h history) {
	g, p := ownCgroup(t), spawn(t)
	e, both := p.listen(local(tr)), bothEnds(t, p)
	tell(p, "Greet", h.greeting)
	ends := both[:]
	if h.killed {
		ends = both[:1]
	}
	// This pays for what all connections share.
	spareThreads()
	tell(p, "SpareThreads", none)
	openMany(t, spawn(t).echo(local(tr)), 1)
	held := func() (shared, heap, kernel int) {
		var pids []int
		for _, end := range ends {
			heap += end.collected().Heap
			pids = append(pids, end.pid)
		}
		if !raceDetector() { // whose shadow memory has page tables of its own
			kernel = g.kernel()
		}
		return sharedBytes(t, pids...), heap, kernel
	}
	shared0, heap0, kernel0 := held()

	flows := make([]*flow, h.connections)
	for i := range flows {
		flows[i] = newFlow(dial(t, e))
	}
	require.NoError(t, inParallel(16, len(flows), func(i int) error { return h.traffic(i, flows[i]) }))
	if h.killed {
		p.kill()
	}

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

	if h.greeting.Send == 0 {
		require.NoError(t, inParallel(4, len(flows), func(i int) error { return flows[i].exchange(lastWords) }))
	}
}

func TestIdleProcessNeverWakes(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		together(t, map[string]int64{"all_read": 0}, func(t *testing.T, unread int64) {
			p := spawn(t)
			flows := openMany(t, p.echo(local(tr, sdp.TCP)), 20)
			for _, f := range flows {
				require.NoError(t, f.exchange(burst))
			}
			dialled := p.connectAs("dialler", local(tr))
			p.converse(dialled, burst)
			tell(p, "Send", unread)
			require.NoError(t, dialled.send(unread))

			// The runtime itself wakes once a minute, and until its scavenger is done.
			spell := 5 * time.Second
			if long {
				spell = 20 * time.Second
			}
			p.end().awaitSleep(t, spell)
			require.NoError(t, errors.Join(flows[0].exchange(burst), dialled.receive(unread)))
		})
	}, sdp.SharedMemory)
}

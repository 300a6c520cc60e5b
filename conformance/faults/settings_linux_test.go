package faults

import (
	"errors"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// Both ends are in this process, so that the setting affects both.
func TestTrafficUnderUnusualSettings(t *testing.T) {
	t.Parallel()
	notInShortGuestRun(t)
	settings := map[string]func(*testing.T){
		"GOMAXPROCS=1":   func(*testing.T) { runtime.GOMAXPROCS(1) },
		"GOMAXPROCS=256": func(*testing.T) { runtime.GOMAXPROCS(256) },
		"GOGC=1":         func(*testing.T) { debug.SetGCPercent(1) },
		"GOMEMLIMIT":     func(*testing.T) { debug.SetMemoryLimit(1 << 20) },
		"profiling": func(t *testing.T) {
			runtime.SetCPUProfileRate(10_000)
			require.NoError(t, pprof.StartCPUProfile(io.Discard))
			t.Cleanup(pprof.StopCPUProfile)
		},
		"children": func(t *testing.T) {
			var done atomic.Bool
			wait := background(t, func() (err error) {
				for err == nil && !done.Load() {
					_, err = agent.Output("true")
				}
				return err
			})
			t.Cleanup(func() {
				done.Store(true)
				assert.NoError(t, wait())
			})
		},
		"few_descriptors": func(t *testing.T) {
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: 64}))
		},
	}
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		for name, apply := range settings {
			t.Run(name, func(t *testing.T) {
				if !isolate(t) {
					return
				}
				apply(t)
				e := echoHere(t, local(tr))
				require.NoError(t, inParallel(4, count(tr, 100, 10), func(i int) error {
					c, err := e.Dial(t.Context())
					if err != nil {
						return err
					}
					f := agent.NewFlow(c)
					return errors.Join(f.Exchange(64), f.Exchange(1+int64(i)*7919), f.Exchange(64), c.Close())
				}))
			})
		}
	})
}

// echoHere returns the endpoint of an echo server in this process.
func echoHere(t *testing.T, e agent.Endpoint) agent.Endpoint {
	ln, e := listen(t, e)
	agent.Serve(ln, agent.EchoConn)
	return e
}

// openAndUse opens connections that may fall back to TCP, and has each carry a burst.
func openAndUse(t *testing.T, e agent.Endpoint, n int) {
	t.Helper()
	for i, f := range openMany(t, e, n) {
		require.NoError(t, f.Exchange(buffered), "connection %d", i)
	}
	t.Logf("fallbacks among %d dials: %v", n, sdp.ReadStats().Fallbacks)
}

// The runtime dies when it can't map more heap, so connections must leave it room.
func TestLittleAddressSpace(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		if reduced() {
			t.Skip("the race detector maps memory of its own")
		}
		// Each of malloc's arenas would take 64 MiB.
		if !isolate(t, agent.WithEnv("MALLOC_ARENA_MAX=1")) {
			return
		}
		e := local(tr, sdp.TCP)
		e.Any = true
		e = spawn(t).echo(e)
		spareThreads()
		limit := uint64(number(t, "/proc/self/status", "VmSize:")<<10 + 512<<20)
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: limit, Max: limit}))
		openAndUse(t, e, 1000)
		runtime.KeepAlive(make([]byte, 128<<20))
	}, sdp.TCP, sdp.SharedMemory)
}

// After mlockall the kernel fills every new mapping, and refuses to take pages back.
func TestAllMemoryLocked(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		if needSharedBytes(t); !isolate(t) {
			return
		}
		const connections = 50
		e := local(tr, sdp.TCP)
		e.Any = true
		e = echoHere(t, e)
		require.NoError(t, echoOnce(t, e))
		spareThreads()
		testkit.Need(t, "the right to lock memory", unix.Mlockall(unix.MCL_FUTURE))
		openAndUse(t, e, connections)
		require.NoError(t, testkit.Poll(idleAfter, func() error {
			each := sharedBytes(t, os.Getpid()) / connections
			return unless(each <= idleSize, "each idle connection holds %d bytes", each)
		}))
	}, sdp.SharedMemory)
}

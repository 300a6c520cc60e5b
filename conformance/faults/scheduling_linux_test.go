package faults

import (
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// A stage says how far a request has got. Both processes map it from the shared
// file, because reporting it by a system call would wake the runtime's sysmon
// thread and so hide the fault.
type stage struct{ *atomic.Uint32 }

const (
	resting = iota
	writing
	draining
	computing
	released
	finished
)

func mapStage(fd int) (stage, error) {
	if err := unix.Ftruncate(fd, 8); err != nil {
		return stage{}, err
	}
	b, err := unix.Mmap(fd, 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return stage{}, err
	}
	return stage{(*atomic.Uint32)(unsafe.Pointer(&b[0]))}, nil
}

func (s stage) release() { s.CompareAndSwap(computing, released) }

func (s stage) await(t *testing.T, want uint32) {
	t.Helper()
	testkit.EventuallyNoError(t, func() error { return unless(s.Load() >= want, "the request has not reached stage %d", want) })
}

// A request is one byte, which says what the handler does before it computes.
const (
	justCompute = iota
	startTimer
	startCollection
	blockInWrite
	idleRequest // The handler does not compute.
	afterTrickle
	startBlockedWrite // It starts a Write that blocks, and then reads the next request.
	besideWrite
)

// compute is a server whose handler computes, without blocking, until the stage
// changes to released.
var compute = agent.DefineAction("Compute", func(id agent.ID) error {
	s, err := mapStage(sharedFD)
	if err != nil {
		return err
	}
	agent.Serve(agent.ListenerOf(id), func(c net.Conn) {
		defer c.Close()
		for request := make([]byte, 1); ; {
			if _, err := c.Read(request); err != nil {
				return
			}
			if request[0] == startBlockedWrite {
				go agent.NewFlow(c).Send(agent.Forever) //nolint:errcheck // it ends with the connection
				time.Sleep(100 * time.Millisecond)
				s.Store(writing)
				continue
			}
			if request[0] == idleRequest {
				continue
			}
			if request[0] == blockInWrite {
				s.Store(writing)
				for f := agent.NewFlow(c); s.Load() == writing; {
					if f.Send(agent.Chunk) != nil {
						return
					}
				}
			}
			s.Store(computing)
			switch request[0] {
			case startTimer:
				time.AfterFunc(time.Millisecond, s.release)
			case startCollection:
				go func() {
					runtime.GC()
					s.release()
				}()
			}
			for s.Load() == computing { //nolint:revive // this is the computing
			}
			s.Store(finished)
		}
	})
	return nil
})

func TestComputingHandlerHoldsNobodyUp(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		for _, procs := range []string{"1", "2", "64"} {
			t.Run("GOMAXPROCS="+procs, func(t *testing.T) { computeBeside(t, tr, spawn(t, agent.WithEnv("GOMAXPROCS="+procs))) })
		}
	}, sdp.TCP, sdp.SharedMemory, sdp.RDMA, sdp.Rsocket)
}

func computeBeside(t *testing.T, tr sdp.Transport, p *process) {
	// The runtime needs 10 or 20 ms to preempt the handler. The allowance is in the
	// server's processor time, so a loaded machine does not use it up. It is too
	// short for one of the library's timers to wake the runtime and hide the fault.
	allowance := 500 * time.Millisecond
	if inGuest {
		allowance *= 4
	}
	s, err := mapStage(int(p.shared.Fd()))
	require.NoError(t, err)
	server, same := p.end(), p.echo(local(tr))
	ours, plain := openMany(t, same, 1)[0], openMany(t, p.echo(local(sdp.TCP)), 1)[0]
	e := p.serve(local(tr), compute)

	for _, c := range []struct {
		name    string
		request byte
		beside  func() error
	}{
		{"bystander", justCompute, func() error { return ours.Exchange(64) }},
		{"plain_bystander", justCompute, func() error { return plain.Exchange(64) }},
		{"newcomer", justCompute, func() error { return echoOnce(t, same) }},
		{"after_light_traffic", afterTrickle, func() error { return plain.Exchange(64) }},
		{"beside_a_waiting_Write", besideWrite, func() error { return plain.Exchange(64) }},
		{"timer", startTimer, nil},
		{"collection", startCollection, nil},
		{"after_Write_waited", blockInWrite, func() error { return plain.Exchange(64) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			s.Store(resting)
			busy := dial(t, e)
			defer s.release()
			server.awaitSleep(t, 30*time.Millisecond)
			if c.request == besideWrite {
				_, err := busy.Write([]byte{startBlockedWrite})
				require.NoError(t, err)
				s.await(t, writing)
				server.awaitSleep(t, 30*time.Millisecond)
			}
			for i := 0; c.request == afterTrickle && i < 100; i++ {
				_, err := busy.Write([]byte{idleRequest})
				require.NoError(t, err)
				time.Sleep(time.Millisecond)
			}
			_, err := busy.Write([]byte{c.request})
			require.NoError(t, err)
			if c.request == blockInWrite {
				s.await(t, writing)
				server.awaitSleep(t, 30*time.Millisecond)
				s.Store(draining)
				go io.Copy(io.Discard, busy) //nolint:errcheck // it ends with the connection
			}
			s.await(t, computing)

			began, answered := server.cpu(t), func() error { return nil }
			if c.beside != nil {
				answered = background(t, func() error {
					defer s.release()
					return c.beside()
				})
			}
			var used time.Duration
			testkit.EventuallyNoError(t, func() error {
				if s.Load() >= released {
					return nil
				}
				used = server.cpu(t) - began
				return unless(used > allowance, "the handler neither computes nor is released")
			})
			s.release()
			s.await(t, finished)
			require.NoError(t, answered())
			require.LessOrEqual(t, used, allowance, "the server did nothing but compute")
		})
	}
}

func TestNoConnectionStarves(t *testing.T) {
	t.Parallel()
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		ln, e := listen(t, local(tr))
		var inProcess []*agent.Flow
		for range 4 {
			inProcess = append(inProcess, agent.NewFlow(dial(t, e)))
			far := accept(t, ln, e)
			go agent.EchoConn(far)
		}
		for _, procs := range []int{1, 2} {
			runtime.GOMAXPROCS(procs)
			setting := fmt.Sprint("GOMAXPROCS=", procs)
			p := spawn(t, agent.WithEnv(setting))
			plain, remote := openMany(t, p.echo(local(sdp.TCP)), 1), openMany(t, p.echo(local(tr)), 8)
			for name, flows := range map[string][]*agent.Flow{
				"two_processes": remote,
				"one_process":   inProcess,
				"mixed":         slices.Concat(plain, remote[:2], inProcess[:2]),
				"one_and_plain": slices.Concat(plain, remote[:1]),
			} {
				t.Run(setting+"/"+name, func(t *testing.T) { requireFairness(t, flows, count(tr, 1000, 100)) })
			}
		}
	})
}

// requireFairness has every flow make round trips without a pause, until the slowest
// has made so many.
func requireFairness(t *testing.T, flows []*agent.Flow, trips int) {
	// The others may average this many round trips for each one of the slowest. A
	// connection that is served only when sysmon polls the network, every 10 ms,
	// falls further behind than that. One that is merely slower does not.
	const lead = 1000
	var total, finished atomic.Int64
	made := make([]int, len(flows))
	err := inParallel(len(flows), len(flows), func(i int) error {
		for finished.Load() < int64(len(flows)) {
			if total.Add(1) > int64(lead*trips*len(flows)) {
				return errors.New("some starve")
			}
			if err := flows[i].Exchange(64); err != nil {
				finished.Store(int64(len(flows)))
				return err
			}
			if made[i]++; made[i] == trips {
				finished.Add(1)
			}
		}
		return nil
	})
	report := fmt.Sprint("round trips in ", t.Name(), ": ", made)
	require.NoError(t, err, report)
	t.Log(report)
}

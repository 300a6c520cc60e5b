package faults

import (
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// startChild runs a program until the test ends, and returns the descriptors
// beyond the standard three, and the mappings, that it has.
func startChild(t *testing.T) (descriptors []string, mappings string) {
	t.Helper()
	cmd := exec.Command("cat")
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		in.Close()
		require.NoError(t, cmd.Wait())
	})
	// Once it answers, its loader has closed what it opened.
	_, err = in.Write([]byte{0})
	require.NoError(t, err)
	_, err = io.ReadFull(out, make([]byte, 1))
	require.NoError(t, err)

	proc := fmt.Sprintf("/proc/%d/", cmd.Process.Pid)
	entries, err := os.ReadDir(proc + "fd")
	require.NoError(t, err)
	for _, entry := range entries {
		if name := entry.Name(); len(name) > 1 || name > "2" {
			target, err := os.Readlink(proc + "fd/" + name)
			require.NoError(t, err)
			descriptors = append(descriptors, target)
		}
	}
	mapped, err := os.ReadFile(proc + "maps")
	require.NoError(t, err)
	return descriptors, string(mapped)
}

func TestChildrenInheritNothing(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		inherited, _ := startChild(t) // whatever the test itself was started with
		bystander(t, tr)
		p := spawn(t)
		echoing := p.echo(local(tr))
		f := p.connect(local(tr))
		ln, e := listen(t, local(tr))
		require.NoError(t, f.Send(buffered))

		// A descriptor that is marked only after it is opened would slip through now.
		var done atomic.Bool
		dials := background(t, func() (err error) {
			for err == nil && !done.Load() {
				err = echoOnce(t, echoing)
			}
			return err
		})
		for range 10 {
			descriptors, mappings := startChild(t)
			require.Equal(t, inherited, descriptors)
			require.NotRegexp(t, "memfd:|infiniband", mappings)
		}
		done.Store(true)
		require.NoError(t, dials())

		// The children live on, and keep neither the connection nor the port.
		require.NoError(t, f.Send(buffered))
		require.NoError(t, f.Close())
		require.EqualValues(t, 2*buffered, p.drain())
		require.NoError(t, ln.Close())
		requireOpError(t, echoOnce(t, e), "dial", syscall.ECONNREFUSED)
		listen(t, e)
	})
}

func TestDroppedWithoutClose(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		p, us := spawn(t), ourEnd(t)
		spareThreads()
		require.NoError(t, echoOnce(t, p.echo(local(tr))))
		before := us.atRest(t)

		e := local(tr)
		func() {
			ln, err := e.Listen()
			require.NoError(t, err)
			e.Address = ln.Addr().String()
			p.dial(e)
			accepted, err := e.Accept(ln)
			require.NoError(t, err)
			require.NoError(t, agent.NewFlow(accepted).Send(buffered))
			_, err = e.Dial(t.Context()) // dropped at one end, and never accepted at the other
			require.NoError(t, err)
			runtime.KeepAlive(ln)
		}()

		testkit.EventuallyNoError(t, func() error {
			runtime.GC()
			ln, err := e.Listen()
			if err != nil {
				require.ErrorIs(t, err, syscall.EADDRINUSE)
				return err
			}
			return ln.Close()
		})
		runtime.GC()
		require.EqualValues(t, buffered, p.drain())
		us.backTo(t, before)
	})
}

// warmUp runs work in both processes, and returns a check that they are back at
// what they held after it.
func warmUp(t *testing.T, p *process, e agent.Endpoint, work func()) (backAgain func()) {
	t.Helper()
	spareThreads()
	p.spareThreads()
	work()
	ends := bothEnds(t, p)
	was := [2]agent.Usage{ends[0].atRest(t), ends[1].atRest(t)}
	var objects map[string]int
	tr, ids := e.Transports[0], 1
	if hasCompanion(e) {
		ids++ // for the port to which connections move back
	}
	if tr == sdp.RDMA {
		testkit.EventuallyNoError(t, func() (err error) {
			if objects, err = rdmaObjects(); err != nil {
				return err
			}
			return unless(objects["qp"] == 0 && objects["cm_id"] == ids, "rdma res show should have the listener alone, not %v", objects)
		})
	}
	return func() {
		t.Helper()
		for i, end := range ends {
			end.backTo(t, was[i])
		}
		if tr == sdp.RDMA {
			testkit.EventuallyNoError(t, func() error {
				now, err := rdmaObjects()
				return unless(err == nil && maps.Equal(now, objects), "rdma res show had %v, and has %v (%v)", objects, now, err)
			})
		}
	}
}

func TestChurn(t *testing.T) {
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		p := spawn(t)
		e := p.echo(local(tr))
		cycle := func(n int) {
			require.NoError(t, inParallel(4, n, func(i int) error {
				if i%2 == 0 {
					return echoOnce(t, e)
				}
				// This disconnect races with the end of the handshake.
				c, err := e.Dial(t.Context())
				if err != nil {
					return err
				}
				return c.Close()
			}))
		}
		backAgain := warmUp(t, p, e, func() { cycle(50) })
		cycle(count(tr, 10_000, testkit.Size(1000, 250)))
		backAgain()
	})
}

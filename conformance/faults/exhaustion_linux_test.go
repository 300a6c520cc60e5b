package faults

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// placeholders occupies every descriptor that the process could still have opened.
type placeholders struct{ fds []int }

func useUpDescriptors(t *testing.T) *placeholders {
	t.Helper()
	require.NoError(t, syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}))
	h := new(placeholders)
	t.Cleanup(func() { h.release(len(h.fds)) })
	for {
		fd, err := unix.FcntlInt(2, unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			require.ErrorIs(t, err, syscall.EMFILE)
			return h
		}
		h.fds = append(h.fds, fd)
	}
}

func (h *placeholders) release(n int) {
	for _, fd := range h.fds[:n] {
		unix.Close(fd)
	}
	h.fds = h.fds[n:]
}

func requireTemporaryEMFILE(t *testing.T, err error, op string) {
	t.Helper()
	requireOpError(t, err, op, syscall.EMFILE)
	require.True(t, err.(*net.OpError).Temporary(), "%v", err) //nolint:errorlint // just checked
}

// bystanderOffDevice is bystander, but leaves the RDMA device closed, because a
// connection needs few descriptors once the device is open.
func bystanderOffDevice(t *testing.T, tr sdp.Transport) {
	if tr == sdp.RDMA {
		tr = sdp.TCP
	}
	bystander(t, tr)
}

// Descriptors are freed one at a time, so that each step of a dial fails in turn.
// TCP needs only one, so a dial that wrongly fell back would show.
func TestDialWithoutDescriptors(t *testing.T) {
	for _, use := range []string{"first_use", "later_use"} {
		t.Run(use, func(t *testing.T) {
			onAll(t, func(t *testing.T, tr sdp.Transport) {
				if !isolate(t) {
					return
				}
				p := spawn(t)
				e := local(tr, sdp.TCP)
				e.Address = agent.Listen.Call(t, p, e).Address // p.listen would open our device.
				agent.Echo.Call(t, p, agent.Latest)
				p.dial(e.With(tr)) // so that the listener has its device open, and answers soon
				if use == "later_use" {
					require.NoError(t, echoOnce(t, e.With(tr)))
					ourEnd(t).atRest(t)
					bystanderOffDevice(t, tr)
				}
				h := useUpDescriptors(t)
				spare := 0
				for ; ; spare++ {
					err := echoOnce(t, e)
					if err != nil && use == "first_use" && sdp.ReadStats().Fallbacks["no-answer"] > 0 {
						// The request was sent but timed out. makeKnown would have prevented
						// that, but then this would not be a first use.
						h.release(len(h.fds))
						err = testkit.Poll(testkit.Timeout, func() error { return echoOnce(t, e) })
					}
					if err == nil {
						break
					}
					requireTemporaryEMFILE(t, err, "dial")
					require.NotEmpty(t, h.fds, "Dial never recovered")
					h.release(1)
				}
				require.Positive(t, spare, "Dial never failed")
				for reason := range sdp.ReadStats().Fallbacks {
					require.Equal(t, "no-answer", reason)
				}
				t.Logf("Dial needs %d free descriptors", spare)
			})
		})
	}
}

func TestOneDescriptorIsEnoughForAPlainServer(t *testing.T) {
	if !isolate(t) {
		return
	}
	e := spawn(t).echo(local(sdp.TCP))
	useUpDescriptors(t).release(1)
	c, err := e.With(sdp.SharedMemory, sdp.TCP).Dialer().Dial(e.Network, e.Address)
	require.NoError(t, err)
	require.Equal(t, sdp.TCP, sdp.TransportOf(c))
	require.NoError(t, errors.Join(agent.NewFlow(c).Exchange(64), c.Close()))
}

func TestAcceptWithoutDescriptors(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		bystanderOffDevice(t, tr)
		p := spawn(t)
		ln, e := listen(t, alone(tr))
		h := useUpDescriptors(t)
		dialed := agent.Dial.Start(p, e)
		for range 3 {
			_, err := e.Accept(ln)
			requireTemporaryEMFILE(t, err, "accept")
		}

		h.release(len(h.fds))
		var c net.Conn
		testkit.EventuallyNoError(t, func() (err error) {
			if c, err = e.Accept(ln); err != nil {
				requireTemporaryEMFILE(t, err, "accept")
			}
			return err
		})
		defer c.Close()
		dialed.Wait(t)
		p.SendAndExit(buffered, agent.CloseAndExit)
		f := agent.NewFlow(c)
		require.NoError(t, f.Drain())
		require.EqualValues(t, buffered, f.Received())
	})
}

func TestLockedMemoryRunsOut(t *testing.T) {
	const limit = 256 << 10
	for _, short := range []string{"dialler", "listener"} {
		t.Run(short, func(t *testing.T) {
			needRDMA(t)
			if !isolate(t, unprivileged) {
				return
			}
			p := spawn(t)
			if short == "dialler" {
				require.NoError(t, limitLockedMemory(limit))
			} else {
				agentLimitLockedMemory.Call(t, p, limit)
			}
			e := p.echo(local(sdp.RDMA, sdp.TCP))

			var held []*agent.Flow
			for {
				c, err := e.Dialer().Dial(e.Network, e.Address)
				require.NoError(t, err)
				t.Cleanup(func() { c.Close() })
				f := agent.NewFlow(c)
				require.NoError(t, f.Exchange(16<<10))
				if sdp.TransportOf(c) == sdp.TCP {
					break
				}
				require.Equal(t, sdp.RDMA, sdp.TransportOf(c))
				held = append(held, f)
				require.Less(t, len(held), limit>>10, "the limit has no effect")
			}
			t.Logf("%d KiB of locked memory held %d connections", limit>>10, len(held))
			require.NotEmpty(t, held)
			require.Equal(t, map[string]uint64{"no-memory": 1}, sdp.ReadStats().Fallbacks)

			err := echoOnce(t, e.With(sdp.RDMA))
			t.Log(err)
			if short == "dialler" {
				requireOpError(t, err, "dial", syscall.ENOMEM)
				require.ErrorContains(t, err, "ulimit -l")
			} else {
				requireOpError(t, err, "dial", syscall.ECONNREFUSED)
				require.ErrorContains(t, err, "memory")
			}
			require.NoError(t, inParallel(len(held), len(held), func(i int) error { return held[i].Exchange(32 << 10) }))

			for _, f := range held[1:] {
				require.NoError(t, f.Close())
			}
			testkit.EventuallyNoError(t, func() error { return errors.Join(held[0].Exchange(64), echoOnce(t, e)) })
		})
	}
}

func TestManyConnectionsInLittleLockedMemory(t *testing.T) {
	needGuest(t)
	if !isolate(t, unprivileged) {
		return
	}
	const (
		limit       = 8 << 20
		connections = 400
		idlePinned  = 8 << 10
		perSlab     = 8
	)
	p := spawn(t)
	agentLimitLockedMemory.Call(t, p, limit)
	require.NoError(t, limitLockedMemory(limit))
	e := p.echo(local(sdp.RDMA, sdp.Rsocket, sdp.TCP))

	var flows []*agent.Flow
	for i := range connections {
		f, size := agent.NewFlow(dial(t, e)), int64(64)
		if i%10 == 9 {
			size = 256 << 10
		}
		require.NoError(t, f.Exchange(size), "connection %d", i)
		flows = append(flows, f)
	}

	for _, end := range bothEnds(t, p) {
		u := end.usage()
		require.Equal(t, connections, u.QueuePairs)
		require.Positive(t, u.Pinned)
		t.Logf("the %s has %d KiB pinned after the last burst", end.name, u.Pinned>>10)
	}
	// Empty slabs are kept for the next burst. Package mem's tests count for how many ticks.
	for _, end := range bothEnds(t, p) {
		var spare int
		testkit.EventuallyNoError(t, func() error {
			pinned := end.usage().Pinned
			spare = pinned/idlePinned - len(flows)
			return unless(spare < perSlab, "the %s has %d bytes pinned for each idle connection", end.name, pinned/len(flows))
		})
		// Slabs that were made while the budget was tight are smaller, so the last may not be full.
		for range spare {
			f := agent.NewFlow(dial(t, e))
			require.NoError(t, f.Exchange(64))
			flows = append(flows, f)
		}
		require.LessOrEqual(t, end.usage().Pinned, len(flows)*idlePinned, "the %s, with %d added to fill its slabs", end.name, spare)
	}
	require.NoError(t, inParallel(4, len(flows), func(i int) error { return flows[i].Exchange(64) }))
}

// A listener with no descriptor for the companion can't prove itself. The client waits in
// TCP's backlog, as it would with package net, and the next one gets RDMA again.
func TestProofWithoutDescriptors(t *testing.T) {
	on(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		p := spawn(t)
		p.troubled = true
		ln, e := listen(t, local(tr))
		p.dial(e)
		open := agent.NewFlow(accept(t, ln, e))

		h := useUpDescriptors(t)
		unproven := e.With(tr, sdp.TCP)
		unproven.Any = true
		c := agent.Dial.Call(t, p, unproven)
		require.Equal(t, "tcp", c.Transport)
		require.Equal(t, map[string]uint64{"busy": 1}, p.usage().Stats.FailedProofs)
		_, err := unproven.Accept(ln)
		requireTemporaryEMFILE(t, err, "accept")

		h.release(len(h.fds))
		var late net.Conn
		testkit.EventuallyNoError(t, func() (err error) {
			if late, err = e.With(sdp.TCP).Accept(ln); err != nil {
				requireTemporaryEMFILE(t, err, "accept")
			}
			return err
		})
		defer late.Close()
		require.Equal(t, c.Local.String(), late.RemoteAddr().String())
		p.sendEachWay(agent.NewFlow(late), buffered)
		require.Equal(t, tr, sdp.TransportOf(open.Conn))

		p.dial(e)
		p.sendEachWay(agent.NewFlow(accept(t, ln, e)), buffered)
	}, sdp.RDMA)
}

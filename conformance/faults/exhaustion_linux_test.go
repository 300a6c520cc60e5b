package faults

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp"
)

// A hoard holds every descriptor that the process could still have opened.
type hoard struct{ fds []int }

func hoardDescriptors(t *testing.T) *hoard {
	t.Helper()
	require.NoError(t, syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}))
	h := new(hoard)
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

func (h *hoard) release(n int) {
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

// bystanderForHoard leaves the RDMA device unused: once it is open, a connection
// needs no descriptor.
func bystanderForHoard(t *testing.T, tr sdp.Transport) {
	if tr == sdp.RDMA {
		tr = sdp.TCP
	}
	bystander(t, tr)
}

// acquaint has the listener answer once, with no hurry. A dial that may fall back
// gives an unknown host half a second, which an emulated one can miss.
func acquaint(t *testing.T, e Endpoint) {
	t.Helper()
	require.NoError(t, visit(t, e.with(e.Transports[0])))
}

// Descriptors come back one at a time, so that each step of a dial is in turn the
// one that fails. TCP would make do with the first.
func TestDialWithoutDescriptors(t *testing.T) {
	for _, use := range []string{"first_use", "later_use"} {
		t.Run(use, func(t *testing.T) {
			onAll(t, func(t *testing.T, tr sdp.Transport) {
				if !isolate(t) {
					return
				}
				p := spawn(t)
				e := p.echo(local(tr, sdp.TCP))
				tell(p, "Dial", e.with(tr)) // so that the listener has its device open, and answers soon
				if use == "later_use" {
					acquaint(t, e)
					ourEnd(t).atRest(t)
					bystanderForHoard(t, tr)
				}
				h := hoardDescriptors(t)
				spare := 0
				for ; ; spare++ {
					err := visit(t, e)
					if err != nil && use == "first_use" && sdp.ReadStats().Fallbacks["no-answer"] > 0 {
						// The request went out, and a first use can't be acquainted.
						h.release(len(h.fds))
						err = await(func() error { return visit(t, e) })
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
	hoardDescriptors(t).release(1)
	c, err := e.with(sdp.SharedMemory, sdp.TCP).dialer().Dial(e.Network, e.Address)
	require.NoError(t, err)
	require.Equal(t, sdp.TCP, sdp.TransportOf(c))
	require.NoError(t, errors.Join(newFlow(c).exchange(64), c.Close()))
}

func TestAcceptWithoutDescriptors(t *testing.T) {
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		bystanderForHoard(t, tr)
		p := spawn(t)
		ln, e := listen(t, local(tr))
		h := hoardDescriptors(t)
		dialed := start(p, "Dial", e, new(None))
		for range 3 {
			_, err := e.accept(ln)
			requireTemporaryEMFILE(t, err, "accept")
		}

		h.release(len(h.fds))
		var c net.Conn
		eventually(t, func() (err error) {
			if c, err = e.accept(ln); err != nil {
				requireTemporaryEMFILE(t, err, "accept")
			}
			return err
		})
		defer c.Close()
		require.NoError(t, dialed())
		p.exit(Farewell{Send: lastWords, Close: true})
		f := newFlow(c)
		require.NoError(t, f.drain())
		require.EqualValues(t, lastWords, f.received.Load())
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
				tell(p, "LimitLockedMemory", uint64(limit))
			}
			e := p.echo(local(sdp.RDMA, sdp.TCP))
			acquaint(t, e)

			var held []*flow
			for {
				c, err := e.dialer().Dial(e.Network, e.Address)
				require.NoError(t, err)
				t.Cleanup(func() { c.Close() })
				f := newFlow(c)
				require.NoError(t, f.exchange(16<<10))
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

			err := visit(t, e.with(sdp.RDMA))
			t.Log(err)
			if short == "dialler" {
				requireOpError(t, err, "dial", syscall.ENOMEM)
				require.ErrorContains(t, err, "ulimit -l")
			} else {
				requireOpError(t, err, "dial", syscall.ECONNREFUSED)
				require.ErrorContains(t, err, "memory")
			}
			require.NoError(t, inParallel(len(held), len(held), func(i int) error { return held[i].exchange(32 << 10) }))

			for _, f := range held[1:] {
				require.NoError(t, f.Close())
			}
			eventually(t, func() error { return errors.Join(held[0].exchange(64), visit(t, e)) })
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
		idlePinned  = 16 << 10
	)
	p := spawn(t)
	tell(p, "LimitLockedMemory", uint64(limit))
	require.NoError(t, limitLockedMemory(limit))
	e := p.echo(local(sdp.RDMA, sdp.Rsocket, sdp.TCP))
	acquaint(t, e)

	var flows []*flow
	for i := range connections {
		f, size := newFlow(dial(t, e)), int64(64)
		if i%10 == 9 {
			size = 256 << 10
		}
		require.NoError(t, f.exchange(size), "connection %d", i)
		flows = append(flows, f)
	}

	// The library's timers set this bound, not the machine's speed.
	idle := time.Now()
	for _, end := range bothEnds(t, p) {
		u := end.usage()
		require.Equal(t, connections, u.Links)
		require.Positive(t, u.Pinned)
		t.Logf("the %s has %d KiB pinned after the last burst", end.name, u.Pinned>>10)
	}
	time.Sleep(10*time.Second - time.Since(idle))
	for _, end := range bothEnds(t, p) {
		pinned := end.usage().Pinned
		t.Logf("the %s has %d bytes pinned for each idle connection", end.name, pinned/connections)
		require.LessOrEqual(t, pinned, connections*idlePinned)
	}
	require.NoError(t, inParallel(4, connections, func(i int) error { return flows[i].exchange(64) }))
}

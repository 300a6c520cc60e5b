package faults

import (
	"errors"
	"maps"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// With Linux's defaults, TCP accepts about usualCapacity bytes that nobody reads.
	// The fast transports must match a host that is tuned for more, up to fullCapacity.
	usualCapacity = 3_900_000
	fullCapacity  = 4<<20 - 32<<10
)

// sendIn sends n bytes, in writes of at most the given size.
func sendIn(f *agent.Flow, size, n int64, limit time.Duration) (err error) {
	for ; n > 0 && err == nil; n -= size {
		err = f.SendWithin(min(size, n), limit)
	}
	return err
}

// These tests are isolated, because a process's connections share one limit.
func TestWriterGetsAsFarAheadAsWithTCP(t *testing.T) {
	t.Parallel()
	// Each returns a connection that nobody reads, and a function that readies the peer to read it.
	peers := map[string]func(*process, sdp.Transport) (*agent.Flow, func()){
		"not_reading": func(p *process, tr sdp.Transport) (*agent.Flow, func()) {
			return p.connect(local(tr)), func() {}
		},
		"before_Accept": func(p *process, tr sdp.Transport) (*agent.Flow, func()) {
			return agent.NewFlow(dial(p.t, p.listen(local(tr)))), func() { p.accept() }
		},
		"stopped": func(p *process, tr sdp.Transport) (*agent.Flow, func()) {
			f := p.connect(local(tr))
			p.Stop()
			return f, p.Resume
		},
		"dialler_not_reading": func(p *process, tr sdp.Transport) (*agent.Flow, func()) {
			return p.connectAs("dialler", local(tr)), func() {}
		},
	}
	onFast(t, func(t *testing.T, tr sdp.Transport) {
		peers := maps.Clone(peers)
		if tr == sdp.RDMA {
			delete(peers, "stopped") // credit comes from the peer's library
		}
		together(t, peers, func(t *testing.T, connect func(*process, sdp.Transport) (*agent.Flow, func())) {
			if !isolate(t) {
				return
			}
			for _, size := range []int64{agent.Chunk, 100} {
				plain, _ := connect(spawn(t), sdp.TCP)
				require.ErrorIs(t, sendIn(plain, size, agent.Forever, 100*time.Millisecond), os.ErrDeadlineExceeded)
				t.Logf("in writes of %d bytes TCP took %d", size, plain.Sent())

				p := spawn(t)
				f, getReady := connect(p, tr)
				want := min(max(plain.Sent(), usualCapacity), fullCapacity)
				require.NoError(t, sendIn(f, size, want, testkit.Timeout), "after %d of %d bytes", f.Sent(), want)
				require.NoError(t, f.Conn.(*sdp.Conn).CloseWrite())
				getReady()
				require.Equal(t, want, p.drain())
				require.NoError(t, f.Close())
				p.Kill()
			}
		})
	})
}

func TestWriteEverythingBeforeReading(t *testing.T) {
	t.Parallel()
	onAll(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		e := spawn(t).echo(local(tr))
		for _, c := range []struct{ size, total int64 }{{agent.Chunk, 1 << 20}, {agent.Chunk, usualCapacity}, {250, 8000 * 250}} {
			f := agent.NewFlow(dial(t, e))
			require.NoError(t, sendIn(f, c.size, c.total, testkit.Timeout), "after %d of %d bytes", f.Sent(), c.total)
			require.NoError(t, errors.Join(f.Receive(c.total), f.Close()))
		}
	})
}

func TestAReleasedWriterGetsAsFarAhead(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		for _, r := range releases {
			p := spawn(t, r.peer)
			f := p.connect(alone(tr))
			p.send(fullCapacity)
			require.NoError(t, f.Receive(fullCapacity))
		}
	}, sdp.RDMA)
}

func TestBufferSizesBoundCapacity(t *testing.T) {
	t.Parallel()
	type sizes struct{ read, write int }
	on(t, func(t *testing.T, tr sdp.Transport) {
		together(t, map[string]sizes{
			"tiny": {1, 1}, "read": {read: 100 << 10}, "write": {write: 100 << 10}, "both": {300 << 10, 200 << 10},
		}, func(t *testing.T, s sizes) {
			if !isolate(t) {
				return
			}
			ln, e := listen(t, local(tr))
			near, far := dial(t, e).(*sdp.Conn), accept(t, ln, e).(*sdp.Conn)
			raise := near.SetWriteBuffer
			if s.write > 0 {
				require.NoError(t, near.SetWriteBuffer(s.write))
			}
			if s.read > 0 {
				require.NoError(t, far.SetReadBuffer(s.read))
				raise = far.SetReadBuffer
			}
			// The sizes are doubled, as in TCP. The connection's first, small ring adds 8 KiB.
			bound := int64(max(2*(s.read+s.write), 128<<10) + 8<<10)
			f := agent.NewFlow(near)
			require.NoError(t, f.Send(bound/2))
			require.ErrorIs(t, f.SendWithin(bound/2+1, 100*time.Millisecond), os.ErrDeadlineExceeded, "more than %d bytes went in", bound)

			write := background(t, func() error { return f.Send(1 << 20) })
			awaitParked(t, "sdp.(*Conn).Write", 1)
			require.NoError(t, raise(2<<20))
			require.NoError(t, write())
			require.NoError(t, agent.NewFlow(far).Receive(f.Sent()))
		})
	}, sdp.SharedMemory)
}

func TestMemoryFollowsWhatIsUnread(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		if needSharedBytes(t); !isolate(t) {
			return
		}
		ln, e := listen(t, local(tr))
		writer, reader := agent.NewFlow(dial(t, e)), agent.NewFlow(accept(t, ln, e))
		const slack = 256 << 10
		// Far more than the capacity passes, but little of it at a time.
		for range 200 {
			require.NoError(t, errors.Join(writer.Send(buffered), reader.Receive(buffered)))
		}
		require.LessOrEqual(t, sharedBytes(t, os.Getpid()), buffered+slack)

		for unread := 1 << 20; unread <= 3<<20; unread += 1 << 20 {
			require.NoError(t, writer.Send(1<<20))
			require.InDelta(t, unread, sharedBytes(t, os.Getpid()), slack)
		}
		require.NoError(t, reader.Receive(3<<20))
		testkit.EventuallyNoError(t, func() error {
			held := sharedBytes(t, os.Getpid())
			return unless(held <= idleSize, "%d bytes are still held", held)
		})
		require.NoError(t, errors.Join(writer.Send(3<<20), reader.Receive(3<<20)))
	}, sdp.SharedMemory)
}

package faults

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// With Linux's defaults TCP takes about usualCapacity. A host that is tuned
	// for more doesn't raise what shared memory owes beyond fullCapacity.
	usualCapacity = 3_900_000
	fullCapacity  = 4<<20 - 32<<10
)

// sendIn sends n bytes, in writes of at most the given size.
func (f *flow) sendIn(size, n int64, limit time.Duration) (err error) {
	for ; n > 0 && err == nil; n -= size {
		err = f.write(min(size, n), limit)
	}
	return err
}

// These tests are isolated, because a process's connections share one limit.
func TestWriterGetsAsFarAheadAsWithTCP(t *testing.T) {
	t.Parallel()
	// Each returns a connection that nobody reads, and what gets the peer ready to.
	peers := map[string]func(*process, sdp.Transport) (*flow, func()){
		"not_reading": func(p *process, tr sdp.Transport) (*flow, func()) { return p.connect(tr), func() {} },
		"before_Accept": func(p *process, tr sdp.Transport) (*flow, func()) {
			return newFlow(dial(p.t, p.listen(local(tr)))), func() { tell(p, "Accept", none) }
		},
		"stopped": func(p *process, tr sdp.Transport) (*flow, func()) {
			f := p.connect(tr)
			p.stop()
			return f, p.resume
		},
		"dialler_not_reading": func(p *process, tr sdp.Transport) (*flow, func()) {
			return p.connectAs("dialler", local(tr)), func() {}
		},
	}
	on(t, func(t *testing.T, tr sdp.Transport) {
		together(t, peers, func(t *testing.T, connect func(*process, sdp.Transport) (*flow, func())) {
			if !isolate(t) {
				return
			}
			for _, size := range []int64{chunk, 100} {
				plain, _ := connect(spawn(t), sdp.TCP)
				require.ErrorIs(t, plain.sendIn(size, forever, 100*time.Millisecond), os.ErrDeadlineExceeded)
				t.Logf("in writes of %d bytes TCP took %d", size, plain.sent.Load())

				p := spawn(t)
				f, getReady := connect(p, tr)
				want := min(max(plain.sent.Load(), usualCapacity), fullCapacity)
				require.NoError(t, f.sendIn(size, want, patience), "after %d of %d bytes", f.sent.Load(), want)
				require.NoError(t, f.Conn.(*sdp.Conn).CloseWrite())
				getReady()
				require.Equal(t, want, ask[int64](p, "Drain", none))
				require.NoError(t, f.Close())
				p.kill()
			}
		})
	}, sdp.SharedMemory)
}

func TestWriteEverythingBeforeReading(t *testing.T) {
	t.Parallel()
	on(t, func(t *testing.T, tr sdp.Transport) {
		if !isolate(t) {
			return
		}
		e := spawn(t).echo(local(tr))
		for _, c := range []struct{ size, total int64 }{{chunk, 1 << 20}, {chunk, usualCapacity}, {250, 8000 * 250}} {
			f := newFlow(dial(t, e))
			require.NoError(t, f.sendIn(c.size, c.total, patience), "after %d of %d bytes", f.sent.Load(), c.total)
			require.NoError(t, errors.Join(f.receive(c.total), f.Close()))
		}
	}, sdp.TCP, sdp.SharedMemory)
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
			// As in TCP the sizes are doubled. The small ring comes on top.
			bound := int64(max(2*(s.read+s.write), 128<<10) + 8<<10)
			f := newFlow(near)
			require.NoError(t, f.send(bound/2))
			require.ErrorIs(t, f.write(bound/2+1, 100*time.Millisecond), os.ErrDeadlineExceeded, "more than %d bytes went in", bound)

			write := background(t, func() error { return f.send(1 << 20) })
			awaitParked(t, "sdp.(*Conn).Write", 1)
			require.NoError(t, raise(2<<20))
			require.NoError(t, write())
			require.NoError(t, newFlow(far).receive(f.sent.Load()))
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
		writer, reader := newFlow(dial(t, e)), newFlow(accept(t, ln, e))
		const slack = 256 << 10
		// Far more than the capacity passes, but little of it at a time.
		for range 200 {
			require.NoError(t, errors.Join(writer.send(lastWords), reader.receive(lastWords)))
		}
		require.LessOrEqual(t, sharedBytes(t, os.Getpid()), lastWords+slack)

		for unread := 1 << 20; unread <= 3<<20; unread += 1 << 20 {
			require.NoError(t, writer.send(1<<20))
			require.InDelta(t, unread, sharedBytes(t, os.Getpid()), slack)
		}
		require.NoError(t, reader.receive(3<<20))
		eventually(t, func() error {
			held := sharedBytes(t, os.Getpid())
			return unless(held <= idleSize, "%d bytes are still held", held)
		})
		require.NoError(t, errors.Join(writer.send(3<<20), reader.receive(3<<20)))
	}, sdp.SharedMemory)
}

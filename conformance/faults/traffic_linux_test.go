package faults

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// period is prime, so that no lost or repeated buffer can go unseen.
	period  = 131071
	chunk   = 32 << 10
	forever = math.MaxInt64
)

var (
	errWrongBytes = errors.New("wrong bytes")

	table = sync.OnceValue(func() []byte {
		b := make([]byte, period)
		_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it never fails
		return append(b, b[:chunk]...)
	})
)

// pattern returns up to a chunk of the n bytes that every stream has at offset.
func pattern(offset, n int64) []byte { return table()[offset%period:][:min(n, chunk)] }

// A flow writes the pattern to a connection, and expects it from there.
type flow struct {
	net.Conn
	sent, received atomic.Int64
}

func newFlow(c net.Conn) *flow { return &flow{Conn: c} }

func (f *flow) write(n int64, limit time.Duration) error {
	for n > 0 {
		_ = f.SetWriteDeadline(time.Now().Add(limit)) // Write reports a closed connection
		k, err := f.Write(pattern(f.sent.Load(), n))
		f.sent.Add(int64(k))
		if err != nil {
			return err
		}
		n -= int64(k)
	}
	return nil
}

func (f *flow) send(n int64) error { return f.write(n, patience) }

// fill writes until there is no more room, which a timeout shows.
func (f *flow) fill() error {
	for before := f.sent.Load(); ; {
		if err := f.write(forever, 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		if f.sent.Load() > before {
			return nil
		}
	}
}

// receive reads and checks n bytes, or returns the error that came first.
func (f *flow) receive(n int64) error {
	buf := make([]byte, min(n, chunk))
	for n > 0 {
		_ = f.SetReadDeadline(time.Now().Add(patience))
		k, err := f.Read(buf[:min(n, chunk)])
		if at := f.received.Load(); !bytes.Equal(buf[:k], pattern(at, int64(k))) {
			return fmt.Errorf("%w among the %d at offset %d", errWrongBytes, k, at)
		}
		f.received.Add(int64(k))
		if err != nil {
			return err
		}
		n -= int64(k)
	}
	return nil
}

// drain reads to the end of the stream, which must be clean.
func (f *flow) drain() error {
	if err := f.receive(forever); err != io.EOF {
		return fmt.Errorf("after %d bytes: %w", f.received.Load(), err)
	}
	return nil
}

// exchange sends n bytes and receives as many.
func (f *flow) exchange(n int64) error {
	if n <= 1<<10 {
		return errors.Join(f.send(n), f.receive(n))
	}
	sent := make(chan error, 1)
	go func() { sent <- f.send(n) }()
	return errors.Join(f.receive(n), <-sent)
}

var chunks = sync.Pool{New: func() any { return new([chunk]byte) }}

// echo has a large buffer only while its reads are full, so that it adds little
// to what is measured.
func echo(c net.Conn) {
	defer c.Close()
	small := make([]byte, 128)
	for buf := small; ; {
		n, err := c.Read(buf)
		if err == nil {
			_, err = c.Write(buf[:n])
		}
		if err != nil {
			return
		}
		if n == len(buf) && n < chunk {
			buf = chunks.Get().(*[chunk]byte)[:]
		} else if n < chunk && len(buf) == chunk {
			chunks.Put((*[chunk]byte)(buf))
			buf = small
		}
	}
}

// bystander keeps a connection of this process busy for the rest of the test. It
// must see no error, and still be moving at the end.
func bystander(t *testing.T, tr sdp.Transport) {
	t.Helper()
	ln, e := listen(t, local(tr))
	near, far := newFlow(dial(t, e)), accept(t, ln, e)
	require.NoError(t, ln.Close())
	go echo(far)
	require.NoError(t, near.exchange(100))

	stop := make(chan struct{})
	wait := background(t, func() error {
		for {
			select {
			case <-stop:
				return near.exchange(100 << 10)
			case <-time.After(20 * time.Millisecond):
			}
			if err := near.exchange(100); err != nil {
				return err
			}
		}
	})
	t.Cleanup(func() {
		close(stop)
		assert.NoError(t, wait(), "the bystander")
	})
}

// inParallel calls f for each i below n, from several goroutines, until one fails.
func inParallel(goroutines, n int, f func(i int) error) error {
	var next atomic.Int64
	var wg sync.WaitGroup
	errs := make([]error, goroutines)
	for g := range errs {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := f(i); err != nil {
					errs[g] = fmt.Errorf("number %d: %w", i, err)
					next.Store(int64(n))
				}
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// openMany makes n connections to an echo server, each with one round trip.
func openMany(t *testing.T, e Endpoint, n int) []*flow {
	t.Helper()
	flows := make([]*flow, n)
	t.Cleanup(func() {
		for _, f := range flows {
			if f != nil {
				f.Close()
			}
		}
	})
	require.NoError(t, inParallel(4, n, func(i int) error {
		c, err := e.dial(t.Context())
		if err != nil {
			return err
		}
		flows[i] = newFlow(c)
		return flows[i].exchange(64)
	}))
	return flows
}

// visit connects to an echo server, makes a round trip and closes.
func visit(t *testing.T, e Endpoint) error {
	c, err := e.dial(t.Context())
	if err != nil {
		return err
	}
	return errors.Join(newFlow(c).exchange(64), c.Close())
}

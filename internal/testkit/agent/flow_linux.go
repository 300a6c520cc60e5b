package agent

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const (
	// Chunk is the most that a Flow passes to one Read or Write, as with io.Copy.
	Chunk = 32 << 10
	// Forever is a number of bytes that is never reached.
	Forever = math.MaxInt64
)

// A Flow writes the test pattern to a connection, and expects to read it there.
type Flow struct {
	net.Conn
	timeout        time.Duration // for each Read and Write; zero for none
	sent, received atomic.Int64
	lastWrite      atomic.Int64 // when the latest Write began, in Unix nanoseconds
	longestRead    atomic.Int64 // a time.Duration
}

// NewFlow returns a flow whose every Read and Write must end within testkit.Timeout.
func NewFlow(c net.Conn) *Flow { return &Flow{Conn: c, timeout: testkit.Timeout} }

// Sent returns how many bytes Write has accepted.
func (f *Flow) Sent() int64 { return f.sent.Load() }

// Received returns how many bytes have been read and found correct.
func (f *Flow) Received() int64 { return f.received.Load() }

// LastWrite returns when the latest Write began.
func (f *Flow) LastWrite() time.Time { return time.Unix(0, f.lastWrite.Load()) }

// LongestRead returns the longest time that one Read has taken.
func (f *Flow) LongestRead() time.Duration { return time.Duration(f.longestRead.Load()) }

func deadline(timeout time.Duration) time.Time {
	if timeout == 0 {
		return time.Time{}
	}
	return time.Now().Add(timeout)
}

// Send writes the next n bytes.
func (f *Flow) Send(n int64) error { return f.SendWithin(n, f.timeout) }

// SendWithin is Send with another timeout for each Write.
func (f *Flow) SendWithin(n int64, timeout time.Duration) error {
	for n > 0 {
		_ = f.SetWriteDeadline(deadline(timeout)) // If the connection is closed, Write says so.
		f.lastWrite.Store(time.Now().UnixNano())
		k, err := f.Write(testkit.PatternAt(f.Sent(), int(min(n, Chunk))))
		f.sent.Add(int64(k))
		if err != nil {
			return err
		}
		n -= int64(k)
	}
	return nil
}

// Fill writes until there is no more room, which a timeout shows.
func (f *Flow) Fill() error {
	for before := f.Sent(); ; {
		if err := f.SendWithin(Forever, 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		if f.Sent() > before {
			return nil
		}
	}
}

// Receive reads and checks n bytes, or returns the error that came first.
func (f *Flow) Receive(n int64) error {
	buf := make([]byte, min(n, Chunk))
	for n > 0 {
		_ = f.SetReadDeadline(deadline(f.timeout)) // If the connection is closed, Read says so.
		start := time.Now()
		k, err := f.Read(buf[:min(n, Chunk)])
		f.longestRead.Store(int64(max(f.LongestRead(), time.Since(start))))
		if wrong := testkit.Check(f.Received(), buf[:k]); wrong != nil {
			return wrong
		}
		f.received.Add(int64(k))
		if err != nil {
			return err
		}
		n -= int64(k)
	}
	return nil
}

// Drain reads to the end of the stream, which must be a bare io.EOF.
func (f *Flow) Drain() error {
	if err := f.Receive(Forever); err != io.EOF {
		return fmt.Errorf("after %d bytes: %w", f.Received(), err)
	}
	return nil
}

// Exchange sends n bytes and receives as many.
func (f *Flow) Exchange(n int64) error {
	if n <= 1<<10 { // Every transport buffers this much, so it needs no second goroutine.
		return errors.Join(f.Send(n), f.Receive(n))
	}
	sent := make(chan error, 1)
	go func() { sent <- f.Send(n) }()
	return errors.Join(f.Receive(n), <-sent)
}

// CloseWrite shuts down the writing side of the connection.
func (f *Flow) CloseWrite() error { return f.Conn.(interface{ CloseWrite() error }).CloseWrite() }

// ExchangeAndClose is for both ends to run. Each closes as soon as it has the
// other's last byte, when its own may still be in flight. The size depends on the
// round, and in odd rounds both ends call CloseWrite first.
func (f *Flow) ExchangeAndClose(round int) error {
	err := f.Exchange(1 + int64(round)*7919%(100<<10))
	if round%2 == 1 {
		err = errors.Join(err, f.CloseWrite(), f.Drain())
	}
	return errors.Join(err, f.Close())
}

var chunks = sync.Pool{New: func() any { return new([Chunk]byte) }}

// EchoConn writes back all that it reads, and then closes c. It holds a large
// buffer only while its reads are full, so that it adds little to the memory that
// tests measure.
func EchoConn(c net.Conn) {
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
		if n == len(buf) && n < Chunk {
			buf = chunks.Get().(*[Chunk]byte)[:]
		} else if n < Chunk && len(buf) == Chunk {
			chunks.Put((*[Chunk]byte)(buf))
			buf = small
		}
	}
}

package conformance

import (
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

const (
	// chunk is odd, so that a buffer is unlikely to fill at the end of a Write.
	chunk = 100003

	minBuffered = 64 << 10
	maxBuffered = 256 << 20
)

// pattern returns n bytes at an offset of the endless stream that tests send.
// They are shared, and must not be changed.
func pattern(off, n int) []byte { return testkit.PatternAt(int64(off), n) }

func (s *scope) write(w io.Writer, p []byte) {
	n, err := w.Write(p)
	s.ok("Write", err)
	s.wantCount("Write", n, len(p))
}

// send writes n bytes of the pattern from off.
func (s *scope) send(w io.Writer, off, n int) {
	for end := off + n; off < end; off += chunk {
		s.write(w, pattern(off, min(chunk, end-off)))
	}
}

func (s *scope) verify(got []byte, off int) {
	if err := testkit.Check(int64(off), got); err != nil {
		s.fatalf("%v", err)
	}
}

// receive reads n bytes, which must be the pattern from off.
func (s *scope) receive(r io.Reader, off, n int) {
	buf := make([]byte, min(n, 64<<10))
	for end := off + n; off < end; {
		k, err := r.Read(buf[:min(len(buf), end-off)])
		s.verify(buf[:k], off)
		off += k
		if err != nil || k == 0 {
			s.fatalf("Read gave %d, %v with %d of %d bytes still to come", k, err, end-off, n)
		}
	}
}

// transfer moves n bytes from a to b.
func (s *scope) transfer(a, b net.Conn, n int) {
	s.all(func() { s.send(a, 0, n) }, func() { s.receive(b, 0, n) })
}

// exchange shows that a connection works both ways and holds no stray bytes.
func (s *scope) exchange(a, b net.Conn) {
	s.send(a, 7, 100)
	s.receive(b, 7, 100)
	s.send(b, 11, 100)
	s.receive(a, 11, 100)
}

func (s *scope) startRead(c net.Conn) *call {
	return s.start(func() (int, error) { return c.Read(make([]byte, 64)) })
}

// blockedRead starts a Read on a connection that has nothing to give.
func (s *scope) blockedRead(c net.Conn) *call {
	r := s.startRead(c)
	s.settle()
	r.pending("Read")
	return r
}

// A flood writes the pattern until a Write fails. Its result is the number of
// bytes accepted, and that failure.
//
// Buffers can grow at any time, so a single Write may stop blocking when a test
// does not expect it. A flood just blocks again, so a test can rely on it.
type flood struct {
	*call
	sent atomic.Int64
}

func (s *scope) startFlood(c net.Conn) *flood {
	f := new(flood)
	f.call = s.start(func() (int, error) {
		total := 0
		for size := minBuffered; total < maxBuffered; size = chunk {
			n, err := c.Write(pattern(total, size))
			total += n
			if err != nil {
				return total, err
			}
			s.wantCount("Write with no error", n, size)
			f.sent.Store(int64(total))
		}
		s.fatalf("Write took %d MiB that nobody reads; want it to block or fail", total>>20)
		return total, nil
	})
	return f
}

// stall waits until the count has passed minBuffered and then stopped rising.
func (s *scope) stall(count *atomic.Int64, writers ...*call) {
	for last, quiet := int64(0), 0; quiet < 2; {
		s.settle()
		for _, w := range writers {
			w.pending("writing to a peer that does not read")
		}
		now := count.Load()
		quiet++
		if now != last || now < minBuffered {
			last, quiet = now, 0
		}
	}
}

// blockedWrite floods a connection whose peer is not reading until it stalls.
func (s *scope) blockedWrite(c net.Conn) *flood {
	f := s.startFlood(c)
	s.stall(&f.sent, f.call)
	return f
}

// interrupt ends a flood by a past deadline, clears that, and returns the count.
func (s *scope) interrupt(c net.Conn, f *flood) int {
	s.ok("SetWriteDeadline", c.SetWriteDeadline(past()))
	n, err := f.result()
	s.wantTimeout("write", err)
	s.ok("SetWriteDeadline", c.SetWriteDeadline(time.Time{}))
	return n
}

// fill fills the buffers from c to its peer, and returns how much they took.
func (s *scope) fill(c net.Conn) int { return s.interrupt(c, s.blockedWrite(c)) }

func past() time.Time    { return time.Unix(1, 0) }
func distant() time.Time { return time.Now().Add(24 * time.Hour) }

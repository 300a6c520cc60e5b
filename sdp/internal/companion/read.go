package companion

import (
	"cmp"
	"io"
	"slices"
	"sync"

	"github.com/sdpnet/sdpnet/sdp/internal/chunks"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// An inbox holds the bytes that the program has yet to read.
type inbox struct {
	sources []*source // in the stream's order; only the last may be a path that is up
	err     error     // why the companion has ended

	// The loan that Peek has made. The program's own calls are the only ones to use these.
	lentPath *path // nil if it is from the first source's queue
	lent     int

	// These are for the goroutine that reads the companion.
	header  []byte    // the start of a frame that has come in part
	queued  int       // the bytes in all the sources' queues
	charge  int64     // what we hold of the account for them
	drained sync.Cond // the program has read, or no longer will
}

// A source is a run of the stream that has come on one path, or else over TCP.
type source struct {
	path  *path
	queue chunks.Queue
}

func (c *source) unread() int {
	if c.path != nil {
		return c.path.Unread()
	}
	return c.queue.Len()
}

// isUp reports whether more may still come from the source's path.
func (s *stream) isUp(c *source) bool { return s.m.up && c.path == s.path }

// followPath makes the latest path the source of the peer's next bytes.
func (s *stream) followPath() {
	s.in.sources = append(s.in.sources, &source{path: s.path})
	s.dropSpentSources()
}

// dropSpentSources frees the sources that have nothing more to give.
func (s *stream) dropSpentSources() {
	s.in.sources = slices.DeleteFunc(s.in.sources, func(c *source) bool {
		spent := !s.isUp(c) && c.unread() == 0
		if spent && c.path != nil {
			c.path.Abort()
			s.in.drained.Signal() // A Read that chose the path before we left it has told nobody.
		}
		return spent
	})
	// Once the stream is complete, a later path has not even its end to give.
	if len(s.in.sources) > 0 && s.isUp(s.in.sources[0]) && !s.m.complete() {
		s.reading.Store(s.path)
	} else {
		s.reading.Store(nil)
	}
}

// held returns how many unread bytes there are, apart from those of a path that is up.
func (s *stream) held() (n int) {
	for _, c := range s.in.sources {
		if !s.isUp(c) {
			n += c.unread()
		}
	}
	return n
}

// next returns the source of the next unread byte, unless that is a path that is up. With
// no source, it returns an error if no more can come.
func (s *stream) next() (*source, error) {
	s.dropSpentSources()
	switch {
	case len(s.in.sources) > 0 && !s.isUp(s.in.sources[0]):
		return s.in.sources[0], nil
	case s.m.complete():
		return nil, io.EOF
	}
	return nil, s.in.err
}

func (s *stream) readable() bool {
	first, err := s.next()
	return first != nil || err != nil || s.reading.Load() != nil
}

func (s *stream) Read(p []byte) (int, error) {
	for {
		if path := s.reading.Load(); path != nil {
			if n, err := path.Read(p); err == nil || err == io.EOF {
				return n, err
			}
			s.onPathFailed(path)
		}
		if n, err := s.readHeld(p); n > 0 || err != nil || s.reading.Load() == nil {
			return n, err
		}
	}
}

func (s *stream) readHeld(p []byte) (n int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first, err := s.next()
	switch {
	case first == nil:
		return 0, err
	case first.path != nil:
		n, _ = first.path.Read(p) // It has bytes, and those come before its error.
	}
	for n < len(p) && first.queue.Len() > 0 {
		copied := copy(p[n:], first.queue.Peek())
		s.skip(first, copied)
		n += copied
	}
	s.afterRead()
	return n, nil
}

func (s *stream) skip(c *source, n int) {
	c.queue.Skip(n)
	s.in.queued -= n
}

func (s *stream) afterRead() {
	s.dropSpentSources()
	s.in.drained.Signal()
	if s.in.queued == 0 || s.in.err != nil {
		s.chargeFor(s.in.queued)
	}
}

func (s *stream) Peek() ([]byte, error) {
	for {
		if path := s.reading.Load(); path != nil {
			if data, err := path.Peek(); err == nil || err == io.EOF {
				s.in.lentPath, s.in.lent = path, len(data)
				return data, err
			}
			s.onPathFailed(path)
		}
		if data, err := s.peekHeld(); len(data) > 0 || err != nil || s.reading.Load() == nil {
			return data, err
		}
	}
}

func (s *stream) peekHeld() (data []byte, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first, err := s.next()
	switch {
	case first == nil:
		return nil, err
	case first.path != nil:
		data, _ = first.path.Peek()
	default:
		data = first.queue.Peek()
	}
	s.in.lentPath, s.in.lent = first.path, len(data)
	return data, nil
}

func (s *stream) Consume(n int) {
	path := s.in.lentPath
	s.in.lentPath, s.in.lent = nil, 0
	if path != nil {
		if path.Consume(n); s.reading.Load() == path {
			return
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if path == nil && !s.closed {
		s.skip(s.in.sources[0], n)
	}
	s.afterRead()
}

// limit returns how many unread bytes we hold before we stop reading the companion.
func (s *stream) limit() int { return cmp.Or(s.tuning.ReadBuffer, capacity) }

// enqueue adds bytes that have come over TCP.
func (s *stream) enqueue(p []byte) {
	if n := len(s.in.sources); n == 0 || s.in.sources[n-1].path != nil {
		s.in.sources = append(s.in.sources, &source{})
	}
	s.in.sources[len(s.in.sources)-1].queue.Write(p)
	s.in.queued += len(p)
	s.published.gauges.AddArrived(len(p))
	s.notify(transport.In)
}

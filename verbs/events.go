package verbs

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// An eventSource parks callers in Go's poller until a library descriptor has an
// event of type T.
type eventSource[T any] struct {
	file   *os.File
	conn   syscall.RawConn
	closed atomic.Bool
	try    func(uintptr) bool // made once, so that next does not allocate

	mu    sync.Mutex // held throughout next
	event T
	err   error
}

// newEventSource watches fd. fetch reads one event, or gives EAGAIN if there is none.
func newEventSource[T any](fd int, fetch func() (T, error)) (*eventSource[T], error) {
	file, err := sysPollable(fd)
	if err != nil {
		return nil, err
	}
	conn, err := file.SyscallConn()
	if err == nil {
		err = file.SetReadDeadline(time.Time{}) // fails unless the poller took the file
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	s := &eventSource[T]{file: file, conn: conn}
	// The poller is edge-triggered and forgets readiness on entry, so only an
	// EAGAIN seen inside this callback makes it safe to park.
	s.try = func(uintptr) bool {
		for {
			if s.event, s.err = fetch(); !errors.Is(s.err, syscall.EINTR) {
				return !errors.Is(s.err, syscall.EAGAIN)
			}
		}
	}
	return s, nil
}

func (s *eventSource[T]) next(op string) (T, error) {
	var none T
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.conn.Read(s.try)
	for err != nil && errors.Is(err, os.ErrDeadlineExceeded) {
		_ = s.file.SetReadDeadline(time.Time{}) // fails only after close, as Read then does
		err = s.conn.Read(s.try)
	}
	if err != nil {
		if s.closed.Load() {
			return none, os.ErrClosed
		}
		return none, opError(op, err)
	}
	event := s.event
	s.event = none
	return event, opError(op, s.err)
}

// recheck has next look for an event that the poller has not been told of.
func (s *eventSource[T]) recheck() { _ = s.file.SetReadDeadline(time.Unix(1, 0)) }

// close wakes next, and returns once no fetch is running. Only a second close
// fails.
func (s *eventSource[T]) close() error {
	if s.closed.Swap(true) {
		return os.ErrClosed
	}
	_ = s.file.Close() // a duplicate, with nothing to flush
	return nil
}

// A refCount keeps a library object until its owner and all that was made from
// it have closed. The zero value counts the owner.
type refCount struct{ others atomic.Int64 }

// ref adds a reference. It returns false if the last one has already been removed.
func (r *refCount) ref() bool {
	for {
		n := r.others.Load()
		if n < 0 || r.others.CompareAndSwap(n, n+1) {
			return n >= 0
		}
	}
}

// unref removes a reference.
func (r *refCount) unref() (last bool) { return r.others.Add(-1) < 0 }

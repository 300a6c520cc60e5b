package sdp

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/spin"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The reasons why a call may not simply go ahead.
const (
	closed  uint32 = 1 << iota
	expired        // the deadline has passed
	shut           // by CloseRead or CloseWrite
	lent           // ReadFrom or WriteTo has a loan from the stream
)

// A tally is a count that one goroutine at a time adds to, and any may load.
type tally struct{ atomic.Uint64 }

// A side is one direction of a connection.
type side struct {
	stream transport.Stream
	which  transport.Side
	state  atomic.Uint32
	bytes  tally

	// mu is held for the whole of a Read or a Write, even while it is parked.
	// Whoever needs it in a hurry interrupts the holder first.
	mu     sync.Mutex
	waiter spin.Waiter
	retry  chan struct{} // wakes a caller that waits for a loan to end

	deadline deadline
	_        [64]byte // keeps the two sides off each other's cache lines
}

func (s *side) init(st transport.Stream, which transport.Side, spinLimit time.Duration) {
	s.stream, s.which = st, which
	s.waiter, s.retry = spin.New(st, which, &s.state, spinLimit), make(chan struct{}, 1)
	s.deadline.changed = func(passed bool) {
		if passed {
			s.interrupt(expired)
		} else {
			s.state.And(^expired)
		}
	}
}

// interrupt sets a flag, and makes a blocked call look at it.
func (s *side) interrupt(flag uint32) (was uint32) {
	was = s.state.Or(flag)
	if was&flag == 0 {
		s.nudge()
		s.stream.Wake(s.which)
	}
	return was
}

func (s *side) nudge() {
	select {
	case s.retry <- struct{}{}:
	default:
	}
}

// admit returns the state once the stream may be used. s.mu is held.
func (s *side) admit() (uint32, error) {
	if s.state.Load() == 0 {
		return 0, nil
	}
	return s.admitSlowly()
}

func (s *side) admitSlowly() (uint32, error) {
	for {
		switch state := s.state.Load(); {
		case state&closed != 0:
			return state, net.ErrClosed
		case state&expired != 0:
			return state, os.ErrDeadlineExceeded
		case state&lent == 0, state&shut != 0 && s.which == transport.Out:
			return state, nil
		}
		<-s.retry
	}
}

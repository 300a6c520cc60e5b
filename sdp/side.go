package sdp

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/spin"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// These are the bits of a side's state. Each is a reason why a call can't simply go ahead.
const (
	closed  uint32 = 1 << iota
	expired        // the deadline has passed
	shut           // by CloseRead or CloseWrite
	lent           // ReadFrom or WriteTo has a loan from the stream
	broken         // RawConn.Write has lost bytes
)

// A side is one direction of a connection.
type side struct {
	stream transport.Stream
	which  transport.Side
	state  atomic.Uint32
	bytes  byteCounter

	// mu is held for the whole of a Read or a Write, even while it is parked. So Close
	// and CloseWrite interrupt the holder before they take it.
	mu        sync.Mutex
	waiter    spin.Waiter
	loanEnded chan struct{} // wakes a caller that waits for a loan to end
	ahead     []byte        // what RawConn.Read has taken from the stream, and the program has not read

	deadline deadline
	_        [64]byte // keeps the two sides off each other's cache lines
}

func (s *side) init(st transport.Stream, which transport.Side, spinLimit time.Duration) {
	s.stream, s.which = st, which
	s.waiter, s.loanEnded = spin.New(s, &s.state, spinLimit), make(chan struct{}, 1)
	if b, ok := st.(transport.Blocker); ok && which == transport.In {
		s.waiter.BlockOn(b)
	}
	if d, ok := st.(transport.DeviceStream); ok && d.OnSoftwareDevice() {
		s.waiter.YieldToDevice()
	}
	s.deadline.changed = func(passed bool) {
		if passed {
			s.interrupt(expired)
		} else {
			s.state.And(^expired)
		}
	}
}

// Ready and Park implement spin.Source.
func (s *side) Ready() bool { return s.stream.Ready(s.which) }
func (s *side) Park()       { s.stream.Wait(s.which) }

// interrupt sets a bit of the state, and wakes a blocked call so that it sees the bit.
func (s *side) interrupt(flag uint32) (was uint32) {
	was = s.state.Or(flag)
	if was&flag == 0 {
		s.wakeLoanWaiter()
		s.stream.Wake(s.which)
	}
	return was
}

func (s *side) wakeLoanWaiter() {
	select {
	case s.loanEnded <- struct{}{}:
	default:
	}
}

// awaitInterrupt waits for a change of the state, and may return early. s.mu is held.
func (s *side) awaitInterrupt() { <-s.loanEnded }

// takeAhead counts n of the bytes in ahead as read.
func (s *side) takeAhead(n int) {
	s.bytes.add(n)
	if s.ahead = s.ahead[n:]; len(s.ahead) == 0 {
		s.ahead = nil
	}
}

// check returns the state once the stream may be used, or why it may not. It waits
// for another call's loan to end. s.mu is held. It is split in two so that it is inlined.
func (s *side) check() (state uint32, err error) {
	if s.state.Load() != 0 {
		state, err = s.checkSlow()
	}
	return //nolint:nakedret // listing the results would cost the inlining
}

func (s *side) checkSlow() (uint32, error) {
	for {
		switch state := s.state.Load(); {
		case state&closed != 0:
			return state, net.ErrClosed
		case state&expired != 0:
			return state, os.ErrDeadlineExceeded
		case state&shut != 0 && s.which == transport.Out:
			return state, syscall.EPIPE
		case state&lent == 0:
			return state, nil
		}
		<-s.loanEnded
	}
}

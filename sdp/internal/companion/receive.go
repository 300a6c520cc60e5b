package companion

import (
	"errors"
	"io"
	"sync"
	"syscall"
)

// This file has the goroutine that reads the companion.

const (
	// capacity is how many unread bytes a connection holds, as on the fast transports. Holding
	// them here and not in the kernel lets the frames behind them through.
	capacity = 4 << 20
	// smallRead is how much is read while the size of the next frame is unknown. A connection
	// may hold twice that without the account, so it always makes progress.
	smallRead = 8 << 10
	uncharged = 2 * smallRead
)

// A readBuffer has room for the rest of any frame, and the header of the next.
type readBuffer [maxPayload + frameLen]byte

var readBuffers = sync.Pool{New: func() any { return new(readBuffer) }}

// receive reads frames until the companion ends.
func (s *stream) receive() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.in.err == nil {
		size := s.readSize()
		if size == 0 {
			s.in.drained.Wait()
			continue
		}
		s.mu.Unlock()
		b, n, err := s.socket.awaitRead(size)
		s.mu.Lock()
		if err != nil {
			s.end(s.endError(err))
			break
		}
		if err := s.takeFrames(b[:n]); err != nil {
			s.reset(err)
		}
		readBuffers.Put(b)
	}
	s.chargeFor(s.in.queued)
}

// endError returns what the program is told if the companion ends before the peer's stream has.
func (s *stream) endError(err error) error {
	switch {
	case err != io.EOF && err != syscall.EPIPE:
		return err
	case s.out.err != nil && s.out.err != syscall.EPIPE:
		return s.out.err // The kernel reports an error once, and a write got it.
	}
	return syscall.ECONNRESET
}

// readSize returns how many bytes we have room to read.
func (s *stream) readSize() int {
	if s.held() < s.limit() {
		for _, size := range []int{max(s.m.payload+frameLen, smallRead), smallRead} {
			if s.chargeFor(s.in.queued + size) {
				return size
			}
		}
		s.stalls.memory++
		s.published.gauges.AddStalls(0, 1)
	}
	// Headers and repeated bytes need no room.
	if s.m.payload == 0 {
		return frameLen - len(s.in.header)
	}
	return s.m.repeated
}

// chargeFor has the connection hold as much of the account as n queued bytes need, and
// reports whether it could.
func (s *stream) chargeFor(n int) bool {
	more := int64(max(n-uncharged, 0)) - s.in.charge
	if more > 0 && !s.config.Account.Take(more) {
		return false
	} else if more < 0 {
		s.config.Account.Return(-more)
	}
	s.in.charge += more
	return true
}

var errAfterClose = errors.New("bytes arrived after Close")

// takeFrames takes the companion's next bytes, which may start and end anywhere in a frame.
func (s *stream) takeFrames(b []byte) error {
	for len(b) > 0 && s.in.err == nil {
		if s.m.payload > 0 {
			n := min(len(b), s.m.payload)
			if fresh := b[s.m.arrived(n):n]; len(fresh) > 0 && s.closed {
				return errAfterClose // which TCP answers with a reset too
			} else if len(fresh) > 0 {
				s.enqueue(fresh)
			}
			b = b[n:]
			continue
		}
		n := min(len(b), frameLen-len(s.in.header))
		if s.in.header, b = append(s.in.header, b[:n]...), b[n:]; len(s.in.header) < frameLen {
			break
		}
		f, err := parseFrame([frameLen]byte(s.in.header))
		if s.in.header = s.in.header[:0]; err == nil {
			err = s.onFrame(f)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *stream) onFrame(f frame) error {
	if s.m.endsPath(f) {
		s.detach()
	}
	awaited := !s.m.moveCame
	if err := s.m.apply(f); err != nil || s.in.err != nil {
		return err
	}
	switch {
	case f.kind == frameData || f.kind == framePing:
		return nil
	case s.closed:
		if s.m.peerClosed {
			s.reset(syscall.ECONNRESET) // Nobody is left to read either direction.
		}
	case f.kind == frameMove && awaited && s.m.moveCame:
		s.followPath()
		s.moveToPath()
		s.announceIfUrgent()
	case f.kind == frameLeave:
		s.moveToTCP()
	case f.kind == frameClose:
		s.stopMoving()
	}
	s.dropSpentSources()
	s.notifyBoth()
	return nil
}

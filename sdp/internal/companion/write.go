package companion

import (
	"errors"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// maxUnsent is how many bytes Write leaves with the kernel beyond those in flight. The
	// rest of the socket's buffer is kept for Close, whose last frames must fit without waiting.
	maxUnsent = 128 << 10
	// pingInterval is shorter than package net's keepalive time, and than any middlebox's timeout.
	pingInterval = 10 * time.Second
)

// An outbox holds what the companion's socket has had no room for.
type outbox struct {
	backlog []byte // whole frames, but for the start of the first
	blocked bool   // a goroutine is waiting for room in the socket
	err     error  // of a write to the socket
	pinged  time.Duration

	ended     bool // by CloseWrite or Close
	endOnPath bool // the latest path was given the end of the stream
	endDue    bool // the companion must carry it

	// Reserve's loan, and the path that made it, if any.
	loan     []byte
	lentPath *path
	buffer   *readBuffer // behind a loan of our own
}

// writeErr returns why no more bytes will be accepted, or nil.
func (s *stream) writeErr() error {
	switch {
	case s.m.peerReset:
		return syscall.ECONNRESET
	case s.m.peerClosed && s.m.sent == s.m.peerHas:
		return transport.ErrPeerClosed
	case s.m.peerClosed || s.m.ended && s.in.err == syscall.ECONNRESET:
		return syscall.EPIPE
	case s.in.err != nil:
		return s.in.err
	}
	return s.out.err
}

// hasRoom reports whether the companion can take new bytes now.
func (s *stream) hasRoom() bool { return !s.m.sending && s.left == nil && !s.out.blocked }

func (s *stream) writable() bool { return s.hasRoom() || s.writeErr() != nil }

func (s *stream) Write(p []byte) (int, error) {
	if path := s.writing.Load(); path != nil {
		if n, err := path.Write(p); err == nil || n > 0 {
			return n, nil
		}
		s.onPathFailed(path)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.writeErr(); err != nil {
		return 0, err
	}
	if s.announce(); !s.hasRoom() {
		return 0, s.out.err
	}
	p = p[:min(len(p), maxPayload)]
	var room [frameLen]byte
	header := s.m.data(0, len(p)).append(room[:0])
	n, err := s.socket.write(header, p)
	if s.out.err = err; n <= 0 {
		s.stalls.credit++
		s.published.gauges.AddStalls(1, 0)
		s.awaitRoom()
		return 0, err
	}
	// A frame that has been started must be finished, whatever the program does next.
	s.m.sent += uint64(len(p))
	s.out.backlog = append(append(s.out.backlog, header[min(n, frameLen):]...), p[max(n-frameLen, 0):]...)
	if len(s.out.backlog) > 0 {
		s.published.gauges.SetUnsent(len(s.out.backlog))
		s.awaitRoom()
	}
	return len(p), nil
}

func (s *stream) Reserve() ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.m.sending {
		room, err := s.path.Reserve()
		if err == nil {
			s.out.loan, s.out.lentPath = room, s.path
			return room, nil
		}
		s.leaveFailedPath()
	}
	if err := s.writeErr(); err != nil || !s.hasRoom() {
		return nil, err
	}
	s.out.buffer = readBuffers.Get().(*readBuffer)
	s.out.loan, s.out.lentPath = s.out.buffer[:maxPayload], nil
	return s.out.loan, nil
}

// Commit implements transport.Stream. We move to no path during a loan, so bytes that can't
// go on the path that lent the room go on the companion.
func (s *stream) Commit(n int) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := &s.out
	data, lender := o.loan[:n], o.lentPath
	o.loan, o.lentPath = nil, nil
	if s.m.sending {
		return lender.Commit(n)
	}
	if err = s.writeErr(); err == nil && n > 0 {
		s.moveUnconfirmed() // Any other failure has moved us already.
		s.m.sent += uint64(n)
		s.sendLast(data)
	}
	if lender != nil {
		_ = lender.Commit(0) // It has failed, and only wants its buffer back.
	} else {
		readBuffers.Put(o.buffer)
		o.buffer = nil
	}
	s.moveToPath()
	return err
}

func (s *stream) CloseWrite() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.writeErr(); err != nil && !errors.Is(err, transport.ErrPeerClosed) {
		return syscall.ENOTCONN
	} else if err != nil || s.out.ended {
		return nil
	}
	s.out.ended, s.out.endOnPath, s.out.endDue = true, s.m.sending, !s.m.sending
	if s.m.sending {
		_ = s.path.CloseWrite() // If the path has failed, the end goes with the bytes that are sent again.
	} else if s.left == nil {
		s.sendLast(nil)
	}
	return nil
}

// announce sends the Leave that must come before any bytes, if they may be sent now.
func (s *stream) announce() {
	if s.left != nil {
		return
	}
	if f, ok := s.m.announce(); ok {
		s.send(f)
	}
}

// sendLast sends the last bytes that were accepted, and the end of the stream if that is
// due. The end goes first, since the peer may have all the bytes although they never leave.
func (s *stream) sendLast(data []byte) {
	o := &s.out
	if len(data) > 0 || o.endDue {
		if f, ok := s.m.announce(); ok {
			o.backlog = f.append(o.backlog)
		}
	}
	if o.endDue {
		o.backlog, o.endDue = s.m.end().append(o.backlog), false
	}
	for len(data) > 0 {
		n := min(len(data), maxPayload)
		o.backlog = append(s.m.data(len(data), n).append(o.backlog), data[:n]...)
		data = data[n:]
	}
	s.flush()
}

func (s *stream) send(f frame) {
	s.out.backlog = f.append(s.out.backlog)
	s.flush()
}

// flush gives the socket as much of the backlog as it has room for.
func (s *stream) flush() {
	o := &s.out
	if len(o.backlog) > 0 && o.err == nil {
		var n int
		n, o.err = s.socket.write(o.backlog, nil)
		o.backlog = o.backlog[max(n, 0):]
	}
	if len(o.backlog) > 0 && o.err == nil {
		s.awaitRoom()
	} else {
		o.backlog = nil
	}
	s.published.gauges.SetUnsent(len(o.backlog))
}

// awaitRoom has a goroutine flush the backlog as the socket makes room, and then wake the writer.
func (s *stream) awaitRoom() {
	if s.out.blocked || s.out.err != nil {
		return
	}
	s.out.blocked = true
	realtime.Go(func() {
		for blocked := true; blocked; {
			s.socket.awaitRoom()
			s.mu.Lock()
			s.flush()
			blocked = len(s.out.backlog) > 0
			if s.out.blocked = blocked; !blocked {
				s.notify(transport.Out)
			}
			s.mu.Unlock()
		}
	})
}

// onPathActive keeps middleboxes from taking the companion of a busy connection for idle.
func (s *stream) onPathActive() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now := realtime.Now(); now-s.out.pinged >= pingInterval && s.m.sending && !s.out.blocked {
		s.out.pinged = now
		s.send(frame{kind: framePing})
	}
}

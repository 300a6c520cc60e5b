package companion

import (
	"net"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Close hands the last bytes to the kernel, which delivers them even if the process exits.
// It waits only if they are too many for that, and only while they keep moving.
const (
	// handOver is how many bytes any socket takes at once.
	handOver = 64 << 10
	// pathPatience and socketPatience are how long Close waits for the first of them to move.
	// Together they are what an unreachable peer can cost it.
	pathPatience   = 20 * time.Millisecond
	socketPatience = 80 * time.Millisecond
	// lossPatience applies once the socket has shown that the peer can be reached. It outlasts
	// TCP's shortest retransmission timeout.
	lossPatience = 500 * time.Millisecond
	closeTimeout = 2 * time.Second

	// lingerTimeout is how long a closed connection stays without progress. It is Linux's
	// default for a closed TCP socket, tcp_fin_timeout.
	lingerTimeout = 60 * time.Second
	// No event says that the peer's kernel has acknowledged everything, so we check after
	// pauses that double.
	firstCheck   = 200 * time.Microsecond
	longestCheck = time.Second
)

type closing struct {
	closed       bool // by the program
	socketClosed bool
}

func (s *stream) Abort() { s.close(true) }

func (s *stream) Close() {
	deadline := time.Now().Add(closeTimeout)
	if p := s.writing.Load(); p != nil {
		awaitProgress(deadline, pathPatience, pathPatience, func() (left int, done bool) {
			unacknowledged, undelivered := p.Flush()
			return undelivered, unacknowledged <= handOver || undelivered == 0
		})
	}
	if atRisk := s.close(false); atRisk {
		awaitProgress(deadline, socketPatience, lossPatience, func() (left int, done bool) {
			s.mu.Lock()
			defer s.mu.Unlock()
			return s.undelivered(), len(s.out.backlog) == 0
		})
	}
}

// awaitProgress polls until check is done, or until the bytes that it has left stop falling
// for longer than the patience: first until they have fallen at all, and then later.
func awaitProgress(deadline time.Time, first, later time.Duration, check func() (left int, done bool)) {
	least, done := check()
	giveUp := time.Now().Add(first)
	for pause := firstCheck; !done && time.Now().Before(giveUp) && time.Now().Before(deadline); pause = min(2*pause, first/8) {
		time.Sleep(pause)
		var left int
		if left, done = check(); left < least {
			least, giveUp = left, time.Now().Add(later)
		}
	}
}

// close reports whether bytes that the peer may lack are still in our own memory.
func (s *stream) close(reset bool) (atRisk bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	left := s.stopMoving()
	reset = reset || s.held() > s.in.lent || s.m.early.count > 0
	s.dropUnread()
	if s.m.peerClosed || s.writeErr() != nil {
		s.reset(net.ErrClosed)
		return false
	}

	o := &s.out
	atRisk = len(o.backlog) > 0 || left == nil || left.Undelivered
	if left == nil {
		left = &transport.Remains{}
	}
	if s.onTCP.Load() || len(o.backlog) > 0 || len(left.Unacknowledged) > smallRead {
		s.socket.limitUnsent(1 << 30)
		s.socket.enlarge()
	}
	o.backlog = s.m.close(reset).append(o.backlog)
	o.endDue, o.ended = o.endDue || !o.ended && !reset, true
	if s.sendAgain(left); reset {
		s.reset(net.ErrClosed)
		return false
	}
	s.linger(s.undelivered()+1, realtime.Now(), firstCheck)
	return atRisk && len(o.backlog) > 0
}

// dropUnread frees what the program has not read. A loan stays valid.
func (s *stream) dropUnread() {
	for _, c := range s.in.sources {
		if c.path != nil {
			c.path.Abort()
		}
	}
	if s.m.early != (pathBytes{}) {
		s.path.Abort()
	}
	s.in.sources, s.in.queued = nil, 0
	s.chargeFor(0)
	s.in.drained.Signal()
}

func (s *stream) undelivered() int {
	if s.socketClosed {
		return 0
	}
	return len(s.out.backlog) + s.socket.unacknowledged()
}

// linger closes the socket once the peer's kernel has everything. Until then, a frame that
// reached a closed socket would draw a reset, and destroy the rest. least is the fewest bytes
// that have been seen to remain, and since is when.
func (s *stream) linger(least int, since, pause time.Duration) {
	left, now := s.undelivered(), realtime.Now()
	if left < least {
		least, since = left, now
	}
	if left == 0 || now-since >= lingerTimeout {
		s.closeSocket(false)
		return
	}
	realtime.AfterFunc(pause, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.linger(least, since, min(2*pause, longestCheck))
	})
}

// end records that the companion has ended, and the connection with it. As with TCP, the
// socket stays until the program closes, which keeps another connection from having its addresses.
func (s *stream) end(err error) {
	if s.in.err == nil {
		s.in.err = err
	}
	s.stopMoving()
	s.in.drained.Signal()
	if s.notifyBoth(); s.closed {
		s.closeSocket(true)
	}
}

// reset ends the connection, and tells the peer.
func (s *stream) reset(err error) {
	s.closeSocket(true)
	s.end(err)
}

func (s *stream) closeSocket(reset bool) {
	if s.socketClosed {
		return
	}
	s.socketClosed, s.out.backlog, s.out.err = true, nil, net.ErrClosed
	if reset {
		Reset(s.socket.tcp)
	} else {
		_ = s.socket.tcp.Close()
	}
}

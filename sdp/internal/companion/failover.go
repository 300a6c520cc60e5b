package companion

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// The pauses of a move are multiples of Config.Stall, so that one setting scales them all.
const (
	// shortest divides it. The result is how long we wait to hear why the peer has
	// disconnected, and the first pause before a new path is tried.
	shortest = 8
	// A path that fails before it has lasted for steady is left for backoffFactor times as
	// long as the one before it was, up to longestAbsence.
	steady         = 16
	backoffFactor  = 4
	longestAbsence = 32
	// longestRetry bounds the pause between tries that fail, which cost the program nothing.
	longestRetry = 4
)

// maxSources bounds the runs of unread bytes that the paths of the past may leave.
const maxSources = 16

var errPeerLeft = errors.New("the peer has left the path")

// failover holds the state of leaving a path and finding the next.
type failover struct {
	successors transport.Successors // nil once the connection wants no more paths
	// left is what remains of a path that we were sending on, until the companion takes over.
	left *transport.Remains
	// unreported is the path whose move Config.Moved has yet to hear of, if there is one.
	unreported *transport.Remains

	urgent  bool          // the peer must hear that we have left the latest path, even if we have nothing to send
	adopted time.Duration // when the latest path was
	absence time.Duration // how long the dialler kept off RDMA before it
	tried   uint32        // the number of the dialler's last try
}

func (s *stream) watchPath() {
	p := s.path
	s.adopted = realtime.Now()
	p.Watch(transport.Watch{Stall: s.config.Stall, Failed: func() { s.onPathFailed(p) }, Active: s.onPathActive})
}

func (s *stream) onPathFailed(p *path) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.m.up && s.path == p {
		s.leaveFailedPath()
	}
}

// leaveFailedPath moves to the companion. But a peer disconnects when it closes or dies too,
// so in that case we give the companion a moment to say so, and send it nothing meanwhile.
func (s *stream) leaveFailedPath() {
	s.detach()
	left := s.left
	if left == nil || left.Move != transport.PeerLeft {
		s.moveToTCP()
		return
	}
	s.after(s.config.Stall/shortest, func() {
		if s.left == left {
			s.moveUnconfirmed()
		}
	})
}

// moveUnconfirmed is moveToTCP where the peer has only disconnected. On a busy host the news that
// it has closed can be late, so the report of the move waits.
func (s *stream) moveUnconfirmed() {
	left := s.left
	if left == nil {
		return
	}
	s.unreported = left
	s.takeOver()
	s.after(s.config.Stall, func() {
		if s.unreported == left {
			s.reportMove()
		}
	})
}

// after calls f with the lock held when d has passed.
func (s *stream) after(d time.Duration, f func()) {
	realtime.AfterFunc(d, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		f()
	})
}

// detach leaves the path, if it is up. The companion takes over at moveToTCP.
func (s *stream) detach() {
	if !s.m.up {
		return
	}
	s.writing.Store(nil)
	remains := s.path.Detach()
	transport.Publish(s.path.Path, nil)
	credit, memory := s.path.Stalls()
	s.stalls.credit, s.stalls.memory = s.stalls.credit+credit, s.stalls.memory+memory
	// A fault of our own may have lost bytes that the peer takes for delivered. But a stall may be an
	// outage, during which the peer may close and exit, and then a frame could destroy its last bytes.
	s.urgent = remains.Move == transport.DeviceFailed || remains.Move == transport.PathFailed ||
		remains.Move == transport.Stalled && remains.PeerBlocked
	if s.m.sending {
		s.left = &remains
		s.out.endDue, s.out.endOnPath = s.out.endOnPath && !remains.EndAcknowledged, false
	}
	err := s.m.leave(remains.Accepted, pathBytes{remains.Received, remains.PeerEnded})
	if !s.m.moveCame && s.m.early == (pathBytes{}) {
		s.path.Abort() // It is no source, and never will be one that matters.
	}
	if err != nil {
		s.in.sources = s.in.sources[:len(s.in.sources)-1] // Its bytes lie past the end.
		s.path.Abort()
		s.reset(err)
	}
	s.dropSpentSources()
	s.notifyBoth()
	if s.dialler && s.successors != nil {
		if s.absence *= backoffFactor; realtime.Now()-s.adopted >= steady*s.config.Stall {
			s.absence = 0
		}
		s.absence = min(max(s.absence, s.config.Stall/shortest), longestAbsence*s.config.Stall)
		successors, absence := s.successors, s.absence
		realtime.Go(func() { s.redial(successors, absence) })
	}
}

// moveToTCP has the companion take over from the path that we have left, unless it has already.
func (s *stream) moveToTCP() {
	if s.left != nil {
		s.unreported = s.left
	}
	s.reportMove()
	s.takeOver()
}

func (s *stream) reportMove() {
	if left := s.unreported; left != nil {
		s.unreported = nil
		s.config.Moved(s.remote, left.Move, cmp.Or(left.Cause, errPeerLeft))
	}
}

// takeOver is moveToTCP without the report.
func (s *stream) takeOver() {
	defer s.announceIfUrgent()
	left := s.left
	if left == nil {
		return
	}
	s.left = nil
	s.setOnTCP(left.Move)
	s.socket.limitUnsent(maxUnsent)
	s.sendAgain(left)
	s.notify(transport.Out)
}

func (s *stream) announceIfUrgent() {
	if s.urgent {
		s.announce()
	}
}

// sendAgain sends what the peer may not have got on the path.
func (s *stream) sendAgain(left *transport.Remains) {
	kept := left.Unacknowledged
	s.sendLast(kept[len(kept)-s.m.lacking(len(kept)):])
}

// moveToPath starts to send on the path, if there is one that is ready for that.
func (s *stream) moveToPath() {
	if s.out.loan != nil {
		return
	}
	if f, ok := s.m.move(); ok {
		s.send(f)
		s.writing.Store(s.path)
		s.setOnTCP(transport.Restored)
		s.config.Moved(s.remote, transport.Restored, nil)
		s.notify(transport.Out)
	}
}

// redial tries to make a new path, until it has one or the connection wants none.
func (s *stream) redial(successors transport.Successors, pause time.Duration) {
	for retry := s.config.Stall / shortest; ; pause, retry = retry, min(2*retry, longestRetry*s.config.Stall) {
		select {
		case <-s.moving.Done():
			return
		case <-time.After(pause - rand.N(pause/4)): // Connections that failed together should not all return at once.
		}
		s.mu.Lock()
		s.tried++
		number := s.tried
		wanted := s.wants(number)
		s.mu.Unlock()
		if !wanted {
			continue
		}
		if p, err := successors.Dial(s.moving, number); err == nil {
			if s.onOffer(number, p) {
				return
			}
			p.Abort()
		}
	}
}

// wants reports whether the connection would take a new path. Each brings a window of its
// own, so a program that is not reading must not get one after another. Nor must a peer that
// is not reading the companion, since each leaves bytes for us to send there.
func (s *stream) wants(number uint32) bool {
	return s.successors != nil && s.m.mayAdopt(number) && max(s.held(), len(s.out.backlog)) <= capacity && len(s.in.sources) < maxSources
}

// onOffer takes a new path, if it is wanted. That the dialler makes one shows the acceptor
// that it has left the last.
func (s *stream) onOffer(number uint32, p transport.Path) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if number <= s.m.number {
		return false
	}
	s.detach()
	if s.moveToTCP(); !s.wants(number) {
		return false
	}
	s.m.adopt(number, s.dialler)
	s.path = &path{p}
	transport.Publish(p, s.published.row)
	s.watchPath()
	s.tunePath()
	s.moveToPath()
	return true
}

// stopMoving leaves the path for good, and returns what remains to be sent of it, if anything.
func (s *stream) stopMoving() (left *transport.Remains) {
	if s.successors != nil {
		s.successors.Close()
		s.successors = nil
		s.endMoving()
	}
	s.detach()
	left, s.left, s.unreported = s.left, nil, nil
	return left
}

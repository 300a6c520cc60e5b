package companion

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A stream is a connection that runs on a path while there is one, and otherwise on its
// companion. It lives for as long as the companion does.
//
// On a path, Read and Write go straight through, with no lock of ours. A goroutine reads the
// companion, so that we hear from the peer whatever the program is doing.
type stream struct {
	// These are the path while it has the next unread byte, and while it takes the next
	// written one. They change with mu held.
	reading, writing atomic.Pointer[path]
	onTCP            atomic.Bool

	config        *Config
	socket        socket
	dialler       bool
	kind          settings.Transport
	local, remote netip.AddrPort
	wake          [2]chan struct{} // by side
	moving        context.Context  // ends when the connection wants no more paths
	endMoving     context.CancelFunc

	// mu comes before a path's own lock. A path calls us only on goroutines of its own.
	mu        sync.Mutex
	m         moves
	path      *path    // the latest
	parked    [2]*path // by side: where the last Wait parked
	tuning    transport.Tuning
	stalls    struct{ credit, memory uint64 } // of the paths that we have left
	in        inbox
	out       outbox
	published published
	failover
	closing
}

// A path is a transport.Path that can be held in an atomic.Pointer.
type path struct{ transport.Path }

// newStream takes over a first path and its companion, once the proof is done. It must be
// called outside any synctest bubble.
func newStream(first transport.Path, tcp *net.TCPConn, secret random, dialler bool, config *Config) *stream {
	s := &stream{
		config: config, socket: newSocket(tcp), dialler: dialler, kind: first.Transport(), m: newMoves(), path: &path{first},
		wake: [2]chan struct{}{make(chan struct{}, 1), make(chan struct{}, 1)},
	}
	s.local, s.remote = addrsOf(tcp)
	if a := s.remote.Addr(); a.Is6() && a.IsLinkLocalUnicast() && a.Zone() == "" {
		local, remote := first.Addrs() // A Multipath TCP socket doesn't report its zone.
		s.local = netip.AddrPortFrom(s.local.Addr().WithZone(local.Addr().Zone()), s.local.Port())
		s.remote = netip.AddrPortFrom(s.remote.Addr().WithZone(remote.Addr().Zone()), s.remote.Port())
	}
	s.moving, s.endMoving = context.WithCancel(context.Background())
	s.in.drained.L, s.out.pinged = &s.mu, realtime.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.successors = first.Successors(secret[:], s.onOffer)
	s.watchPath()
	s.followPath()
	s.writing.Store(s.path)
	go s.receive()
	return s
}

// pathFor returns the path that a side is using, or nil.
func (s *stream) pathFor(side transport.Side) *path {
	if side == transport.In {
		return s.reading.Load()
	}
	return s.writing.Load()
}

// Ready implements transport.Stream. On TCP a spin would only keep the goroutine that
// reads the companion from running.
func (s *stream) Ready(side transport.Side) bool {
	p := s.pathFor(side)
	return p != nil && p.Ready(side)
}

func (s *stream) Wait(side transport.Side) {
	s.mu.Lock()
	p := s.pathFor(side)
	s.parked[side] = p
	ready := p == nil && (side == transport.In && s.readable() || side == transport.Out && s.writable())
	s.mu.Unlock()
	switch {
	case ready:
	case p == nil:
		<-s.wake[side]
	default:
		select {
		case <-s.wake[side]: // from a Wake that did not know of this path
		default:
			p.Wait(side)
		}
	}
}

// Block implements transport.Blocker.
func (s *stream) Block(into []byte, limit time.Duration) (n int, over, waited bool) {
	s.mu.Lock()
	p := s.reading.Load()
	s.parked[transport.In] = p
	s.mu.Unlock()
	if p == nil {
		return 0, false, false
	}
	if wake := s.wake[transport.In]; len(wake) > 0 { // as in Wait
		<-wake
		return 0, true, true
	}
	if b, ok := p.Path.(transport.Blocker); ok {
		return b.Block(into, limit)
	}
	return 0, false, false
}

// OnSoftwareDevice implements transport.DeviceStream.
func (s *stream) OnSoftwareDevice() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	d, ok := s.path.Path.(transport.DeviceStream)
	return ok && d.OnSoftwareDevice()
}

func (s *stream) Wake(side transport.Side) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.notify(side); s.parked[side] != nil {
		s.parked[side].Wake(side)
	}
}

// notify wakes a side that waits for the companion. One that is parked on a path wakes when we leave that.
func (s *stream) notify(side transport.Side) {
	select {
	case s.wake[side] <- struct{}{}:
	default:
	}
}

func (s *stream) notifyBoth() {
	s.notify(transport.In)
	s.notify(transport.Out)
}

// Tune implements transport.Stream. Keepalive is left to the companion's kernel, which got
// the first settings from package net.
func (s *stream) Tune(t transport.Tuning) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if was := s.tuning.KeepAlive; was != t.KeepAlive && was != (net.KeepAliveConfig{}) {
		_ = s.socket.tcp.SetKeepAliveConfig(t.KeepAlive) // It fails only after a reset of ours.
	}
	s.tuning = t
	s.tunePath()
	s.in.drained.Signal()
}

func (s *stream) tunePath() {
	if s.m.up && s.tuning.ReadBuffer > 0 {
		s.path.Tune(transport.Tuning{ReadBuffer: s.tuning.ReadBuffer})
	}
}

func (s *stream) Stalls() (credit, memory uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.m.up {
		credit, memory = s.path.Stalls()
	}
	return credit + s.stalls.credit, memory + s.stalls.memory
}

// OnTCP implements transport.Mover.
func (s *stream) OnTCP() bool { return s.onTCP.Load() }

func (s *stream) Transport() settings.Transport         { return s.kind }
func (s *stream) Addrs() (local, remote netip.AddrPort) { return s.local, s.remote }

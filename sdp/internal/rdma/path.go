package rdma

import (
	"errors"
	"net"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A path is the stream of an SDP connection that can move to TCP. It implements transport.Path.
type path struct {
	*stream
	c *sdpConn
	// origin says how the connection's later paths are made. All its paths share it.
	origin *origin
}

func newPath(c *sdpConn, o *origin) *path { return &path{newSDPStream(c), c, o} }

func (p *path) Watch(w transport.Watch) {
	p.ep.Lock()
	defer p.ep.Unlock()
	p.ep.OnFailure(func() { realtime.Go(w.Failed) })
	if p.ep.Err() == nil {
		p.c.watchForStalls(w.Stall, w.Active)
	}
}

func (p *path) Unread() int {
	p.ep.Lock()
	defer p.ep.Unlock()
	return p.c.Unread()
}

func (p *path) Commit(n int) error {
	p.ep.Lock()
	defer p.ep.Unlock()
	p.commit(n)
	return nil
}

func (p *path) Flush() (unacknowledged, undelivered int) {
	p.ep.Do(func() {
		p.c.Push()
		p.ep.Poll()
		if unacknowledged, undelivered = p.c.unacknowledged(); unacknowledged > 0 && undelivered > smallSize && p.ep.Err() == nil {
			p.ep.Check(p.c.Probe()) // The last sends may not have asked for a completion.
		}
	})
	return unacknowledged, undelivered
}

func (p *path) Detach() transport.Remains {
	p.ep.Lock()
	defer p.ep.Unlock()
	p.ep.OnFailure(func() {})
	p.ep.Fail(net.ErrClosed)
	c := p.c
	_, undelivered := c.unacknowledged()
	r := transport.Remains{
		Received: c.in.total, PeerEnded: c.m.PeerEnded(), PeerBlocked: c.in.windowUsed,
		Accepted: c.out.accepted, Undelivered: undelivered > 0, EndAcknowledged: c.m.EndAcked(),
	}
	switch err := p.ep.Err(); {
	case err == net.ErrClosed:
	case err == syscall.ECONNRESET && p.ep.Flushed() && !p.ep.Device().IWARP():
		r.Move, r.Cause = transport.PathFailed, errFlushed
	case err == syscall.ECONNRESET:
		r.Cause = errDisconnected
	case errors.Is(err, syscall.ETIMEDOUT):
		r.Move, r.Cause = transport.Stalled, err
	case errors.Is(err, endpoint.ErrDevice):
		r.Move, r.Cause = transport.DeviceFailed, err
	default:
		r.Move, r.Cause = transport.PathFailed, err
	}
	p.origin.maxMTU.Store(int32(p.nextMTU()))
	r.Unacknowledged = c.takeUnacknowledged()
	return r
}

var (
	errDisconnected = errors.New("the peer has disconnected")
	errFlushed      = errors.New("the queue pair has stopped, and the device has not said why")
)

// ethernetMTU is the largest path MTU that fits in a standard frame of 1,500 bytes.
const ethernetMTU = 1024

// nextMTU returns a smaller MTU for the next path if this one may have failed because it drops
// large packets: it was sending one, and has never delivered one. Otherwise it returns 0.
func (p *path) nextMTU() int {
	mtu, stuck := p.ep.MTU(), 0
	for m := range p.c.kept.messages.all() {
		if !p.c.m.IsCompleted(m.id) {
			stuck = max(stuck, min(sdpwire.HeaderLen+len(m.data), mtu))
		} else {
			p.c.kept.largest = max(p.c.kept.largest, len(m.data))
		}
	}
	smaller := max(min(mtu/2, ethernetMTU), provider.MinMTU)
	if stuck > smaller && stuck > sdpwire.HeaderLen+p.c.kept.largest && stuck > smallSize {
		return smaller
	}
	return 0
}

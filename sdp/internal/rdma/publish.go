package rdma

import (
	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
)

// Publish implements transport.Publisher.
func (s *stream) Publish(row *conntable.Row) {
	s.ep.Lock()
	defer s.ep.Unlock()
	s.gauges.Leave()
	if s.gauges = nil; row != nil {
		row.Update(func() { conntable.SetText(row.Device[:], s.ep.Device().Name()) })
		s.gauges = &row.Stream
		s.gauges.AddArrived(s.protocol.Unread())
		s.gauges.AddStalls(s.stalls, s.protocol.MemoryStalls())
	}
	s.protocol.Report(s.gauges)
}

func (c *sdpConn) Report(g *conntable.Gauges) {
	c.gauges, c.in.cache.gauges, c.out.cache.gauges = g, g, g
	if c.released {
		return
	}
	g.AddPinned(baseSize + c.in.cache.size() + c.out.cache.size())
}

// size returns the bytes of the buffers that the cache has taken from the pools.
func (s *bufferCache) size() (n int) {
	for class, owned := range s.owned {
		n += owned * sdpwire.Class(class).BufferSize()
	}
	return n
}

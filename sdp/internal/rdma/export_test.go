package rdma

import "github.com/sdpnet/sdpnet/sdp/internal/transport"

const FastAfter = fastAfter

// Copying takes an SDP stream's lock, and reports whether a Read and a Write are in their copies.
func Copying(of transport.Stream) (reading, writing bool) {
	s := of.(*stream)
	s.ep.Lock()
	defer s.ep.Unlock()
	return s.lent > 0, s.protocol.(*sdpConn).out.copying
}

// Registering reports whether an SDP stream or a path waits for memory to be registered.
func Registering(of transport.Stream) bool {
	if p, ok := of.(*path); ok {
		of = p.stream
	}
	s := of.(*stream)
	s.ep.Lock()
	defer s.ep.Unlock()
	c := s.protocol.(*sdpConn)
	return c.in.cache.registering || c.out.cache.registering
}

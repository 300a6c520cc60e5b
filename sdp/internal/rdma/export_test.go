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

// Registering reports whether a path waits for memory to be registered.
func Registering(of transport.Stream) bool {
	p := of.(*path)
	p.ep.Lock()
	defer p.ep.Unlock()
	return p.c.in.cache.registering || p.c.out.cache.registering
}

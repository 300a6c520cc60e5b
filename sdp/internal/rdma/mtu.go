package rdma

import (
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
)

// MaxMTU implements cm.MTULimiter. An rsockets hello has no way to say that its
// dialler can lower the path MTU.
func (s *stream) MaxMTU() (limit int, canLower bool) {
	if limiter, ok := s.protocol.(cm.MTULimiter); ok {
		return limiter.MaxMTU()
	}
	return 0, false
}

// MaxMTU implements cm.MTULimiter, on the acceptor only.
func (c *sdpConn) MaxMTU() (limit int, canLower bool) {
	return 0, c.hello.Features&sdpwire.FeatureMTU != 0
}

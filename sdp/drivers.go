package sdp

import (
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// systemDrivers lists the transports other than TCP, in the order in which a dial
// tries them. This is the only file of the package that names them: the rest knows
// a transport only through package transport.
func systemDrivers(s *stack) []transport.Driver {
	config := rdma.Config{Peers: &s.peers}
	config.Manager.Fault = s.log.fault
	return []transport.Driver{shm.Driver{Peers: &s.peers}, rdma.NewDriver(config)}
}

package sdp

import (
	"context"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/proto"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/stream"
)

// protocols has the dial function of each transport that runs on the fabric.
var protocols = [...]func(context.Context, *fabric.Fabric, fabric.Route) (stream.Stream, error){
	RDMA: rdma.Dial,
	Rsocket: func(context.Context, *fabric.Fabric, fabric.Route) (stream.Stream, error) {
		return nil, errNotAllowed
	},
}

// greet picks the protocol for a hello that has come to a listener.
func (s transportSet) greet(hello []byte, _ bool) (fabric.Factory, proto.Reason) {
	if !s.has(RDMA) {
		return nil, 0 // a reject that isn't ours makes the dialler try rsockets
	}
	return rdma.Greet(hello)
}

// fabricTransport returns the transport of a stream that greet brought about.
func fabricTransport(stream.Stream) Transport { return RDMA }

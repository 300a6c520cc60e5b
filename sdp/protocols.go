package sdp

import (
	"context"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/proto"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rsocket"
	"github.com/sdpnet/sdpnet/sdp/internal/stream"
)

// protocols has the dial function of each transport that runs on the fabric.
var protocols = [...]func(context.Context, *fabric.Fabric, fabric.Route) (stream.Stream, error){
	RDMA:    rdma.Dial,
	Rsocket: rsocket.Dial,
}

// greet picks the protocol for a hello that has come to a listener.
func (s transportSet) greet(hello []byte) (fabric.Factory, proto.Reason) {
	switch {
	case rsocket.IsHello(hello) && s.has(Rsocket):
		return rsocket.Greet(hello) // on iWARP it then declines, and the log says why
	case rsocket.IsHello(hello):
		return nil, proto.NotOffered
	case !s.has(RDMA):
		return nil, 0 // a reject that isn't ours makes the dialler try rsockets
	}
	return rdma.Greet(hello)
}

// fabricTransport returns the transport of a stream that greet brought about.
func fabricTransport(s stream.Stream) Transport {
	if rsocket.Is(s) {
		return Rsocket
	}
	return RDMA
}

package sdp

import (
	"context"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// protocols has the dial function of each transport that runs on the fabric.
var protocols = [...]func(context.Context, *fabric.Fabric, fabric.Route) (transport.Stream, error){
	RDMA:    rdma.Dial,
	Rsocket: rsocket.Dial,
}

// greet picks the protocol for a hello that has come to a listener.
func (s transportSet) greet(hello []byte) (fabric.Factory, sdpwire.Reason) {
	switch {
	case rsocket.IsHello(hello) && s.has(Rsocket):
		return rsocket.Greet(hello) // on iWARP it then declines, and the log says why
	case rsocket.IsHello(hello):
		return nil, sdpwire.NotOffered
	case !s.has(RDMA):
		return nil, 0 // a reject that isn't ours makes the dialler try rsockets
	}
	return rdma.Greet(hello)
}

// fabricTransport returns the transport of a stream that greet brought about.
func fabricTransport(s transport.Stream) Transport {
	if rsocket.Is(s) {
		return Rsocket
	}
	return RDMA
}

package rdma

import (
	"context"
	"errors"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// Dial connects over the fabric.
func Dial(ctx context.Context, f *fabric.Fabric, route fabric.Route) (transport.Stream, error) {
	return f.Dial(ctx, route, func(l *fabric.Link) fabric.Protocol { return newConn(l, nil) })
}

// Greet reads a dialler's hello, and returns the protocol that will serve it or
// why it is turned down.
func Greet(data []byte) (fabric.Factory, sdpwire.Reason) {
	hello, err := sdpwire.ParseHello(data, sdpwire.KindHello)
	switch {
	case errors.Is(err, sdpwire.ErrNoCommonVersion):
		return nil, sdpwire.BadVersion
	case err != nil:
		return nil, sdpwire.BadHello
	case hello.Probe:
		return nil, sdpwire.ProbeAnswered
	}
	return func(l *fabric.Link) fabric.Protocol { return newConn(l, &hello) }, 0
}

// Probe returns nil if the route's host answers over RDMA, whether or not it
// has a listener. No program there sees a connection.
func Probe(ctx context.Context, f *fabric.Fabric, route fabric.Route) error {
	_, err := f.Dial(ctx, route, func(l *fabric.Link) fabric.Protocol { return prober{newConn(l, nil)} })
	if reject := (*fabric.RejectError)(nil); errors.As(err, &reject) || errors.Is(err, errProbeAccepted) {
		return nil
	}
	return err
}

var errProbeAccepted = errors.New("a probe was accepted")

// A prober is a connection that has no memory and never starts.
type prober struct{ *conn }

func (p prober) Open(ctx context.Context) (verbs.ConnParams, error) {
	hello := sdpwire.Hello{Newest: sdpwire.Version, Oldest: sdpwire.Version, Probe: true}
	return verbs.ConnParams{PrivateData: hello.Bytes()}, p.NewQP(ctx, nil, verbs.QPConfig{SendDepth: 1, RecvDepth: 1})
}

func (prober) Start([]byte) error { return errProbeAccepted }

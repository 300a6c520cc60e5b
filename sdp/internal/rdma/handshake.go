package rdma

import (
	"context"
	"errors"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// These make a dialler's end of each kind of connection.
func newSDP() cm.Conn   { return newSDPStream(&sdpConn{terms: terms{features: sdpwire.FeatureMTU}}) }
func newProbe() cm.Conn { return &stream{protocol: &probe{}} }

func rsocketDialler(oursOnly bool) func() cm.Conn {
	return func() cm.Conn { return &stream{kind: settings.Rsocket, protocol: &rsocket.Conn{OursOnly: oursOnly}} }
}

// answerHello returns the acceptor's end for a dialler's hello, or why there is none.
func (ln *listener) answerHello(data []byte) (cm.Conn, cm.Reason) {
	allowed, required := ln.config.Allowed, ln.config.Verify == settings.VerifyRequire
	if rsocket.IsHello(data) {
		switch conn, err := rsocket.Accept(data); {
		case !allowed.Has(settings.Rsocket) || required:
			return nil, cm.NotOffered
		case err != nil:
			return nil, cm.BadHello
		default:
			return &stream{kind: settings.Rsocket, protocol: conn}, 0 // on iWARP its Open fails, and the log says why
		}
	}
	hello, err := sdpwire.ParseHello(data, sdpwire.KindHello)
	proof := err == nil && hello.Features&sdpwire.FeatureProof != 0 && ln.config.Prove != nil
	proofOnly := hello.Features&sdpwire.FeatureProofOnly != 0 || !allowed.Has(settings.RDMA)
	switch {
	case !proof && !allowed.Has(settings.RDMA):
		return nil, 0 // a reject that isn't ours makes the dialler try rsockets
	case errors.Is(err, sdpwire.ErrNoCommonVersion):
		return nil, cm.BadVersion
	case err != nil:
		return nil, cm.BadHello
	case hello.Probe:
		return nil, cm.ProbeAnswered
	case proofOnly && (!allowed.Has(settings.Rsocket) || required):
		return nil, cm.NotOffered
	case proof:
		return ln.newUnproven(&hello, proofOnly), 0
	case required:
		return nil, cm.ProofRequired
	}
	return newSDPStream(&sdpConn{hello: &hello, terms: terms{features: hello.Features & sdpwire.FeatureMTU}}), 0
}

// probeHost returns nil if the route's host answers over RDMA, whether or not it has
// a listener. No program there sees a connection.
func probeHost(ctx context.Context, m *cm.Manager, route cm.Route) error {
	_, err := m.Dial(ctx, route, newProbe)
	if rejection(err) != nil || errors.Is(err, errProbeAccepted) {
		return nil
	}
	return err
}

var errProbeAccepted = errors.New("a probe was accepted")

// A probe is an SDP connection that has no memory, and fails if it is accepted.
type probe struct{ sdpConn }

func (*probe) Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error) {
	hello := sdpwire.Hello{Newest: sdpwire.Version, Oldest: sdpwire.Version, Probe: true}
	_, err := ep.NewQP(ctx, nil, verbs.QPConfig{SendDepth: 1, RecvDepth: 1})
	return verbs.ConnParams{PrivateData: hello.Bytes()}, err
}

func (*probe) Established([]byte) error { return errProbeAccepted }

package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// This file has both ends of a connection that is waiting for the proof through TCP. The
// proof's messages are the first bytes of an SDP stream. Rsockets has no room for them, so
// there an SDP connection is made for the proof alone, and the rsockets dial follows it.

var (
	errRsocketUnproven = transport.NewError(transport.Refused, "SDP_VERIFY=require rules out rsocket, which can't carry the proof")
	errOnlyRsocket     = &transport.Error{Reason: transport.Refused, Err: &cm.RejectError{Reason: cm.NotOffered}}
	errUnaskedAnswer   = fmt.Errorf("%w: the listener answers a proof that was not begun", syscall.EPROTO)
	errProofOnly       = errors.New("the connection was for the proof alone")
)

// A claim is the dialler's end. It implements transport.Claim.
type claim struct {
	*path
	features uint32 // of the reply
	answer   string // likewise
}

// Claim implements transport.Claimer.
func (d *Driver) Claim(ctx context.Context, config transport.DialConfig) (transport.Claim, error) {
	features := uint32(sdpwire.FeatureMTU | sdpwire.FeatureProof)
	rsocket := config.Allowed.Has(settings.Rsocket) && config.Verify != settings.VerifyRequire
	switch {
	case !config.Allowed.Has(settings.RDMA) && !rsocket:
		return nil, errRsocketUnproven
	case d.isLoopback(config.Remote.Addr()):
		return nil, cm.ErrLoopback
	case !config.Allowed.Has(settings.RDMA):
		features |= sdpwire.FeatureProofOnly
	case config.CanFallBack():
		features |= sdpwire.FeatureMove
	}
	o := &origin{driver: d, config: config}
	newClaim := func() cm.Conn {
		var port uint16
		if features&sdpwire.FeatureMove != 0 && o.config.PickPort != nil {
			port = o.config.PickPort()
		}
		c := &claim{path: newPath(&sdpConn{terms: terms{features: features, number: uint32(port)}}, o)}
		c.c.terms.check = func(reply sdpwire.Hello) error { return c.checkReply(reply, rsocket) }
		return c
	}
	s, err := d.dial(ctx, config, func(m *cm.Manager, route cm.Route) (transport.Stream, error) {
		return m.Dial(ctx, route, newClaim)
	})
	if reject := rejection(err); reject != nil && reject.Foreign && rsocket && !reject.IWARP() {
		return nil, transport.ErrForeignListener
	}
	c, _ := s.(transport.Claim)
	return c, err
}

// checkReply fails the handshake, before the listener's program can see it, unless the
// listener will do the proof or is to be trusted without.
func (c *claim) checkReply(reply sdpwire.Hello, rsocket bool) error {
	o := c.origin
	c.features = reply.Features & (c.c.terms.features | sdpwire.FeatureProofOnly)
	if c.answer = reply.Answer; c.answer != "" && (c.c.terms.number == 0 || c.features&sdpwire.FeatureProof == 0) {
		return errUnaskedAnswer
	}
	if c.features&sdpwire.FeatureProof == 0 {
		c.features, c.c.kept.on = 0, false
		// Software iWARP has the TCP port itself, and is dialled only if the user has named the device.
		trusted := o.config.Verify == settings.VerifyOff || c.ep.Device().IWARP() && o.config.Verify != settings.VerifyRequire
		if !trusted || !o.config.Allowed.Has(settings.RDMA) {
			return transport.ErrOldListener
		}
	}
	if c.proofOnly() && !rsocket || !c.proofOnly() && !o.config.Allowed.Has(settings.RDMA) {
		return errOnlyRsocket
	}
	if c.features&sdpwire.FeatureMove != 0 && !c.proofOnly() {
		o.config.Remote = netip.AddrPortFrom(o.config.Remote.Addr(), uint16(reply.Number))
		o.config.Local = netip.AddrPortFrom(o.config.Local.Addr(), 0)
		o.config.Wait = 0 // It is for the program's dial, and no program waits for a later path.
	}
	return nil
}

func (c *claim) proofOnly() bool { return c.features&sdpwire.FeatureProofOnly != 0 }

func (c *claim) Channel() transport.Channel {
	if c.features&sdpwire.FeatureProof == 0 {
		return nil
	}
	ch := &channel{stream: c.stream, answer: []byte(c.answer)}
	if c.answer != "" {
		ch.port = uint16(c.c.terms.number)
	}
	return ch
}

func (c *claim) Connect(ctx context.Context) (transport.Stream, error) {
	switch o := c.origin; {
	case c.proofOnly():
		c.Cancel()
		return o.driver.dial(ctx, o.config, func(m *cm.Manager, route cm.Route) (transport.Stream, error) {
			route.Again = true
			return m.Dial(ctx, route, rsocketDialler(true))
		})
	case c.features&sdpwire.FeatureMove != 0:
		return c.path, nil
	}
	return c.stream, nil
}

func (c *claim) Cancel() { go c.Close() }

// An unproven is the acceptor's end. It implements cm.Unproven.
type unproven struct {
	*path
	ln *listener

	run    func() // does the proof or waits for it, and sets this result
	proved transport.Stream
	err    error
}

func (ln *listener) newUnproven(hello *sdpwire.Hello, proofOnly bool) *unproven {
	features := hello.Features & (sdpwire.FeatureMTU | sdpwire.FeatureProof)
	if proofOnly {
		features |= sdpwire.FeatureProofOnly
	} else if ln.config.CanFallBack() {
		features |= hello.Features & sdpwire.FeatureMove
	}
	c := &sdpConn{hello: hello, terms: terms{features: features}}
	return &unproven{path: newPath(c, &origin{listener: ln.paths}), ln: ln}
}

// Open implements cm.Conn. If the request has announced a port, it starts the proof, which ends by
// itself if the handshake fails.
func (u *unproven) Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error) {
	ch := &channel{stream: u.stream}
	var movable transport.Path
	if u.c.terms.features&sdpwire.FeatureMove != 0 {
		port, err := u.ln.paths.open()
		if err != nil {
			u.ln.fault(netip.AddrPort{}, fmt.Errorf("a connection that moves to TCP won't be able to move back: %w", err))
		}
		u.c.terms.number, movable, ch.port = uint32(port), u.path, uint16(u.c.hello.Number)
	}
	params, err := u.path.Open(ctx, ep)
	u.run = sync.OnceFunc(func() { u.proved, u.err = u.ln.config.Prove(ctx, ch, movable) })
	if err != nil || ch.port == 0 {
		return params, err
	}
	reply := make(chan []byte, 2)
	ch.reply = reply
	go func() {
		u.run()
		reply <- nil // in case it has said nothing
	}()
	answer := <-reply
	if answer == nil {
		return params, cm.ErrDeclined
	}
	params.PrivateData = sdpwire.WithAnswer(params.PrivateData, answer)
	return params, nil
}

func (u *unproven) Prove() (transport.Stream, error) {
	switch u.run(); {
	case u.err != nil || u.proved != nil:
		return u.proved, u.err
	case u.c.terms.features&sdpwire.FeatureProofOnly != 0:
		return nil, errProofOnly
	}
	return u.stream, nil
}

package rdma

import (
	"context"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// recvID is the work request id of every receive. Those of sends fit in 32 bits.
const recvID = 1 << 63

// An sdpConn is the native protocol, SDP's buffered copy. Its machine decides what
// may be sent and granted, and the sdpConn holds the bytes and does the posting.
type sdpConn struct {
	ep      *endpoint.Endpoint
	qp      provider.QP
	mem     *mem.Client
	m       sdpwire.Machine
	hello   *sdpwire.Hello // the dialler's, on the acceptor only
	terms   terms
	closed  bool // by the program, so what arrives is dropped
	stopped bool // the endpoint is about to fail, so nothing is accepted or posted

	base     bufpool.Buffer
	small    [baseRecvs + baseSends]buffer // the parts of base
	released bool                          // base has gone back to its pool
	holding  bool                          // the memory manager calls Shrink

	window window
	in     inbox
	out    outbox
	kept   keeper
	watch  stallWatch
	gauges *conntable.Gauges
}

// terms are what an end says in its hello beyond the grant, and what it asks of the reply.
type terms struct {
	features uint32
	token    sdpwire.Token
	number   uint32
	check    func(reply sdpwire.Hello) error // on the dialler, and only if it is set
}

func newSDPStream(c *sdpConn) *stream { return &stream{kind: settings.RDMA, protocol: c} }

func (c *sdpConn) Open(ctx context.Context, ep *endpoint.Endpoint) (params verbs.ConnParams, err error) {
	c.ep, c.mem, c.m = ep, ep.Memory(), sdpwire.NewMachine(&sdpwire.Standard)
	c.m.SetWindow(ownWindow)
	if c.mem.Confined() {
		c.in.overflow.Small = true
	}
	if err := c.mem.ReclaimBuffers(ctx, baseSize, c.takeBase); err != nil {
		return params, err
	}
	if c.qp, err = ep.NewQP(ctx, nil, verbs.QPConfig{SendDepth: sendSlots, RecvDepth: maxRecvs}); err != nil {
		return params, err
	}
	c.out.inline, c.out.scratch = min(c.qp.Inline(), maxInline), c.kept.takeSpare()
	if err := c.repost(); err != nil {
		return params, err
	}
	kind, large := sdpwire.KindHello, uint32(sdpwire.FeatureLarge)
	if c.hello != nil {
		kind, large = sdpwire.KindHelloAck, large&c.hello.Features
		c.m.Start(*c.hello)
	}
	hello := c.m.Hello(kind)
	hello.Features, hello.Token, hello.Number = c.terms.features|large, c.terms.token, c.terms.number
	c.kept.on = hello.Features&sdpwire.FeatureMove != 0
	return verbs.ConnParams{PrivateData: hello.Bytes(), Retry: endpoint.Retries, RNRRetry: endpoint.RNRRetries}, nil
}

func (c *sdpConn) Established(reply []byte) error {
	if c.hello != nil {
		return nil
	}
	hello, err := sdpwire.ParseHello(reply, sdpwire.KindHelloAck)
	if c.kept.on = c.kept.on && hello.Features&sdpwire.FeatureMove != 0; err == nil && c.terms.check != nil {
		err = c.terms.check(hello)
	}
	if err == nil {
		c.m.Start(hello)
	}
	if err == nil && c.ep.Device().IWARP() {
		c.m.Ask(false)
		c.ep.ProbeUntil(func() bool { return c.m.Acked(1) })
	}
	return err
}

func (c *sdpConn) Complete(done *verbs.Completion) error {
	if done.ID == recvID {
		c.watch.received = true
		return c.received(int(done.Len))
	}
	c.watch.completed = true
	c.sent(uint32(done.ID))
	return nil
}

func (c *sdpConn) Advance() error {
	if c.window.usual && c.postable() < lateRepost && c.m.Quiet() {
		return nil // as between the messages of most exchanges
	}
	if !c.closed && (!c.window.usual || c.m.Unread() > 0) {
		c.fitWindow()
	}
	low := c.m.PeerLowOnCredit()
	if low && !c.ep.ReaderExpected() {
		c.spill() // credit must not depend on the program's reading
	}
	if low || c.postable() >= lateRepost {
		if err := c.repost(); err != nil {
			return err
		}
	}
	return c.send()
}

func (c *sdpConn) Is(condition endpoint.Condition) bool {
	switch condition {
	case endpoint.Readable:
		return c.m.Unread() > 0 || c.m.PeerEnded()
	case endpoint.Writable:
		return c.room() > 0 && !c.out.needBuffer
	case endpoint.Unsent:
		return c.m.Buffered() > 0
	case endpoint.Confirmed:
		return c.m.Started() // the first message shows that the dialler has not fallen back to TCP
	case endpoint.Delivered:
		return c.m.Delivered()
	}
	return false
}

func (c *sdpConn) Close(reset bool) {
	if reset {
		c.end(sdpwire.KindAbort)
	} else {
		c.end(sdpwire.KindDisConn)
	}
	c.closed = true
	c.mem.LowerCharge(0)
	for c.in.segments.len() > 0 {
		c.recycle(c.in.segments.pop().buf)
	}
	if !c.in.lent {
		c.in.overflow.Clear()
	}
}

// end queues the last message. A send completion on iWARP shows only that the local
// device's TCP has the bytes, so there the peer must acknowledge it.
func (c *sdpConn) end(kind sdpwire.Kind) { c.m.End(kind, c.ep.Device().IWARP()) }

// Package rdma is the native transport: SDP's buffered copy on a reliable
// connection. Package sdpwire decides, package fabric drives, and this package
// holds the bytes.
package rdma

import (
	"context"
	"errors"
	"syscall"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

const (
	recvID        = 1 << 63 // marks the completions of receives
	minReadBuffer = 4 << 10
)

type conn struct {
	*fabric.Link
	m     sdpwire.Machine
	peer  *sdpwire.Hello // the dialler's hello, on the acceptor
	iwarp bool

	base    bufpool.Buffer
	small   [baseRecvs + baseSends]buffer
	elastic bool

	window window // used only if the link is confined
	in     inbox
	out    outbox
}

func newConn(l *fabric.Link, peer *sdpwire.Hello) *conn {
	c := &conn{Link: l, m: sdpwire.NewMachine(&sdpwire.Standard), peer: peer, iwarp: l.Device().IWARP()}
	c.in.backlog.chunks = &largeChunks
	if l.Confined() {
		c.m.SetWindowLimit(ownWindow)
		c.in.backlog.chunks = &smallChunks
	}
	return c
}

// Open implements fabric.Protocol.
func (c *conn) Open(ctx context.Context) (verbs.ConnParams, error) {
	if err := c.Reclaim(ctx, c.takeBase); err != nil {
		return verbs.ConnParams{}, err
	}
	depths := verbs.QPConfig{SendDepth: sendSlots, RecvDepth: maxRecvs}
	if err := c.NewQP(ctx, nil, depths); err != nil {
		return verbs.ConnParams{}, err
	}
	c.out.inline = min(c.QP().Inline(), len(c.out.scratch))
	if err := c.repost(); err != nil {
		return verbs.ConnParams{}, err
	}
	kind := sdpwire.KindHello
	if c.peer != nil {
		kind = sdpwire.KindHelloAck
		c.m.Start(*c.peer)
	}
	// Credits alone prevent overrun, so a missing receive is a fault: no retries.
	return verbs.ConnParams{PrivateData: c.m.Hello(kind).Bytes(), Retry: fabric.Retries}, nil
}

// Start implements fabric.Protocol.
func (c *conn) Start(reply []byte) error {
	hello, err := sdpwire.ParseHello(reply, sdpwire.KindHelloAck)
	if err == nil {
		c.m.Start(hello)
	}
	return err
}

// Live implements fabric.Protocol. The first message shows that the dialler
// has not given up for another transport.
func (c *conn) Live(bool) bool { return c.m.Started() }

// Complete implements fabric.Protocol.
func (c *conn) Complete(done *verbs.Completion) error {
	if done.ID == recvID {
		return c.received(int(done.Len))
	}
	c.sent(uint32(done.ID))
	return nil
}

// Advance implements fabric.Protocol.
func (c *conn) Advance() error {
	if c.Confined() && !c.Closing() {
		c.fitWindow()
	}
	short := c.m.PeerLowOnCredit()
	if short && !c.ReaderExpected() {
		c.spill()
	}
	if short || c.reusable() >= lateRepost {
		if err := c.repost(); err != nil {
			return err
		}
	}
	return c.send()
}

// CanGo implements fabric.Protocol.
func (c *conn) CanGo(s transport.Side) bool {
	if s == transport.In {
		return c.m.Unread() > 0 || c.m.PeerEnded()
	}
	return c.m.Available() > 0 && !c.out.needBuffer
}

// Urgent implements fabric.Protocol.
func (c *conn) Urgent() bool { return c.m.Buffered() > 0 }

// Delivered implements fabric.Protocol.
func (c *conn) Delivered() bool { return c.m.Delivered() }

// CloseWrite implements transport.Stream.
func (c *conn) CloseWrite() error {
	c.Lock()
	defer c.Unlock()
	if err := c.writeErr(); err != nil && !errors.Is(err, transport.ErrPeerClosed) {
		return syscall.ENOTCONN
	}
	c.m.End(sdpwire.KindDisConn, c.iwarp)
	c.Link.Advance()
	return nil
}

// Close implements transport.Stream.
func (c *conn) Close() { c.close(false) }

// Abort implements transport.Stream.
func (c *conn) Abort() { c.close(true) }

func (c *conn) close(abort bool) {
	c.Lock()
	c.Poll()
	kind := sdpwire.KindDisConn
	if abort || c.m.Unread() > c.in.lent {
		kind = sdpwire.KindAbort
	}
	// A send completion on iWARP shows only that the card's TCP has the bytes.
	c.m.End(kind, c.iwarp)
	c.discard()
	c.Linger()
}

// Tune implements transport.Stream.
func (c *conn) Tune(t transport.Tuning) {
	c.Lock()
	defer c.Unlock()
	c.SetKeepAlive(t.KeepAliveIdle, t.KeepAliveLimit)
	if t.ReadBuffer > 0 {
		c.m.SetReadBuffer(max(t.ReadBuffer, minReadBuffer))
		c.Link.Advance()
	}
}

// Transport implements transport.Stream.
func (*conn) Transport() settings.Transport { return settings.RDMA }

// Stalls implements transport.Stream.
func (c *conn) Stalls() (credit, memory uint64) {
	c.Lock()
	defer c.Unlock()
	return c.out.stalls, c.in.stock.refusals + c.out.stock.refusals
}

// Package rsocket speaks the stream protocol of librdmacm's rsockets, as it is
// on InfiniBand and RoCE. Each end writes its bytes straight into buffers that
// the other has advertised, and says what it did in the write's immediate data.
package rsocket

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// ErrIWARP is why there is no such connection on an iWARP device.
var ErrIWARP = errors.New("the iWARP variant of the rsockets protocol is not supported")

// rnrForEver has the peer wait for our receives. librdmacm's listener copies the
// dialler's value, and depends on this one.
const rnrForEver = 7

// Dial connects over the fabric.
func Dial(ctx context.Context, f *fabric.Fabric, route fabric.Route) (transport.Stream, error) {
	return f.Dial(ctx, route, func(l *fabric.Link) fabric.Protocol { return &conn{Link: l} })
}

// Greet reads a dialler's hello, and returns the protocol that will serve it or
// why it is turned down.
func Greet(data []byte) (fabric.Factory, sdpwire.Reason) {
	peer, err := parseHello(data)
	if err != nil {
		return nil, sdpwire.BadHello
	}
	return func(l *fabric.Link) fabric.Protocol { return &conn{Link: l, ledger: newLedger(peer)} }, 0
}

type conn struct {
	*fabric.Link
	ledger
	mem memory
	up  bool // the handshake is over, so we may send
	in  inbox
	out outbox
}

// Open implements fabric.Protocol.
func (c *conn) Open(ctx context.Context) (verbs.ConnParams, error) {
	if c.Device().IWARP() {
		return verbs.ConnParams{}, fmt.Errorf("%w: %s: %w", syscall.EPROTONOSUPPORT, c.Device().Name(), ErrIWARP)
	}
	if err := c.mem.open(ctx, c.Link); err != nil {
		return verbs.ConnParams{}, err
	}
	if err := c.NewQP(ctx, c.mem.pd, verbs.QPConfig{SendDepth: sendSlots, RecvDepth: recvSlots}); err != nil {
		return verbs.ConnParams{}, err
	}
	c.in = inbox{ring: c.mem.ring(), unposted: recvSlots}
	c.out.inline = c.QP().Inline()
	h := hello{
		bigEndian: bigEndianHost, ours: true, credits: ourCredits,
		table: c.mem.entry(ringSize, tableSlots), first: c.mem.entry(0, halfSize),
	}
	return verbs.ConnParams{PrivateData: h.bytes(), Retry: fabric.Retries, RNRRetry: rnrForEver}, c.repost()
}

// Start implements fabric.Protocol. The ring's second half is then due to be
// advertised, which tells the acceptor that the dial has succeeded.
func (c *conn) Start(reply []byte) error {
	peer, err := parseHello(reply)
	if err == nil {
		c.ledger, c.up = newLedger(peer), true
	}
	return err
}

// Live implements fabric.Protocol. One of our diallers may have given up for
// another transport until its first message says otherwise. librdmacm sends
// nothing until its program uses the socket, so it can't be asked for one.
func (c *conn) Live(established bool) bool {
	c.up = c.up || established && !c.peer.ours
	return c.up
}

// Complete implements fabric.Protocol.
func (c *conn) Complete(done *verbs.Completion) error {
	if done.ID != recvID {
		c.out.completed(uint32(done.ID))
		return nil
	}
	c.in.unposted++
	if !done.HasImm {
		return violation("used a send where a write with immediate data belongs")
	}
	c.up = true
	return c.receive(message(done.Imm), done.Len, c.mem.table())
}

// Advance implements fabric.Protocol.
func (c *conn) Advance() error {
	if !c.up || c.peerClosed {
		return nil
	}
	if err := c.sendData(); err != nil {
		return err
	}
	if c.in.unposted >= repostBatch {
		if err := c.repost(); err != nil {
			return err
		}
	}
	return c.sendControl()
}

// CanGo implements fabric.Protocol.
func (c *conn) CanGo(s transport.Side) bool {
	if s == transport.In {
		return c.unread() > 0 || c.peerEnded
	}
	return c.peerClosed || len(c.space()) > 0
}

// Urgent implements fabric.Protocol.
func (c *conn) Urgent() bool { return c.out.held > 0 && !c.peerClosed }

// Delivered implements fabric.Protocol.
func (c *conn) Delivered() bool { return c.peerClosed || c.out.said == closed && c.out.inFlight() == 0 }

// Release implements fabric.Protocol.
func (c *conn) Release() (unread int) {
	c.spill()
	c.mem.close()
	return c.unread()
}

// CloseWrite implements transport.Stream.
func (c *conn) CloseWrite() error {
	c.Lock()
	defer c.Unlock()
	if c.Err() != nil && !c.peerClosed {
		return syscall.ENOTCONN
	}
	c.out.state = shut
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
	// A reset is a disconnect with no message. librdmacm would read that as the end
	// of the stream too, or in a blocking dialler never notice, so it gets the message.
	c.out.reset = c.peer.ours && (abort || c.unread() > c.in.lent)
	c.out.state = closed
	c.Linger()
}

// Tune implements transport.Stream. The ring has one size.
func (c *conn) Tune(t transport.Tuning) {
	c.Lock()
	defer c.Unlock()
	c.SetKeepAlive(t.KeepAliveIdle, t.KeepAliveLimit)
}

// Transport implements transport.Stream.
func (*conn) Transport() settings.Transport { return settings.Rsocket }

// Stalls implements transport.Stream. A connection has all its memory from the start.
func (c *conn) Stalls() (credit, memory uint64) {
	c.Lock()
	defer c.Unlock()
	return c.out.stalls, 0
}

// Package rsocket speaks the stream protocol of librdmacm's rsockets, as it is
// on InfiniBand and RoCE. Each end writes its bytes straight into buffers that
// the other has advertised, and says what it did in the write's immediate data.
package rsocket

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// ErrIWARP is why there is no such connection on an iWARP device.
var ErrIWARP = errors.New("the iWARP variant of the rsockets protocol is not supported")

// rnrForEver has the peer wait for our receives. librdmacm's listener copies the
// dialler's value, and depends on this one.
const rnrForEver = 7

// A Conn is one end of a connection. It implements the protocol interface of package
// rdma, which has the contract of each method. The zero Conn is a dialler's.
type Conn struct {
	// OursOnly makes a dial fail unless the listener is this library's.
	OursOnly bool

	ledger
	ep       *endpoint.Endpoint
	qp       provider.QP
	mem      memory
	acceptor bool
	started  bool // the handshake is over, so we may send
	in       inbox
	out      outbox
	gauges   *conntable.Gauges
}

// Accept returns the acceptor's end for a dialler's hello.
func Accept(hello []byte) (*Conn, error) {
	peer, err := parseHello(hello)
	return &Conn{ledger: newLedger(peer), acceptor: true}, err
}

func (c *Conn) Open(ctx context.Context, ep *endpoint.Endpoint) (params verbs.ConnParams, err error) {
	c.ep = ep
	if d := ep.Device(); d.IWARP() {
		return params, fmt.Errorf("%w: %s: %w", syscall.EPROTONOSUPPORT, d.Name(), ErrIWARP)
	}
	if err := c.mem.open(ctx, ep.Memory(), ep.Device()); err != nil {
		return params, err
	}
	if c.qp, err = ep.NewQP(ctx, c.mem.pd, verbs.QPConfig{SendDepth: sendSlots, RecvDepth: recvSlots}); err != nil {
		return params, err
	}
	c.in = inbox{ring: c.mem.ring(), unposted: recvSlots}
	c.out.inline = c.qp.Inline()
	h := hello{
		bigEndian: bigEndianHost, ours: true, credits: ourCredits,
		table: c.mem.entry(ringSize, tableSlots), first: c.mem.entry(0, halfSize),
	}
	return verbs.ConnParams{PrivateData: h.bytes(), Retry: endpoint.Retries, RNRRetry: rnrForEver}, c.repost()
}

// Established starts a dialler, whose next Advance advertises the second half of the
// ring. An acceptor waits for that message, since until then a dialler of ours may
// still fall back to TCP. It can't ask the same of librdmacm, which sends nothing
// until its program uses the socket.
func (c *Conn) Established(reply []byte) error {
	if c.acceptor {
		c.started = c.started || !c.peer.ours
		return nil
	}
	peer, err := parseHello(reply)
	if err == nil && c.OursOnly && !peer.ours {
		err = transport.ErrForeignListener
	}
	if err == nil {
		c.ledger, c.started = newLedger(peer), true
	}
	return err
}

func (c *Conn) Complete(done *verbs.Completion) error {
	if done.ID != recvID {
		c.out.completed(uint32(done.ID))
		return nil
	}
	c.in.unposted++
	if !done.HasImm {
		return violation("used a send where a write with immediate data belongs")
	}
	c.started = true
	before := c.received
	err := c.receive(message(done.Imm), done.Len, c.mem.table())
	c.gauges.AddArrived(int(c.received - before))
	return err
}

func (c *Conn) Advance() error {
	if !c.started || c.peerClosed {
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

func (c *Conn) Is(condition endpoint.Condition) bool {
	switch condition {
	case endpoint.Readable:
		return c.Unread() > 0 || c.peerEnded
	case endpoint.Writable:
		return c.peerClosed || len(c.space()) > 0
	case endpoint.Unsent:
		return c.out.buffered > 0 && !c.peerClosed
	case endpoint.Confirmed:
		return c.started
	case endpoint.Delivered:
		return c.peerClosed || c.out.announced == closed && c.out.inFlight() == 0
	}
	return false
}

func (c *Conn) Release() (unread int) {
	c.spill()
	c.gauges.Leave()
	return c.Unread()
}

func (c *Conn) Deregister() { c.mem.close() }

func (c *Conn) CloseWrite() error {
	if c.ep.Err() != nil && !c.peerClosed {
		return syscall.ENOTCONN
	}
	c.out.state = shut
	return nil
}

// Close makes a reset by disconnecting with no message. librdmacm would read that as
// the end of the stream too, or in a blocking dialler never notice, so it always gets
// the message.
func (c *Conn) Close(reset bool) { c.out.state, c.out.reset = closed, reset && c.peer.ours }

// MemoryStalls is 0, since a connection has all its memory from the start.
func (c *Conn) MemoryStalls() uint64 { return 0 }

package rdma

import (
	"context"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// sendTimeout bounds the wait for credit to send a message.
const sendTimeout = time.Second

// A channel is a stream whose calls wait. It implements transport.Channel and transport.EarlyChannel.
type channel struct {
	*stream
	port uint16 // that the request has announced
	// If it has announced one, the acceptor's first message goes in the reply and not in the stream.
	reply  chan<- []byte // takes that message, on the acceptor
	answer []byte        // what is unread of it, on the dialler
}

func (c *channel) AnnouncedPort() uint16 { return c.port }

func (*channel) Vouched() bool { return false }

func (c *channel) Send(p []byte) error {
	if c.reply != nil {
		c.reply <- p
		c.reply = nil
		return nil
	}
	n, err := c.Write(p)
	if n == len(p) {
		return nil
	} else if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), sendTimeout)
	defer cancel()
	return c.transfer(ctx, transport.Out, p[n:], c.Write)
}

func (c *channel) Receive(ctx context.Context, p []byte) error {
	n := copy(p, c.answer)
	if c.answer = c.answer[n:]; n == len(p) {
		return nil
	}
	return c.transfer(ctx, transport.In, p[n:], c.Read)
}

func (c *channel) transfer(ctx context.Context, side transport.Side, p []byte, try func([]byte) (int, error)) error {
	for waited := false; ; waited = true {
		n, err := try(p)
		switch p = p[n:]; {
		case len(p) == 0:
			return nil
		case err != nil:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case !waited:
			defer context.AfterFunc(ctx, func() { c.Wake(side) })()
		}
		c.Wait(side)
	}
}

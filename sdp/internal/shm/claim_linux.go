package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// admissionWait is how long a dial that could use TCP waits for room at a listener that requires
// the proof. That listener may have been stopped, and then only TCP would take the connection.
const admissionWait = time.Second

var (
	errProofsFull    = transport.NewError(transport.NoAnswer, "the shared-memory listener has too many proofs waiting")
	errNotAdmitted   = transport.NewError(transport.Refused, "the shared-memory listener has closed, or its backlog has stayed full")
	errOtherListener = fmt.Errorf("%w: the one that did the proof has gone", errNoListener)
)

// A claim is a dial that needs no proof, or no new one. Its socket is connected.
type claim struct{ dial }

// Claim implements transport.Claimer. It never waits for the listener's answer.
func (driver Driver) Claim(ctx context.Context, config transport.DialConfig) (transport.Claim, error) {
	d, err := driver.find(ctx, config)
	if err != nil {
		return nil, err
	}
	c := &claim{d} // A dial that finds no listener allocates nothing.
	if config.Verify == settings.VerifyOff {
		if err := c.openSocket(ctx); !errors.Is(err, transport.ErrProofRequired) {
			return c.orError(err)
		}
	}
	if config.Verify == settings.VerifyRequire || config.Hooked {
		return c.startProof(nil)
	}
	key := proofKey{c.hello.src.Addr(), c.hello.dst, c.hello.zone, c.wildcard}
	for {
		kept, first := proofs.find(ctx, key)
		if kept == nil {
			return c.startProof(first)
		}
		// This is at least the second dial of late, so there may well be more.
		c.proved, c.hello.features = &kept.by, featureReuse
		if err := c.openSocket(ctx); !errors.Is(err, errNoListener) && !errors.Is(err, errSquatter) {
			return c.orError(err)
		}
		c.hello.features = 0
		proofs.drop(kept) // The listener has gone, and any successor must prove itself.
	}
}

func (c *claim) orError(err error) (transport.Claim, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (*claim) Channel() transport.Channel { return nil }

func (c *claim) Connect(ctx context.Context) (transport.Stream, error) { return c.finish(ctx) }

func (c *claim) Cancel() { closeSafely(c.fd, nil) }

// A provingClaim is a dial that has a channel to the listener's proof socket. It is its own
// transport.Channel, which takes the listener's greeting ahead of the proof's first message.
type provingClaim struct {
	*channel
	dial     *dial
	listener identity
	result   *proof // where to keep the result, or nil

	unread []byte // the part of answer that has yet to come
	answer [greetingSize]byte
}

// startProof asks the listener for a proof, whose result goes to result unless that is nil.
func (d *dial) startProof(result *proof) (transport.Claim, error) {
	c := &provingClaim{dial: d, result: result}
	c.unread = c.answer[:]
	if err := c.request(); err != nil {
		proofs.drop(result)
		return nil, err
	}
	return c, nil
}

func (c *provingClaim) request() error {
	d, h := c.dial, c.dial.hello
	if h.src.Port() != 0 {
		// There is no point in a proof for a port that Connect would refuse.
		if err := checkPortFree(h.src, h.zone); err != nil {
			return err
		}
	}
	fd, err := newSocket()
	if err != nil {
		return err
	}
	if c.listener.cred, err = d.connectProof(fd); err != nil {
		closeSafely(fd, nil)
		return err
	}
	if c.channel, err = newChannel(fd); err != nil {
		return err
	}
	c.local, c.remote = withZone(fd, h.src, h.zone), withZone(fd, h.dst, h.zone)
	h.version, h.src = version2, netip.AddrPortFrom(h.src.Addr(), firstUnprivilegedPort)
	message := h.encode()
	if err := c.Send(message[:]); err != nil {
		c.close()
		return fmt.Errorf("%w: %w", errNoListener, err)
	}
	return nil
}

// connectProof connects to the proof socket, and checks its owner.
func (d *dial) connectProof(fd int) (unix.Ucred, error) {
	switch errno := connect(fd, proofName(d.appendName(nil, version2))); errno {
	case 0:
		return d.checkListener(fd)
	case unix.EAGAIN:
		return unix.Ucred{}, errProofsFull
	case unix.ECONNREFUSED:
	default:
		return unix.Ucred{}, connectError(errno)
	}
	// The advert may also be a squatter's, or that of a listener that has just closed.
	errno := connect(fd, d.appendName(nil, version1))
	if errno == 0 {
		if _, err := d.checkListener(fd); err != nil {
			return unix.Ucred{}, err
		}
	} else if errno != unix.EAGAIN {
		return unix.Ucred{}, connectError(errno)
	}
	return unix.Ucred{}, transport.ErrOldListener
}

func (c *provingClaim) Channel() transport.Channel { return c }

func (c *provingClaim) Receive(ctx context.Context, p []byte) error {
	g, err := c.greeting(ctx)
	if err != nil {
		return err
	}
	c.required = g.flags&proofRequired != 0
	return c.channel.Receive(ctx, p)
}

// greeting returns the listener's greeting, and waits for it if need be.
func (c *provingClaim) greeting(ctx context.Context) (greeting, error) {
	if len(c.unread) > 0 {
		n, err := c.receive(ctx, c.unread)
		if c.unread = c.unread[n:]; err != nil {
			return greeting{}, err
		}
	}
	return parseGreeting(c.answer[:])
}

func (c *provingClaim) Cancel() {
	proofs.drop(c.result)
	c.close()
}

func (c *provingClaim) Connect(ctx context.Context) (transport.Stream, error) {
	g, err := c.greeting(ctx)
	if err != nil {
		c.Cancel()
		return nil, err
	}
	c.listener.instance = g.instance
	if g.flags&(proofRequired|portShared) == 0 {
		proofs.keep(c.result, c.listener)
	} else {
		proofs.forgo(c.result)
	}
	if g.flags&proofRequired != 0 {
		err = c.takeSocket(ctx)
	} else {
		c.close()
		c.dial.proved = &c.listener
		err = c.dial.openSocket(ctx)
	}
	if err != nil {
		return nil, err
	}
	return c.dial.finish(ctx)
}

// takeSocket waits until the listener has room, and makes the channel's socket the dial's.
func (c *provingClaim) takeSocket(ctx context.Context) (err error) {
	d := c.dial
	wait := ctx
	if d.canFallBack {
		var cancel context.CancelFunc
		wait, cancel = context.WithTimeout(ctx, admissionWait)
		defer cancel()
	}
	var admitted [1]byte
	if err = c.channel.Receive(wait, admitted[:]); err == nil {
		d.hello.version = version2
		err = bindPair(c.fd, &d.hello) // The proof's own TCP socket has shown that a chosen port is free.
	} else if ctx.Err() == nil {
		err = errNotAdmitted
	}
	if err != nil {
		c.close()
		return err
	}
	d.fd, err = c.detach()
	return err
}

package fabric

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/verbs"
)

// A Factory makes the protocol of a new link.
type Factory func(l *Link) Protocol

const (
	// Retries and ackTimeout (0.54 s) make a busy connection fail about 4 s
	// after its link is cut. Soft-RoCE would take 7 retries to mean for ever.
	Retries    = 6
	ackTimeout = 17
)

// checkDevice refuses the device that the route gave unless it is allowed.
func checkDevice(d provider.Device, allowed []string) error {
	if d == nil {
		return fmt.Errorf("%w: %w serves the address", syscall.ENODEV, verbs.ErrNoDevice)
	}
	if len(allowed) == 0 || slices.ContainsFunc(allowed, func(name string) bool { return strings.EqualFold(name, d.Name()) }) {
		return nil
	}
	return fmt.Errorf("%w: %w: the route gives %s, and SDP_DEVICE or Devices allows only %s",
		syscall.ENODEV, ErrWrongDevice, d.Name(), strings.Join(allowed, ", "))
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// open readies a link whose id has its device, and returns our handshake.
func (l *Link) open(ctx context.Context, factory Factory) (verbs.ConnParams, error) {
	var dev *device
	err := l.f.slowly(ctx, func() (err error) {
		dev, err = l.f.useDevice(l.id.Device())
		return err
	})
	if err != nil {
		return verbs.ConnParams{}, err
	}
	l.Lock()
	l.dev = dev
	l.protocol = factory(l)
	l.local, l.remote = unmap(l.id.LocalAddr()), unmap(l.id.RemoteAddr())
	l.Unlock()
	if err := dev.enlist(l); err != nil {
		return verbs.ConnParams{}, err
	}
	return l.protocol.Open(ctx)
}

func (f *Fabric) slowly(ctx context.Context, do func() error) error {
	select {
	case f.slow <- struct{}{}:
		defer func() { <-f.slow }()
		return do()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// NewQP makes the link's queues, in pd or if that is nil in the device's
// shared domain. It is for Protocol.Open.
func (l *Link) NewQP(ctx context.Context, pd provider.PD, config verbs.QPConfig) error {
	if pd == nil {
		pd = l.dev.pd
	}
	create := func() (err error) {
		if l.cq == nil {
			cq, err := l.worker.channel.NewCQ(config.SendDepth+config.RecvDepth, l.worker.vector, l.tag)
			if err != nil {
				return err
			}
			l.cq = cq
		}
		qp, err := l.id.NewQP(pd, l.cq, config)
		if err == nil {
			l.qp = qp
		}
		return err
	}
	// Cards pin their queues, so this too can run into the locked-memory limit.
	return l.Reclaim(ctx, func() error { return l.f.slowly(ctx, create) })
}

// onEvent takes the connection manager's events.
func (l *Link) onEvent(event provider.Event) {
	l.Lock()
	defer l.Unlock()
	if l.err != nil {
		if event.Type == verbs.EventEstablished && l.running && l.holds > 0 {
			_ = l.id.Disconnect() // the first was too early to reach the peer, and a loan keeps the id
		}
		return
	}
	switch event.Type {
	case verbs.EventAddrResolved, verbs.EventRouteResolved:
		nudge(l.step)
	case verbs.EventEstablished:
		l.established = true
		stop(l.notice)
		if !l.running {
			// Committing here leaves no gap in which the peer's last words
			// could be taken for a failed dial.
			if err := l.protocol.Start(event.PrivateData); err != nil {
				l.Fail(err)
				return
			}
			l.running = true
			nudge(l.step)
		}
		l.Advance()
		l.arm()
	case verbs.EventDeviceRemoval:
		name := "of the connection"
		if l.dev != nil {
			name = l.dev.name
		}
		l.Fail(removedError(name))
	default:
		if l.running && event.Type == verbs.EventRejected {
			// A peer that closes before it hears the end of the handshake sends this.
			event.Type = verbs.EventDisconnected
		}
		if err := eventError(event); err != nil {
			l.Fail(err)
		}
	}
}

// notifyLater is for data that comes ahead of Established. The connection works
// meanwhile, and the kernel is told only once its own retries have failed too.
// Telling it is a last resort: if either end disconnects before it has acted,
// Linux 6.12 never cancels its reply, and destroying the id blocks.
func (l *Link) notifyLater() {
	if l.established || l.err != nil || l.notice != nil {
		return
	}
	l.notice = realtime.AfterFunc(l.f.config.HandshakeTimeout, func() {
		l.Lock()
		defer l.Unlock()
		if !l.established && l.err == nil {
			_ = l.id.Notify() // fails if Established is on its way after all
		}
	})
}

func (l *Link) onAsync(kind verbs.AsyncType) {
	l.Lock()
	defer l.Unlock()
	switch kind {
	case verbs.AsyncCommEstablished:
		l.notifyLater()
	case verbs.AsyncQPAccessError, verbs.AsyncQPRequestError:
		l.Fail(fmt.Errorf("%w: the peer made a request that the queue pair forbids", syscall.EPROTO))
	case verbs.AsyncCQError, verbs.AsyncQPFatal:
		l.Fail(fmt.Errorf("%w: the device reports that the queue pair has failed", syscall.ECONNABORTED))
	}
}

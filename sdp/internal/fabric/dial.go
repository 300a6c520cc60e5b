package fabric

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

const resolveTimeout = 5 * time.Second

// A Route says where and how to dial.
type Route struct {
	Local, Remote netip.AddrPort // Local may be zero
	Devices       []string       // those allowed; none means all
	// Patience is set if the dial can fall back to TCP. It returns how long to wait
	// for each answer from the network, and is asked again when that time is up, in case it has grown.
	Patience func() time.Duration
}

// Dial connects with the protocol that factory makes. If it fails, the
// listener's program has seen nothing.
func (f *Fabric) Dial(ctx context.Context, route Route, factory Factory) (transport.Stream, error) {
	s, err := f.dialOnce(ctx, route, factory)
	if reject := (*RejectError)(nil); errors.As(err, &reject) && reject.status == rejectStale {
		// The peer remembered an old queue pair of the same number, and has now forgotten it.
		return f.dialOnce(ctx, route, factory)
	}
	return s, err
}

func (f *Fabric) dialOnce(ctx context.Context, route Route, factory Factory) (transport.Stream, error) {
	l := f.newLink()
	id, err := f.newID(l.onEvent)
	if err != nil {
		return nil, err
	}
	l.id = id
	err = l.connect(ctx, route, factory)

	l.Lock()
	defer l.Unlock()
	defer l.Drop()
	if l.running {
		return l.protocol, nil
	}
	l.Fail(err)
	return nil, err
}

func (l *Link) connect(ctx context.Context, route Route, factory Factory) error {
	if l.f.config.HasTOS {
		if err := l.id.SetTOS(l.f.config.TOS); err != nil {
			return fmt.Errorf("setting SDP_TOS: %w", err)
		}
	}
	if err := l.resolveAddr(route); err != nil {
		return routeError(err)
	}
	if err := l.await(ctx, route); err != nil {
		return err
	}
	if err := checkDevice(l.id.Device(), route.Devices); err != nil {
		return err
	}
	iwarp := l.id.Device().IWARP()
	if iwarp && route.Patience != nil && len(route.Devices) == 0 {
		return fmt.Errorf("%w: %s is iWARP, whose requests a plain TCP server would take for a client's bytes; "+
			"name it in SDP_DEVICE to use it", ErrWrongDevice, l.id.Device().Name())
	}
	_ = l.id.SetAckTimeout(ackTimeout) // old kernels and iWARP keep their own
	if err := l.id.ResolveRoute(resolveTimeout); err != nil {
		return routeError(err)
	}
	if err := l.await(ctx, route); err != nil {
		return err
	}
	params, err := l.open(ctx, factory)
	if err != nil {
		return err
	}
	// The lock also orders what Open wrote before what the answer's handler reads.
	l.Lock()
	if err = l.err; err == nil && iwarp {
		l.Hold()
		go l.connectAside(params)
	}
	l.Unlock()
	if err == nil && !iwarp {
		err = l.f.slowly(ctx, func() error { return l.id.Connect(params) })
	}
	if err != nil {
		return err
	}
	return l.await(ctx, route)
}

// connectAside is for software iWARP, which blocks for a whole TCP connect and
// can't be cancelled. The dial and other connections must not wait for that.
func (l *Link) connectAside(params verbs.ConnParams) {
	err := l.id.Connect(params)
	l.Lock()
	defer l.Unlock()
	defer l.Drop()
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = &RejectError{status: -int(syscall.ECONNREFUSED)}
	}
	if err != nil {
		l.Fail(err)
	}
}

// await waits for the answer to the step just taken.
func (l *Link) await(ctx context.Context, route Route) error {
	start := time.Now()
	for {
		var impatient <-chan time.Time
		if route.Patience != nil {
			left := route.Patience() - time.Since(start)
			if left <= 0 && len(l.step) == 0 {
				return fmt.Errorf("%w: %w", syscall.ETIMEDOUT, ErrSilent)
			}
			impatient = time.After(left)
		}
		select {
		case <-l.step:
			return nil
		case <-l.down:
			return l.err
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), ErrSilent)
		case <-impatient:
		}
	}
}

package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

const (
	// resolveTimeout bounds the search for an address or a route. It outlasts the
	// three seconds for which Linux tries ARP.
	resolveTimeout = 5 * time.Second
	// openAllowance is how much of the search for a process's first address does not count as
	// waiting for the peer. librdmacm opens the device before it reports that address.
	openAllowance = time.Second
	// routeCalls bounds the threads that can be stuck in resolveRoute. More would gain
	// nothing: without ibacm the call returns at once, and with it the calls take turns.
	routeCalls = 4
)

// ackTimeout returns the exponent of the time after which a device sends a packet again, which
// is 4.096 us x 2^exponent. The device then keeps trying for 3.8 s, or for stall if that is longer.
func ackTimeout(stall time.Duration) (exponent uint8) {
	for exponent = 17; (1+endpoint.Retries)*4096*time.Nanosecond<<exponent < stall; {
		exponent++
	}
	return exponent
}

// A Route says where and how to dial.
type Route struct {
	Local, Remote netip.AddrPort // Local's address and its port may each be zero
	Devices       []string       // those allowed; none means all
	Stall         time.Duration  // as in transport.Config
	// Timeout is set if the dial can fall back to TCP. It returns how long to wait for
	// the network in all, and is asked again when that time is up, in case it has grown.
	Timeout func() time.Duration
	// Waited, if set, is how much of that time has gone, and Dial adds to it. The time that
	// our own libraries and device take is left out.
	Waited *time.Duration
	// Again says that an earlier attempt may still hold Local's port, for a moment.
	Again bool
	// MaxMTU is the largest path MTU to use, in bytes. 0 means no limit.
	MaxMTU int
	// OnLowerMTU, if set, hears of each smaller path MTU that the listener asks for.
	OnLowerMTU func(mtu int)
}

// Dial connects a Conn that it gets from newConn. If it fails, the listener's program
// has seen nothing.
func (m *Manager) Dial(ctx context.Context, route Route, newConn func() Conn) (Conn, error) {
	if route.Waited == nil {
		route.Waited = new(time.Duration)
	}
	dial := m.dialPastStale
	if route.Again {
		dial = m.redial
	}
	conn, err := dial(ctx, route, newConn)
	for route.lowerMTU(err) {
		conn, err = m.redial(ctx, route, newConn)
	}
	return conn, err
}

func (m *Manager) dialPastStale(ctx context.Context, route Route, newConn func() Conn) (Conn, error) {
	conn, err := m.dialFromFreePort(ctx, route, newConn)
	if reject, ok := errors.AsType[*RejectError](err); ok && reject.status == statusStale {
		// The peer remembered an old queue pair of the same number, and has now forgotten it.
		return m.dialFromFreePort(ctx, route, newConn)
	}
	return conn, err
}

// A dialer is one attempt to connect. An id that has failed can't be used again.
type dialer struct {
	Route
	m        *Manager
	id       provider.ID
	ep       *endpoint.Endpoint
	resolved chan struct{} // gets a value when the address is resolved, and one for the route
	accepted atomic.Bool   // for onEvent, which any of the manager's channels may call
	done     chan struct{} // closed when the handshake has ended, with this result
	result   error
}

func (m *Manager) dialOnce(ctx context.Context, route Route, conn Conn) (Conn, error) {
	id, err := m.newID()
	if err != nil {
		return nil, err
	}
	d := &dialer{Route: route, m: m, id: id, resolved: make(chan struct{}, 2), done: make(chan struct{})}
	d.ep = m.endpoints.New(id, func(result error) {
		d.result = result
		close(d.done)
	})
	m.setHandler(id, d.onEvent)
	if err = d.resolve(ctx); err == nil {
		err = d.connect(ctx, conn)
	}
	// The endpoint has the last word, since the reply may have come just as we gave up.
	// By then it has sent the message that lets the listener's program see the connection.
	d.ep.EndSetup(err)
	if <-d.done; d.result != nil {
		return nil, cmp.Or(err, d.result)
	}
	return conn, nil
}

func (d *dialer) onEvent(event provider.Event) {
	if event.Type == verbs.EventAddrResolved || event.Type == verbs.EventRouteResolved {
		d.resolved <- struct{}{}
	}
	if deliver(d.ep, event, d.accepted.Load()); event.Type == verbs.EventEstablished {
		d.accepted.Store(true)
	}
}

// resolve finds the device and the route to the peer.
func (d *dialer) resolve(ctx context.Context) error {
	if d.m.config.HasTOS {
		if err := d.id.SetTOS(d.m.config.TOS); err != nil {
			return fmt.Errorf("setting SDP_TOS: %w", err)
		}
	}
	allowance := openAllowance
	if d.m.deviceOpened.Load() {
		allowance = 0
	}
	if err := d.resolveAddr(); err != nil {
		return routeError(err)
	}
	if err := d.awaitAfter(ctx, allowance); err != nil {
		return err
	}
	d.m.deviceOpened.Store(true)
	device := d.id.Device()
	if err := checkDevice(device, d.Devices); err != nil {
		return err
	}
	if device.IWARP() && d.Timeout != nil && len(d.Devices) == 0 {
		return fmt.Errorf("%w: %s is iWARP, whose requests a plain TCP server would take for a client's bytes; "+
			"name it in SDP_DEVICE to use it", ErrWrongDevice, device.Name())
	}
	_ = d.id.SetAckTimeout(ackTimeout(d.Stall)) // old kernels and iWARP keep their own
	if d.MaxMTU != 0 && d.MaxMTU < provider.MaxMTU && !device.IWARP() {
		return d.resolveLimitedRoute(ctx)
	}
	d.ep.Lock()
	if d.ep.Err() == nil {
		d.ep.Hold()
		go d.resolveRoute(d.id)
	}
	d.ep.Unlock()
	return d.await(ctx)
}

// resolveRoute runs in a goroutine of its own, with a hold that keeps the endpoint's id open.
// Where ibacm runs, librdmacm waits for that daemon with no timeout, which the dial must not.
func (d *dialer) resolveRoute(id provider.ID) {
	var err error
	select {
	case d.m.routing <- struct{}{}:
		if err = id.ResolveRoute(resolveTimeout); err != nil {
			err = routeError(err)
		}
		<-d.m.routing
	case <-d.done:
	}
	d.ep.EndSetup(err)
}

// connect opens conn, sends the request and waits for the reply.
func (d *dialer) connect(ctx context.Context, conn Conn) error {
	d.m.moveAside(d.id)
	params, err := conn.Open(ctx, d.ep)
	if err != nil {
		return err
	}
	iwarp := d.id.Device().IWARP()
	// The lock also orders what Open wrote before what the handler of the reply reads.
	d.ep.Lock()
	if err = d.ep.Err(); err == nil && iwarp {
		d.ep.Hold()
		go d.connectIWARP(params)
	}
	d.ep.Unlock()
	if err == nil && !iwarp {
		err = d.m.endpoints.Throttle(ctx, func() error { return d.id.Connect(params) })
	}
	if err != nil {
		return err
	}
	return d.await(ctx)
}

// connectIWARP runs in a goroutine of its own, with a hold that keeps the id open.
// Software iWARP blocks for a whole TCP connect and can't be cancelled, and neither
// the dial nor other connections must wait for that.
func (d *dialer) connectIWARP(params verbs.ConnParams) {
	err := d.id.Connect(params)
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = &RejectError{status: -int(syscall.ECONNREFUSED)}
	} else if portTaken(err) {
		err = fmt.Errorf("%w: %w", err, errSourcePortIsTCPs)
	}
	d.ep.EndSetup(err)
}

// await waits for the answer to the step just taken.
func (d *dialer) await(ctx context.Context) error { return d.awaitAfter(ctx, 0) }

// awaitAfter is await for a step whose first part, of up to the given length, is our own work.
func (d *dialer) awaitAfter(ctx context.Context, allowance time.Duration) error {
	start := time.Now().Add(allowance)
	defer func() { *d.Waited += max(time.Since(start), 0) }()
	for {
		var timeout <-chan time.Time
		if d.Timeout != nil {
			left := d.Timeout() - *d.Waited - time.Since(start)
			if left <= 0 && len(d.resolved) == 0 {
				return fmt.Errorf("%w: %w", syscall.ETIMEDOUT, ErrSilent)
			}
			timeout = time.After(left)
		}
		select {
		case <-d.resolved:
			return nil
		case <-d.done:
			return d.result
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), ErrSilent)
		case <-timeout:
		}
	}
}

package sdp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/backlog"
	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// An absence is the finding that this host has no RDMA. Dials that can fall back
// trust it for a second, so that they needn't each look.
type absence struct {
	err   error
	found time.Time
}

// The pauses between the tries of a dial that finds an RDMA listener's backlog full.
const (
	firstBacklogPause   = 10 * time.Millisecond
	longestBacklogPause = time.Second
)

var errSettled = errors.New("the dial was settled without TCP")

// dialAddr connects to one address, which text spells, on the best transport.
func (d *dialing) dialAddr(ctx context.Context, remote netip.AddrPort, text string) (net.Conn, error) {
	var fast net.Conn
	var why error
	settled := func() bool {
		realtime.DoContext(ctx, func(ctx context.Context) {
			quick := d.allowed.has(TCP)
			if fast, why = d.dialFast(ctx, remote, quick); outOfDescriptors(why) {
				shm.DropSpare()
				fast, why = d.dialFast(ctx, remote, false)
			}
		})
		return why == nil || !d.allowed.has(TCP) || outOfDescriptors(why) || ctx.Err() != nil
	}

	var c net.Conn
	err := errSettled
	if plain := d.plain; plain.Control != nil || plain.ControlContext != nil {
		// Programs use Control to forbid addresses, so it comes first, and once.
		plain.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) (err error) {
			if d.plain.ControlContext != nil {
				err = d.plain.ControlContext(ctx, network, address, raw)
			} else {
				err = d.plain.Control(network, address, raw)
			}
			if err == nil && settled() {
				err = errSettled
			}
			return err
		}
		c, err = plain.DialContext(ctx, d.network, text)
	} else if !settled() {
		c, err = plain.DialContext(ctx, d.network, text)
		if outOfDescriptors(err) {
			shm.DropSpare()
			c, err = plain.DialContext(ctx, d.network, text)
		}
	}

	switch {
	case err == nil:
		d.fellBack(remote, why)
		return c, nil
	case !errors.Is(err, errSettled):
		return nil, err
	case why == nil:
		return fast, nil
	}
	return nil, &net.OpError{
		Op: "dial", Net: d.network, Source: d.plain.LocalAddr, Addr: net.TCPAddrFromAddrPort(remote),
		Err: dialFailure(ctx, why),
	}
}

func (d *dialing) fellBack(remote netip.AddrPort, why error) {
	reason := fallbackReason(why)
	d.counters.dialed[TCP].Add(1)
	d.counters.fellBack(reason)
	if d.log.enabled(slog.LevelInfo) {
		d.log.log(slog.LevelInfo, "sdp: fell back to TCP",
			slog.String("peer", remote.String()), slog.String("reason", reason), slog.Any("error", why))
	}
}

// dialFast tries the transports other than TCP. If none works, it returns the
// error that says most. It must be called outside any synctest bubble.
func (d *dialing) dialFast(ctx context.Context, remote netip.AddrPort, quick bool) (net.Conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if deadline, ok := ctx.Deadline(); ok && d.allowed.has(TCP) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2) // the rest is TCP's
		defer cancel()
	}
	var s transport.Stream
	t, err := SharedMemory, errors.ErrUnsupported
	switch {
	case !d.allowed.has(SharedMemory):
	case quick:
		s, err = shm.DialQuickly(ctx, d.local, remote)
	default:
		s, err = shm.Dial(ctx, d.local, remote)
	}
	if err != nil && d.allowed.hasFabric() && !outOfDescriptors(err) && ctx.Err() == nil {
		local := remote.Addr().IsUnspecified() || remote.Addr().IsLoopback() && d.rdma().IsLoopback(remote.Addr())
		if !local || !d.allowed.has(SharedMemory) {
			s, t, err = d.dialFabric(ctx, remote)
		}
	}
	if err != nil {
		return nil, err
	}
	d.counters.dialed[t].Add(1)
	if d.log.enabled(slog.LevelDebug) {
		d.log.log(slog.LevelDebug, "sdp: connected", slog.String("peer", remote.String()), slog.String("transport", t.String()))
	}
	return d.newConn(s, t, d.network, newOptions(d.plain.KeepAlive, d.plain.KeepAliveConfig), endsOf(s), nil), nil
}

// dialFabric tries RDMA, and keeps track of the hosts that it can't reach.
func (d *dialing) dialFabric(ctx context.Context, remote netip.AddrPort) (transport.Stream, Transport, error) {
	f, host, start := d.rdma(), remote.Addr(), time.Now()
	route := fabric.Route{Local: d.fabricSource(host), Remote: remote, Devices: d.devices}
	if d.allowed.has(TCP) {
		if a := d.absence.Load(); a != nil && start.Sub(a.found) < time.Second {
			return nil, 0, a.err
		}
		if d.hosts.Skip(remote) {
			return nil, 0, fabric.ErrSilent
		}
		route.Patience = func() time.Duration { return d.hosts.Patience(host) }
	}

	s, t, err := d.dialOrWait(ctx, f, route)
	switch {
	case err == nil || rejection(err) != nil:
		d.hosts.Answered(host)
	case errors.Is(err, fabric.ErrUnavailable) && !outOfDescriptors(err):
		d.absence.Store(&absence{err, time.Now()})
	case errors.Is(err, fabric.ErrSilent) && !errors.Is(err, context.Canceled) && d.allowed.has(TCP):
		from, devices := netip.AddrPortFrom(route.Local.Addr(), 0), d.devices
		d.hosts.Silent(remote, start, func(ctx context.Context, port uint16) error {
			return rdma.Probe(ctx, f, fabric.Route{Local: from, Remote: netip.AddrPortFrom(host, port), Devices: devices})
		})
	}
	return s, t, err
}

// fabricSource returns the local address in the family of the peer's, or none.
func (d *dialing) fabricSource(peer netip.Addr) netip.AddrPort {
	switch a := d.local.Addr(); {
	case a.IsValid() && !a.IsUnspecified():
		return d.local
	case d.local.Port() == 0:
		return netip.AddrPort{}
	case peer.Is4():
		return netip.AddrPortFrom(netip.IPv4Unspecified(), d.local.Port())
	}
	return netip.AddrPortFrom(netip.IPv6Unspecified(), d.local.Port())
}

// dialOrWait waits for room if the backlog is full, as a TCP dial does, unless
// the dial can go on to TCP.
func (d *dialing) dialOrWait(ctx context.Context, f *fabric.Fabric, route fabric.Route) (s transport.Stream, t Transport, err error) {
	if d.allowed.has(TCP) {
		return d.dialProtocols(ctx, f, route)
	}
	// Both protocols share the listener's one backlog.
	key := backlog.Key{Transport: RDMA.String(), Addr: route.Remote, From: route.Local.Addr()}
	try := func() (done bool) {
		if s, t, err = d.dialProtocols(ctx, f, route); unanswered(err) {
			backlog.Dismiss(key) // or each would wait out the silence in turn
		}
		reject := rejection(err)
		return reject == nil || reject.Reason != sdpwire.BacklogFull
	}
	// Each try makes a queue pair, so a dial that finds others waiting joins them without one.
	if !backlog.Hurry(key) && try() {
		return s, t, err
	}
	if ended := backlog.Wait(ctx, key, firstBacklogPause, longestBacklogPause, try); ended != nil {
		return nil, t, fmt.Errorf("%w: %s", ended, (&fabric.RejectError{Reason: sdpwire.BacklogFull}).Error())
	}
	return s, t, err
}

func (d *dialing) dialProtocols(ctx context.Context, f *fabric.Fabric, route fabric.Route) (transport.Stream, Transport, error) {
	t := RDMA
	if !d.allowed.has(RDMA) {
		t = Rsocket
	}
	s, err := protocols[t](ctx, f, route)
	if reject := rejection(err); reject == nil || !reject.Foreign || t != RDMA || !d.allowed.has(Rsocket) {
		return s, t, err
	}
	s, second := protocols[Rsocket](ctx, f, route)
	if errors.Is(second, rsocket.ErrIWARP) {
		return nil, Rsocket, err // the refusal is the news
	}
	return s, Rsocket, second
}

// unanswered reports whether the kernel gave up waiting for the peer, be it for
// its link-layer address or for its answer to a request.
func unanswered(err error) bool {
	return errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH)
}

func rejection(err error) *fabric.RejectError {
	reject, _ := errors.AsType[*fabric.RejectError](err)
	return reject
}

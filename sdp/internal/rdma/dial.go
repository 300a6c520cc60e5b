package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/backlog"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A dial that finds the backlog full tries again after pauses that double. The first is
// about what a try costs, and the longest is TCP's first retransmission timeout.
const (
	firstBacklogPause   = 10 * time.Millisecond
	longestBacklogPause = time.Second
)

// Dial implements transport.Dialer.
func (d *Driver) Dial(ctx context.Context, config transport.DialConfig) (transport.Stream, error) {
	if d.isLoopback(config.Remote.Addr()) {
		return nil, cm.ErrLoopback
	}
	return d.dial(ctx, config, func(m *cm.Manager, route cm.Route) (transport.Stream, error) {
		return dialProtocols(ctx, m, route, config)
	})
}

func (d *Driver) isLoopback(remote netip.Addr) bool {
	return remote.IsUnspecified() || d.config.Host.IsLoopback(remote)
}

// A connectFunc makes one try at a connection.
type connectFunc func(m *cm.Manager, route cm.Route) (transport.Stream, error)

// dial calls connect with the route that suits the host, and records the host's answer.
func (d *Driver) dial(ctx context.Context, config transport.DialConfig, connect connectFunc) (s transport.Stream, err error) {
	remote, table := config.Remote, d.config.Peers
	m, err := d.use()
	if err != nil {
		return nil, err
	}
	host := hostKey(remote.Addr())
	route := cm.Route{Local: config.Local, Remote: remote, Devices: config.Devices, Stall: config.Stall, Waited: new(time.Duration)}
	if route.Local.Addr().IsUnspecified() {
		route.Local = netip.AddrPortFrom(netip.Addr{}, route.Local.Port()) // it may be of the other family
	}
	route.MaxMTU, route.OnLowerMTU = table.MTU(host), func(mtu int) { table.LimitMTU(host, mtu) }
	if config.CanFallBack() {
		s, err = d.dialOrGiveUp(ctx, m, route, config.Wait, connect)
	} else {
		s, err = dialOrWait(ctx, m, route, connect)
	}

	switch reject := rejection(err); {
	case err == nil:
		table.Accepted(host, *route.Waited)
	case transport.ReasonOf(err) == transport.Unproven:
		table.Answered(host)
	case reject != nil && reject.Reason == cm.ProofRequired:
		table.Answered(host)
		err = transport.ErrProofRequired
	case reject != nil:
		table.Answered(host)
		err = &transport.Error{Reason: rejectReason(reject), Err: err}
	case errors.Is(err, verbs.ErrNoDevice) && !errors.Is(err, cm.ErrUnavailable):
		err = &transport.Error{Reason: transport.NoRoute, Err: err}
	}
	return s, err
}

func rejectReason(reject *cm.RejectError) transport.Reason {
	switch reject.Reason {
	case 0:
		return transport.NoListener
	case cm.NoMemory:
		return transport.NoMemory
	}
	return transport.Refused
}

// dialOrWait waits for room if the backlog is full, as a TCP dial does.
func dialOrWait(ctx context.Context, m *cm.Manager, route cm.Route, connect connectFunc) (s transport.Stream, err error) {
	// Both protocols share the listener's one backlog.
	key := backlog.Key{Transport: settings.RDMA, Addr: route.Remote, From: route.Local.Addr()}
	try := func() (done bool) {
		s, err = connect(m, route)
		// These are how the kernel gives up on the peer's link-layer address, or on its answer.
		if errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH) {
			backlog.Release(key) // or each would wait out the silence in turn
		}
		reject := rejection(err)
		return reject == nil || reject.Reason != cm.BacklogFull
	}
	// Each try makes a queue pair, so a dial that finds others waiting joins them without one.
	if !backlog.RetrySoon(key) && try() {
		return s, err
	}
	if ended := backlog.Wait(ctx, key, firstBacklogPause, longestBacklogPause, try); ended != nil {
		return nil, fmt.Errorf("%w: %s", ended, (&cm.RejectError{Reason: cm.BacklogFull}).Error())
	}
	return s, err
}

// dialProtocols speaks SDP first. It tries rsockets only if SDP is not allowed, or was
// rejected by a listener that is not one of ours.
func dialProtocols(ctx context.Context, m *cm.Manager, route cm.Route, config transport.DialConfig) (transport.Stream, error) {
	allowed, newRsocket := config.Allowed, rsocketDialler(config.OursOnly)
	route.Again = route.Again || config.Again
	if !allowed.Has(settings.RDMA) {
		return m.Dial(ctx, route, newRsocket)
	}
	s, err := m.Dial(ctx, route, newSDP)
	if reject := rejection(err); reject == nil || !reject.Foreign || !allowed.Has(settings.Rsocket) {
		return s, err
	}
	route.Again = true
	s, second := m.Dial(ctx, route, newRsocket)
	if errors.Is(second, rsocket.ErrIWARP) {
		return nil, err // the reject says more than that we could not try again
	}
	return s, second
}

package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// This file decides whether a dial that can fall back to TCP tries RDMA, and how long it waits.

const (
	// retryPause follows a try that the kernel gave up before the dial's fixed wait was over.
	retryPause = 250 * time.Millisecond
	// noUplinkLifetime is how long we trust that no device serves the way to distant hosts.
	noUplinkLifetime = time.Minute
)

var (
	errDistant = transport.NewError(transport.NoAnswer,
		"the address is public and on no local link, so dials won't wait for RDMA until it has answered a probe; set SDP_DIAL_WAIT to wait")
	errNoWait = transport.NewError(transport.NoAnswer, "the host has yet to answer over RDMA, and SDP_DIAL_WAIT or DialWait says not to wait")
)

// allHosts has what is known of our own RDMA.
var allHosts = peers.Key{Transport: settings.RDMA}

func hostKey(host netip.Addr) peers.Key { return peers.Key{Transport: settings.RDMA, Host: host} }

// routeKey has what is known of the way from one address to another. Either may be zero.
func routeKey(from, to netip.Addr) peers.Key {
	return peers.Key{Transport: settings.RDMA, Host: to, From: cmp.Or(from, netip.IPv6Unspecified())}
}

// dialOrGiveUp is the dial that can fall back. wait is [transport.DialConfig.Wait].
func (d *Driver) dialOrGiveUp(ctx context.Context, m *cm.Manager, route cm.Route, wait time.Duration, connect connectFunc) (transport.Stream, error) {
	table, host, start := d.config.Peers, hostKey(route.Remote.Addr()), time.Now()
	for _, key := range []peers.Key{allHosts, routeKey(route.Local.Addr(), host.Host), host} {
		// A fixed wait is for the very hosts that are silent.
		if err := table.Failure(key, route.Remote.Port()); err != nil && (wait <= 0 || transport.ReasonOf(err) != transport.NoAnswer) {
			return nil, err
		}
	}
	if wait <= 0 && !table.Known(host) {
		if err := d.probeInstead(m, route, wait < 0); err != nil {
			return nil, err
		}
	}
	route.Timeout = func() time.Duration {
		switch {
		case wait > 0:
			return wait
		case wait < 0:
			return table.NewHostWait() // With no wait at all, no dial could ever use RDMA.
		}
		return table.Wait(host)
	}
	s, err := connect(m, route)
	for route.Again = true; wait > 0 && unanswered(err) && pause(ctx, route); {
		s, err = connect(m, route)
	}
	if !unanswered(err) {
		d.noteMissingDevice(route, err)
		if errors.Is(err, context.DeadlineExceeded) {
			err = &transport.Error{Reason: transport.NoAnswer, Err: err} // during our own set-up, so the host is not to blame
		}
		return s, err
	}
	if !errors.Is(err, cm.ErrSilent) {
		err = fmt.Errorf("%w: %w", err, cm.ErrSilent)
	}
	table.Silent(host, peers.Unanswered{
		Port: route.Remote.Port(), Start: start, Waited: *route.Waited, Failure: cm.ErrSilent, Probe: prober(m, route),
	})
	return nil, &transport.WaitError{Waited: time.Since(start), Err: err}
}

// unanswered reports whether we or the kernel gave up on the peer's link-layer address, or on its answer.
func unanswered(err error) bool {
	return errors.Is(err, cm.ErrSilent) || errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH)
}

// pause waits between two tries, and reports whether there is time for the second.
func pause(ctx context.Context, route cm.Route) bool {
	length := max(min(retryPause, route.Timeout()-*route.Waited), 0)
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
	}
	*route.Waited += length
	return *route.Waited < route.Timeout() && ctx.Err() == nil
}

// noteMissingDevice remembers an error which says that this host, or the route, has no device.
// It reports whether it was the route.
func (d *Driver) noteMissingDevice(route cm.Route, err error) (noRoute bool) {
	switch {
	case spare.OutOfDescriptors(err):
	case errors.Is(err, cm.ErrUnavailable):
		d.config.Peers.Failed(allHosts, err)
	case errors.Is(err, verbs.ErrNoDevice):
		d.config.Peers.Failed(routeKey(route.Local.Addr(), route.Remote.Addr()), err)
		return true
	}
	return false
}

// probeInstead returns why a dial should not wait for a host that has never answered, or nil if it
// should. A probe then finds out for later dials.
func (d *Driver) probeInstead(m *cm.Manager, route cm.Route, noWait bool) error {
	table, host := d.config.Peers, hostKey(route.Remote.Addr())
	public := isPublic(host.Host)
	if !public && !noWait || !d.config.Host.HasDevice() {
		return nil // Without a device, the dial fails at once and says why.
	}
	probe := prober(m, route)
	dial := peers.Unanswered{Port: route.Remote.Port(), Start: time.Now(), Failure: cm.ErrSilent, Probe: probe}
	if !public || d.config.Host.OnLink(host.Host) {
		if !noWait {
			return nil
		}
		table.Silent(host, dial)
		return errNoWait
	}
	// Distant hosts that we reach from one address share a way out, so one look serves them all.
	from := route.Local.Addr()
	if !from.IsValid() {
		from = d.config.Host.Source(host.Host)
	}
	uplink := routeKey(from, netip.Addr{})
	if err := table.Failure(uplink, 0); err != nil {
		return err
	}
	dial.Failure, dial.Probe = errDistant, func(port uint16, wait time.Duration) error {
		err := table.Failure(uplink, 0)
		if err != nil {
			return err
		}
		if err = probe(port, wait); d.noteMissingDevice(route, err) && from.IsValid() {
			table.FailedFor(uplink, err, noUplinkLifetime)
		}
		return err
	}
	table.Distant(host, dial)
	return errDistant
}

// prober returns a probe that takes the dial's way to its host. Having a Timeout keeps it off
// an iWARP device that the dial would not use.
func prober(m *cm.Manager, route cm.Route) peers.Probe {
	from, to, devices := netip.AddrPortFrom(route.Local.Addr(), 0), route.Remote.Addr(), route.Devices
	return func(port uint16, wait time.Duration) error {
		return probeHost(context.Background(), m, cm.Route{
			Local: from, Remote: netip.AddrPortFrom(to, port), Devices: devices, Timeout: func() time.Duration { return wait },
		})
	}
}

// siteRanges are used within sites and never routed on the internet, although package netip
// does not call them private: shared address space, and those for benchmarks and future use.
var siteRanges = []netip.Prefix{
	netip.MustParsePrefix("100.64.0.0/10"), netip.MustParsePrefix("198.18.0.0/15"), netip.MustParsePrefix("240.0.0.0/4"),
}

func isPublic(a netip.Addr) bool {
	return a.IsGlobalUnicast() && !a.IsPrivate() && !slices.ContainsFunc(siteRanges, func(p netip.Prefix) bool { return p.Contains(a) })
}

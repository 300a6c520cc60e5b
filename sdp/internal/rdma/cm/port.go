package cm

import (
	"context"
	"errors"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// portAttempts is how many source ports a dial tries before the kernel chooses.
const portAttempts = 4

// sourcePorts returns a picker of the ports above the ephemeral range. RDMA's ports
// are a space apart from TCP's, but the kernel draws both from that range. Left to
// it, an RDMA client and a TCP client of one listener could have the same address.
func sourcePorts() *limits.PortPicker {
	_, high := limits.EphemeralPorts()
	return limits.NewPortPicker(int(high)+1, 0, 0)
}

var errSourcePortIsTCPs = errors.New("TCP is using the source port, which iWARP shares with it")

// dialFromFreePort starts again if the port that it chose turns out to be taken, which on
// iWARP only the connect can tell.
func (m *Manager) dialFromFreePort(ctx context.Context, route Route, newConn func() Conn) (Conn, error) {
	for attempt := 1; ; attempt++ {
		conn, err := m.dialOnce(ctx, route, newConn())
		if !errors.Is(err, errSourcePortIsTCPs) || route.Local.Port() != 0 || attempt == portAttempts {
			return conn, err
		}
		m.ports.Skip()
	}
}

// resolveAddr starts to find the route's device, and binds the id to its source.
func (d *dialer) resolveAddr() error {
	from, to := d.Local.Addr(), d.Remote.Addr()
	// The kernel takes the interface from a link-local peer's zone only if it is
	// given no source at all.
	choose := d.Local.Port() == 0 && (from.IsValid() || to.Zone() == "")
	if !from.IsValid() {
		if from = netip.IPv6Unspecified(); to.Is4() {
			from = netip.IPv4Unspecified()
		}
	}
	for attempt := 0; choose && attempt < portAttempts; attempt++ {
		port := d.m.ports.Pick()
		if port == 0 {
			break
		}
		err := d.id.ResolveAddr(netip.AddrPortFrom(from, port), d.Remote, resolveTimeout)
		if !portTaken(err) {
			return err
		}
		d.m.ports.Skip()
	}
	if d.Local.Port() != 0 {
		d.Local = netip.AddrPortFrom(from, d.Local.Port())
	}
	return d.id.ResolveAddr(d.Local, d.Remote, resolveTimeout)
}

func portTaken(err error) bool {
	// The second is the kernel's word for a conflict that involves a wildcard.
	return errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

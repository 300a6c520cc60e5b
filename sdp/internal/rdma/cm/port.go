package cm

import (
	"errors"
	"math"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// portAttempts is how many source ports a dial tries before the kernel chooses.
const portAttempts = 4

// sourcePorts hands out the ports above the ephemeral range, in turn. RDMA's ports
// are a space apart from TCP's, but the kernel draws both from that range. Left to
// it, an RDMA client and a TCP client of one listener could have the same address.
type sourcePorts struct {
	once         sync.Once
	first, count uint32
	next         atomic.Uint32
}

// pick returns 0 if there is no such port.
func (p *sourcePorts) pick() uint16 {
	p.once.Do(func() {
		_, high := limits.EphemeralPorts()
		p.first, p.count = uint32(high)+1, uint32(math.MaxUint16-high)
		p.skip()
	})
	if p.count == 0 {
		return 0
	}
	return uint16(p.first + p.next.Add(1)%p.count)
}

// skip moves on at random, out of the run of ports that another process has taken.
func (p *sourcePorts) skip() { p.next.Add(rand.Uint32()) }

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
		port := d.m.ports.pick()
		if port == 0 {
			break
		}
		err := d.id.ResolveAddr(netip.AddrPortFrom(from, port), d.Remote, resolveTimeout)
		// The second is the kernel's word for a conflict that involves a wildcard.
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			return err
		}
		d.m.ports.skip()
	}
	if d.Local.Port() != 0 {
		d.Local = netip.AddrPortFrom(from, d.Local.Port())
	}
	return d.id.ResolveAddr(d.Local, d.Remote, resolveTimeout)
}

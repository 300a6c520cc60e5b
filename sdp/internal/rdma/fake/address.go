package fake

import (
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/verbs"
)

// Ephemeral ports lie below those of real TCP, so that a test which takes a port
// from the system never finds it held by one of its own dials.
const (
	firstPort = 10000
	numPorts  = 32768 - firstPort
)

// maxBacklog is Linux's default for net.rdma_ucm.max_backlog.
const maxBacklog = 1024

func (i *id) Bind(addr netip.AddrPort, v6only bool) error {
	if check := i.host.checkBind.Load(); check != nil {
		if err := (*check)(addr); err != nil {
			return err
		}
	}
	return i.do("Bind", func() error { return i.bind(addr, v6only) }, idle)
}

func (i *id) bind(addr netip.AddrPort, v6only bool) error {
	h, ip := i.host, addr.Addr().Unmap()
	owner := h.net.owners[canonical(ip)]
	// Linux takes a loopback address for a wildcard.
	anyAddr := owner == nil && (ip.IsUnspecified() || ip.IsLoopback())
	switch {
	case !ip.IsValid() || lacksScope(ip):
		return failure("bind "+addr.String(), syscall.EINVAL)
	case anyAddr:
	case owner == nil || owner.host != h:
		return failure("bind "+addr.String(), syscall.EADDRNOTAVAIL)
	case owner.dev == nil:
		return failure("bind "+addr.String(), syscall.ENODEV)
	}
	port := addr.Port()
	if port == 0 {
		port = h.freePort()
	}
	want := &id{local: netip.AddrPortFrom(ip, port), anyAddr: anyAddr, dualStack: anyAddr && ip.Is6() && !v6only}
	if port == 0 || slices.ContainsFunc(h.ports[port], want.conflicts) {
		return failure("bind "+addr.String(), syscall.EADDRINUSE)
	}
	i.local, i.anyAddr, i.dualStack, i.state = want.local, want.anyAddr, want.dualStack, bound
	h.ports[port] = append(h.ports[port], i)
	if !anyAddr {
		i.attach(owner.dev)
	}
	return nil
}

func lacksScope(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" }

func (i *id) attach(d *device) {
	i.dev = d
	d.ids++
}

func (i *id) unbind() {
	ports, port := i.host.ports, i.local.Port()
	if ports[port] = without(ports[port], i); len(ports[port]) == 0 {
		delete(ports, port)
	}
}

// freePort returns an unused ephemeral port, or 0 if there is none.
func (h *Host) freePort() uint16 {
	for range numPorts {
		h.lastPort = (h.lastPort + 1) % numPorts
		if port := firstPort + h.lastPort; len(h.ports[port]) == 0 {
			return port
		}
	}
	return 0
}

// matches reports whether the id is bound to ip, or to a wildcard that includes it.
func (i *id) matches(ip netip.Addr) bool {
	own := i.local.Addr()
	return i.dualStack || i.anyAddr && own.Is4() == ip.Is4() || canonical(own) == canonical(ip)
}

func (i *id) conflicts(other *id) bool {
	return i.matches(other.local.Addr()) || other.matches(i.local.Addr())
}

func (i *id) Listen(backlog int) error {
	return i.do("Listen", func() error {
		if backlog <= 0 || backlog > maxBacklog {
			backlog = maxBacklog
		}
		i.state, i.backlog, i.unfetched = listening, backlog, set[*id]{}
		return nil
	}, bound)
}

func (h *Host) listenerAt(addr netip.AddrPort) *id {
	for _, l := range h.ports[addr.Port()] {
		if l.state == listening && l.matches(addr.Addr()) {
			return l
		}
	}
	return nil
}

// route picks the source for dst: the host's address of the same family with
// the longest prefix in common. It is the zero Addr if there is none.
func (h *Host) route(dst netip.Addr) (src netip.Addr) {
	best := -1
	for _, c := range h.nics {
		for _, a := range c.addrs {
			for bits := a.BitLen(); bits > best; bits-- {
				if netip.PrefixFrom(a, bits).Contains(canonical(dst)) {
					src, best = a, bits
				}
			}
		}
	}
	return src
}

// Source implements provider.Host.
func (h *Host) Source(a netip.Addr) netip.Addr {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.route(a)
}

// OnLink implements provider.Host. Each subnet is a /24 or a /64.
func (h *Host) OnLink(a netip.Addr) bool {
	bits := 64
	if a.Is4() {
		bits = 24
	}
	return netip.PrefixFrom(h.Source(a), bits).Contains(a)
}

func (i *id) ResolveAddr(src, dst netip.AddrPort, _ time.Duration) error {
	return i.do("ResolveAddr", func() error {
		h, from, to := i.host, src.Addr().Unmap(), dst.Addr().Unmap()
		if i.state == bound {
			from = i.local.Addr()
		}
		if !to.IsValid() || lacksScope(to) || from.IsValid() && from.Is4() != to.Is4() {
			return failure("resolve "+dst.String(), syscall.EINVAL)
		}
		if !from.IsValid() || from.IsUnspecified() {
			from = h.route(to)
		}
		owner := h.net.owners[canonical(from)]
		if owner == nil || owner.host != h || owner.dev == nil {
			i.state = attemptFailed
			i.report(verbs.EventAddrError, -int(syscall.ENODEV), nil)
			return nil
		}
		if h.failARP {
			i.state = attemptFailed
			i.report(verbs.EventAddrError, -int(syscall.ETIMEDOUT), nil)
			return nil
		}
		if i.state == idle {
			if err := i.bind(netip.AddrPortFrom(from, src.Port()), true); err != nil {
				return err
			}
		} else if i.dev == nil {
			i.local, i.anyAddr, i.dualStack = netip.AddrPortFrom(from, i.local.Port()), false, false
			i.attach(owner.dev)
		}
		i.state, i.remote = addrResolved, netip.AddrPortFrom(to, dst.Port())
		i.report(verbs.EventAddrResolved, 0, nil)
		return nil
	}, idle, bound)
}

func (i *id) ResolveRoute(time.Duration) error {
	i.calling.Lock()
	defer i.calling.Unlock()
	i.host.awaitRoutes()
	return i.do("ResolveRoute", func() error {
		// The rest of 127/8 stands for other machines, with or without a device.
		to := i.remote.Addr()
		local := to.IsUnspecified() || to == netip.IPv6Loopback() || to == netip.AddrFrom4([4]byte{127, 0, 0, 1})
		if local && i.host.net.owners[to] == nil {
			return failure("route to "+to.String(), syscall.ENODEV)
		}
		i.state = routeResolved
		if !i.host.opts.IWARP {
			i.pathMTU = int(i.host.mtu.Load())
		}
		i.report(verbs.EventRouteResolved, 0, nil)
		return nil
	}, addrResolved)
}

type addrWatch struct {
	addr    netip.Addr
	removed func()
}

// WatchAddr implements [provider.Host].
func (h *Host) WatchAddr(a netip.Addr, removed func()) (stop func(), err error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	w := &addrWatch{canonical(a), removed}
	h.addrWatches.add(w)
	return func() {
		h.net.mu.Lock()
		defer h.net.mu.Unlock()
		delete(h.addrWatches, w)
	}, nil
}

// MoveAddr removes an address from its interface, and adds it to that of the named device.
func (h *Host) MoveAddr(a netip.Addr, device string) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.giveAddr(a, device)
	h.announceChange()
	for w := range h.addrWatches {
		if w.addr == canonical(a) {
			delete(h.addrWatches, w)
			realtime.Go(w.removed)
		}
	}
}

// FailOver gives an address to the named device as a bond does. The address stays on its
// interface, and the ids that are bound to it get AddrChange.
func (h *Host) FailOver(a netip.Addr, device string) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.giveAddr(a, device)
	for i := range h.ids {
		if i.local.Addr() == a {
			i.report(verbs.EventAddrChange, 0, nil)
		}
	}
}

func (h *Host) giveAddr(a netip.Addr, device string) {
	from, to := h.net.owners[canonical(a)], h.nic(device)
	from.addrs = slices.DeleteFunc(from.addrs, func(had netip.Addr) bool { return had == a })
	to.addrs, h.net.owners[canonical(a)] = append(to.addrs, a), to
}

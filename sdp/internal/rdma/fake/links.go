package fake

import (
	"net/netip"
	"slices"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// This file has what a host tells of its devices and addresses, and what its iWARP devices do to TCP.

// links is guarded by net.mu.
type links struct {
	watches  []*func()
	reserved []uint16
}

// AddIWARPDevice is AddDevice for a host whose other devices are RoCE. The new one can be
// listened on, but carries no connection.
func (h *Host) AddIWARPDevice(name string, addrs ...netip.Addr) {
	h.alsoIWARP.Store(name, nil)
	h.AddDevice(name, addrs...)
}

func (h *Host) isIWARP(device string) bool {
	_, ok := h.alsoIWARP.Load(device)
	return ok || h.opts.IWARP
}

// AddAddr adds an address to the named device's interface.
func (h *Host) AddAddr(device string, a netip.Addr) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	c := h.nic(device)
	c.addrs, h.net.owners[canonical(a)] = append(c.addrs, a), c
	h.announceChange()
}

// IWARPDevices implements [provider.Host].
func (h *Host) IWARPDevices() []string {
	names, _ := h.Devices()
	return slices.DeleteFunc(names, func(name string) bool { return !h.isIWARP(name) })
}

// Addrs implements [provider.Host].
func (h *Host) Addrs() (addrs []provider.Addr, _ error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	for i, c := range h.nics {
		for _, a := range c.addrs {
			addrs = append(addrs, provider.Addr{IP: a, Interface: i})
		}
	}
	return addrs, nil
}

// WatchDevices implements [provider.Host]. It tells of addresses too.
func (h *Host) WatchDevices(changed func()) (stop func(), err error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.links.watches = append(h.links.watches, &changed)
	return func() {
		h.net.mu.Lock()
		defer h.net.mu.Unlock()
		h.links.watches = without(h.links.watches, &changed)
	}, nil
}

// WatchAddrs implements [provider.Host]. It tells of devices too.
func (h *Host) WatchAddrs(changed func()) (stop func(), err error) { return h.WatchDevices(changed) }

func (h *Host) announceChange() {
	for _, changed := range h.links.watches {
		realtime.Go(*changed)
	}
}

// ReserveTCPPort implements [provider.Host].
func (h *Host) ReserveTCPPort(netip.Addr) (port uint16, release func(), err error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	port = h.freePort()
	h.links.reserved = append(h.links.reserved, port)
	return port, func() {
		h.net.mu.Lock()
		defer h.net.mu.Unlock()
		h.links.reserved = without(h.links.reserved, port)
	}, nil
}

// TakenFromTCP returns the addresses at which an iWARP card with no port mapper would now take
// TCP's clients. It leaves out the ports of ReserveTCPPort, which have none.
func (h *Host) TakenFromTCP() (taken []netip.AddrPort) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	for port := range h.ports {
		for _, c := range h.nics {
			for _, a := range c.addrs {
				at := netip.AddrPortFrom(a, port)
				if c.dev != nil && c.dev.IWARP() && h.listenerAt(at) != nil && !slices.Contains(h.links.reserved, port) {
					taken = append(taken, at)
				}
			}
		}
	}
	return taken
}

package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file decides which devices a listener may use. An iWARP port is a TCP port. Software iWARP
// binds a socket to it. A card takes its packets from the host, with no error for whoever
// had it, unless the daemon iwpmd runs and maps it to another.

var errNeedsTCPPort = errors.New("needs the TCP port for itself, so it serves only a listener that allows rdma alone")

// iwarpBarred returns why a listener must keep off iWARP, or "".
func iwarpBarred(config transport.ListenConfig) string {
	switch {
	case config.CanFallBack() && len(config.Devices) == 0:
		return "it would take the port from TCP clients; name it in SDP_DEVICE to use it"
	case config.SharedPort:
		return "it would take the port from the other listeners that share it"
	}
	return ""
}

// mayUseIWARP reports whether the host has an iWARP device that such a listener may use.
func (m *Manager) mayUseIWARP(config transport.ListenConfig) bool {
	return iwarpBarred(config) == "" && !m.host.IsLoopback(config.Addr.Addr()) &&
		slices.ContainsFunc(m.host.IWARPDevices(), func(name string) bool { return allows(config.Devices, name) })
}

// MayListenOnIWARP is mayUseIWARP, unless the listener's address is known to be on another kind of device.
func (m *Manager) MayListenOnIWARP(config transport.ListenConfig) bool {
	addr := config.Addr.Addr()
	if may := m.mayUseIWARP(config); !may || addr.IsUnspecified() || config.BeforeTCP {
		return may
	}
	id, err := m.newID()
	if err != nil {
		return true
	}
	defer m.closeID(id)
	return id.Bind(netip.AddrPortFrom(addr, 0), false) != nil || id.Device() == nil || id.Device().IWARP()
}

// refusal returns why the listener may not use a device that is otherwise allowed, or nil.
func (ln *Listener) refusal(device string, iwarp bool) error {
	if !iwarp || ln.iwarpBarred == "" {
		return nil
	}
	return fmt.Errorf("%w: %w: %s is iWARP, and %s", syscall.ENODEV, ErrWrongDevice, device, ln.iwarpBarred)
}

// checkDevice refuses the device that the kernel chose for an address, unless the listener may use it.
func (ln *Listener) checkDevice(d provider.Device) error {
	if err := checkDevice(d, ln.Devices); err != nil {
		return err
	}
	return ln.refusal(d.Name(), d.IWARP())
}

// checkDevices fails unless the host has a device that the listener may use.
func (ln *Listener) checkDevices() error {
	names, err := ln.m.host.Devices()
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	err = fmt.Errorf("%w: %w: the host has %s, and SDP_DEVICE or Devices allows only %s",
		syscall.ENODEV, ErrWrongDevice, strings.Join(names, ", "), strings.Join(ln.Devices, ", "))
	iwarp := ln.m.host.IWARPDevices()
	for _, name := range names {
		if allows(ln.Devices, name) && err != nil {
			err = ln.refusal(name, slices.Contains(iwarp, name))
		}
	}
	return err
}

// explainIWARP takes the result of listening on d, and says what that means for the TCP port.
func (ln *Listener) explainIWARP(d provider.Device, err error) error {
	switch {
	case d == nil || !d.IWARP():
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("%w: the iWARP device %s %w", err, d.Name(), errNeedsTCPPort)
	case err == nil && ln.CanFallBack() && !ln.anyPort:
		// Only a card can listen on a port that TCP has, and it doesn't tell whether the port was mapped.
		ln.reportOnce(fmt.Errorf("the listener on %v is on the iWARP card %s: unless iwpmd runs, "+
			"TCP clients that come through that card can't reach it", ln.Addr, d.Name()))
	}
	return err
}

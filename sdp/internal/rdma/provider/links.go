package provider

import (
	"bytes"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
)

// This file has what can be known of this machine without loading the RDMA libraries.

func (systemHost) HasDevice() bool {
	devices, err := os.ReadDir(deviceClass)
	return len(devices) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist)
}

func (systemHost) IWARPDevices() (names []string) {
	devices, _ := os.ReadDir(deviceClass)
	for _, d := range devices {
		if kind, _ := os.ReadFile(filepath.Join(deviceClass, d.Name(), "node_type")); bytes.Contains(kind, []byte("RNIC")) {
			names = append(names, d.Name())
		}
	}
	return names
}

func (systemHost) OnLink(a netip.Addr) bool {
	ours, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(ours, func(own net.Addr) bool {
		link, ok := own.(*net.IPNet)
		return ok && link.Contains(a.AsSlice())
	})
}

func (systemHost) Source(a netip.Addr) netip.Addr {
	// Connecting a UDP socket looks the route up, and sends nothing.
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(a, 1)))
	if err != nil {
		return netip.Addr{}
	}
	defer c.Close() //nolint:errcheck // nothing was written
	return c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

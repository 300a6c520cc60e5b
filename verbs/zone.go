package verbs

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
)

func lacksZone(a netip.AddrPort) bool {
	return a.Addr().Is6() && a.Addr().IsLinkLocalUnicast() && a.Addr().Zone() == ""
}

// addZones gives the link-local addresses of an id their zone, which the kernel leaves out of
// a request's. known is that of the id's listener or of its earlier addresses, if any.
func (info *idInfo) addZones(known string, d *Device) {
	if !lacksZone(info.local) && !lacksZone(info.remote) {
		return
	}
	zone := cmp.Or(info.zone(), known)
	if zone == "" && d != nil {
		zone = interfaceWith(info.local.Addr(), d.info.sysPath, info.port)
	}
	for _, a := range []*netip.AddrPort{&info.local, &info.remote} {
		if lacksZone(*a) {
			*a = netip.AddrPortFrom(a.Addr().WithZone(zone), a.Port())
		}
	}
}

func (info idInfo) zone() string { return cmp.Or(info.local.Addr().Zone(), info.remote.Addr().Zone()) }

// interfaceWith names the interface that has an address. Several may have a link-local one, and
// then it takes the first that is on the device's port.
func interfaceWith(a netip.Addr, device string, port int) string {
	var names []string
	interfaces, _ := net.Interfaces()
	for _, ifi := range interfaces {
		if addrs, _ := ifi.Addrs(); slices.Contains(ipsOf(addrs), a) {
			names = append(names, ifi.Name)
		}
	}
	if len(names) > 1 {
		_, onPort, _ := describePort(device, port)
		if i := slices.IndexFunc(onPort, func(name string) bool { return slices.Contains(names, name) }); i >= 0 {
			return onPort[i]
		}
	}
	return cmp.Or(names...)
}

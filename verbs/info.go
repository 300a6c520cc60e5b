package verbs

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// DeviceInfo describes an RDMA device.
type DeviceInfo struct {
	Name     string
	Driver   string // the kernel's, such as mlx5_core, rxe or siw
	Software bool
	// OnCard names the hardware device, if any, that owns a software device's interface.
	OnCard string
	IWARP  bool
	Ports  []PortInfo

	// Err is why this process cannot use the device. If it is set, the fields
	// below and the ports' MTU may be zero.
	Err    error
	Vendor uint32 // a PCI vendor id or an IEEE OUI
	Limits Limits
	Inline int // bytes that a queue pair carries inline, found by making one
}

// Limits are the most that a device allows.
type Limits struct {
	QPs     int
	QPDepth int // requests in each queue of a queue pair
	CQs     int
	CQSize  int
	MRs     int
	MRSize  uint64
}

// PortInfo describes a port of a device.
type PortInfo struct {
	Number    int
	LinkLayer string // "Ethernet" or "InfiniBand"
	State     string // "active" when it works; else "down", "init", "armed"...
	Interface string // empty if it has none in this network namespace
	// Addrs are those of the interface and of others on the port, such as VLANs.
	Addrs []netip.Addr
	MTU   int // of RDMA packets, not of the interface
}

// Devices describes every device that the kernel shows, usable or not. If none
// is usable it also returns the reason, which wraps EMFILE or one of this
// package's errors. It keeps nothing open and remembers nothing.
func Devices() ([]DeviceInfo, error) { return thisHost.devices() }

func (h host) devices() ([]DeviceInfo, error) {
	names, err := h.deviceNames()
	if err != nil {
		return nil, err
	}
	infos := h.describe(names)
	return infos, h.forEachDevice(names, func(i int, device handle, err error) error {
		if err == nil {
			err = infos[i].query(device)
		}
		infos[i].Err = err
		return err
	})
}

// describe fills in what sysfs knows.
func (h host) describe(names []string) []DeviceInfo {
	infos := make([]DeviceInfo, len(names))
	hardware := make(map[string]string) // by interface
	for i, name := range names {
		dir := filepath.Join(h.class, "infiniband", name)
		info := &infos[i]
		info.Name = name
		info.IWARP = strings.HasSuffix(readAttr(dir, "node_type"), "RNIC")
		// A software device's "device" link may lead to the NIC beneath it.
		info.Software = readAttr(dir, "parent") != "" || strings.HasPrefix(readAttr(dir, "node_desc"), "Software iWARP")
		switch driver, err := os.Readlink(filepath.Join(dir, "device", "driver")); {
		case info.Software && info.IWARP:
			info.Driver = "siw"
		case info.Software:
			info.Driver = "rxe"
		case err == nil:
			info.Driver = filepath.Base(driver)
		}
		for number := 1; ; number++ {
			port, interfaces, ok := describePort(dir, number)
			if !ok {
				break
			}
			info.Ports = append(info.Ports, port)
			for _, ifname := range interfaces {
				if !info.Software {
					hardware[ifname] = name
				}
			}
		}
	}
	for i, info := range infos {
		if info.Software && len(info.Ports) > 0 {
			infos[i].OnCard = hardware[info.Ports[0].Interface]
		}
	}
	return infos
}

func describePort(device string, number int) (port PortInfo, interfaces []string, ok bool) {
	dir := filepath.Join(device, "ports", strconv.Itoa(number))
	_, state, ok := strings.Cut(readAttr(dir, "state"), ": ")
	if !ok {
		return port, nil, false
	}
	port = PortInfo{Number: number, LinkLayer: readAttr(dir, "link_layer"), State: strings.ToLower(state)}
	interfaces = portInterfaces(device, dir, number)
	if len(interfaces) > 0 {
		port.Interface = interfaces[0]
	}
	for _, name := range interfaces {
		port.Addrs = append(port.Addrs, interfaceAddrs(name)...)
	}
	return port, interfaces, true
}

func portInterfaces(device, port string, number int) []string {
	var names []string
	add := func(name string) bool {
		if name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
		return name != ""
	}
	software := add(readAttr(device, "parent"))
	// The GID table is long, and each entry costs a read. It fills from the front,
	// with holes only where addresses were removed, so a long gap is taken as its end.
	for i, empty := 0, 0; empty < 32; i++ {
		if empty++; add(readAttr(port, "gid_attrs", "ndevs", strconv.Itoa(i))) {
			empty = 0
		}
	}
	if software {
		return names
	}
	// InfiniBand's table names no interface, nor does that of a port that is down.
	siblings, _ := filepath.Glob(filepath.Join(device, "device", "net", "*"))
	for _, dir := range siblings {
		if readAttr(dir, "dev_port") == strconv.Itoa(number-1) {
			add(filepath.Base(dir))
		}
	}
	return names
}

func interfaceAddrs(name string) []netip.Addr {
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return nil
	}
	addrs, _ := ifi.Addrs()
	ips := ipsOf(addrs)
	for i, ip := range ips {
		if ip.IsLinkLocalUnicast() {
			ips[i] = ip.WithZone(name)
		}
	}
	return ips
}

func ipsOf(addrs []net.Addr) []netip.Addr {
	var ips []netip.Addr
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			ips = append(ips, prefix.Addr())
		}
	}
	return ips
}

// readAttr gives "" for an attribute that is absent or has no value.
func readAttr(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

// query fills in what only the open device knows.
func (info *DeviceInfo) query(device handle) (err error) {
	context, err := sysOpenDevice(device)
	if err != nil {
		return blameDescriptors(opError("open "+info.Name, err))
	}
	defer func() { err = errors.Join(err, sysCloseDevice(context)) }()
	attr, err := sysQueryDevice(context)
	if err != nil {
		return opError("query "+info.Name, err)
	}
	info.Vendor, info.Limits = attr.vendor, attr.limits
	for i, port := range info.Ports {
		if info.Ports[i].MTU, err = sysPortMTU(context, port.Number); err != nil {
			return opError("query a port of "+info.Name, err)
		}
	}
	pd, err := sysAllocPD(context)
	if err != nil {
		return opError("make a protection domain on "+info.Name, err)
	}
	defer func() { err = errors.Join(err, sysDeallocPD(pd)) }()
	cq, err := sysCreateCQ(context, 0, 2, 0, 0)
	if err != nil {
		return pinError("make a completion queue on "+info.Name, err)
	}
	defer func() { err = errors.Join(err, sysDestroyCQ(cq)) }()
	var qp handle
	info.Inline, err = newInlineSizer(attr.vendor).negotiate(func(request int) (grant int, err error) {
		qp, grant, err = sysCreateQP(0, pd, cq, 0, QPConfig{SendDepth: 1, RecvDepth: 1}, request)
		return grant, err
	})
	if err != nil {
		return pinError("make a reliable-connected queue pair on "+info.Name, err)
	}
	return sysDestroyQP(qp)
}

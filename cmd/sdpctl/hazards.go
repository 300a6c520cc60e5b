package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/verbs"
)

// The checks in this file are for what makes RDMA slow or fragile, or keeps programs from
// choosing it. They only ever warn.

const (
	// Up to 32.0, rdma_create_qp_ex in librdmacm replaces a provider's errno with ENOMEM.
	firstGoodRDMACore = 33

	idleBuffer  = 8 << 10  // what an idle rdma connection pins, apart from its queues
	leastQueues = 16 << 10 // what its queues pin on mlx5 with small pages
	// fewConnections is under what the usual limit of 8 MiB holds with small pages.
	fewConnections = 256
)

func (d *doctor) checkVersion() check {
	switch version, major := d.host.rdmaCore(); {
	case version == "":
		return pass("the libraries' file names don't give rdma-core's version")
	case major < firstGoodRDMACore:
		return warn("rdma-core "+version+" may report any refusal of a queue pair as a lack of memory, so advice to raise the limit may be wrong",
			fmt.Sprintf("# upgrade rdma-core to %d or later", firstGoodRDMACore))
	default:
		return pass("rdma-core " + version)
	}
}

// usable returns the devices that still have a port.
func (d *doctor) usable() *[]verbs.DeviceInfo {
	devices := slices.DeleteFunc(slices.Clone(d.devices), func(device verbs.DeviceInfo) bool {
		return !slices.ContainsFunc(d.ports, func(p devicePort) bool { return p.device == device.Name })
	})
	return &devices
}

// modelOf returns what is known of the devices of this one's vendor.
func modelOf(device verbs.DeviceInfo) (devicemodel.Profile, bool) {
	for _, p := range devicemodel.All() {
		// Some kernels give MANA no vendor, so its driver has to name it.
		if p.Name == device.Driver || p.Vendor == device.Vendor && p.Vendor != 0 {
			return p, true
		}
	}
	return devicemodel.Profile{}, false
}

func (d *doctor) checkInline() check {
	return checkEach(d.usable(), func(device verbs.DeviceInfo) check {
		const cure = "# run sdpctl qualify between two such hosts, and attach its report to a bug"
		switch model, known := modelOf(device); {
		case device.Err != nil:
			return warn(device.Name + " could not be asked: " + explain(device.Err))
		case device.Inline > 0:
			return pass(fmt.Sprintf("%s sends up to %d bytes inline", device.Name, device.Inline))
		case !known:
			return warn(fmt.Sprintf("%s (vendor %#x) is unknown to sdpnet, so it gets no inline data and small messages are slower", device.Name, device.Vendor), cure)
		case model.Inline > 0:
			return warn(device.Name+" refuses the inline data that its vendor's devices take, so small messages are slower", cure)
		}
		return pass(device.Name + " has no inline sends, and needs none")
	})
}

func (d *doctor) checkIWARP() check {
	devices := slices.DeleteFunc(*d.usable(), func(device verbs.DeviceInfo) bool { return !device.IWARP })
	if len(devices) == 0 {
		return pass("no device is iWARP")
	}
	env, _ := settings.Read() // checkSettings reports the error
	withTCP := env.Transports.Has(settings.TCP)
	var found []check
	if withTCP && env.Devices == nil {
		var names []string
		for _, device := range *d.usable() {
			names = append(names, device.Name) // all, since the variable rules out any that it omits
		}
		found = append(found, warn("an iWARP device is used beside TCP only if SDP_DEVICE names it", "export SDP_DEVICE="+strings.Join(names, ",")))
	}
	for _, device := range devices {
		switch {
		case device.Software && withTCP:
			found = append(found, warn(device.Name+" needs a listener's TCP port for itself, so a listener that allows tcp has no rdma", "export SDP_TRANSPORTS=rdma"))
		case !device.Software && !d.host.runsIWPMD():
			found = append(found, warn("iwpmd is not running, so "+device.Name+" shares TCP's ports and can take connections that were meant for the host",
				"sudo systemctl start iwpmd  # on every host; it is part of rdma-core"))
		default:
			found = append(found, pass(device.Name+" is iWARP"))
		}
	}
	return checkEach(&found, func(c check) check { return c })
}

func (d *doctor) checkIBACM() check {
	// librdmacm asks the daemon for the routes of InfiniBand and RoCE alone.
	if !d.host.reachesIBACM() || !slices.ContainsFunc(*d.usable(), func(device verbs.DeviceInfo) bool { return !device.IWARP }) {
		return pass("no route is looked up through ibacm")
	}
	return warn("librdmacm asks ibacm for each route, one at a time and with no timeout, so dials get TCP while that daemon is slow",
		"sudo systemctl disable --now ibacm.socket ibacm.service  # unless a large InfiniBand fabric needs its cache")
}

func (d *doctor) checkBonds() check {
	var spans []string
	for _, name := range d.host.list("sys/class/net") {
		under := d.host.devicesUnder(name)
		if len(under) > 1 && slices.ContainsFunc(d.ports, func(p devicePort) bool { return slices.Contains(under, p.device) }) {
			spans = append(spans, name+" spans "+strings.Join(under, " and "))
		}
	}
	if spans == nil {
		return pass("no bond spans two devices")
	}
	return warn(strings.Join(spans, "; ")+": a queue pair can't follow a failover, so connections then move to TCP and back, or end if they have no companion",
		"# bond the ports of one card that shows them as one device, as mlx5_bond_0 does; and keep tcp in SDP_TRANSPORTS")
}

// checkCapacity estimates how many idle connections the locked-memory limit and the budget hold.
func (d *doctor) checkCapacity(m memlock, budget uint64) check {
	return checkEach(d.usable(), func(device verbs.DeviceInfo) check {
		each := idleBuffer + queueBytes(device, d.host.pageSize)
		n, cure := m.limit()/each, m.raiseLimit()
		if budget/idleBuffer < n {
			n, cure = budget/idleBuffer, m.raiseBudget()
		}
		detail := fmt.Sprintf("%s has memory for about %s, at %s each with %s pages",
			device.Name, countIdle(n), formatSize(each), formatSize(d.host.pageSize))
		if most := min(device.Limits.QPs, device.Limits.CQs); most > 0 && uint64(most) < n {
			n, cure = uint64(most), []string{"# give the device or its virtual function more queue pairs, in the firmware's or the driver's settings"}
			detail += fmt.Sprintf(", but queues for only %d", n)
		}
		d.capacity = max(d.capacity, n)
		if n < fewConnections {
			return warn(detail+": further dials get TCP", cure...)
		}
		return pass(detail)
	})
}

func countIdle(n uint64) string {
	if n == 1 {
		return "1 idle connection"
	}
	return fmt.Sprint(n, " idle connections")
}

// queueBytes estimates what a connection's queues pin. Each buffer takes whole pages.
func queueBytes(device verbs.DeviceInfo, pageSize uint64) uint64 {
	buffers := 1
	if model, known := modelOf(device); known {
		buffers = model.QPBuffers
	}
	if buffers == 0 {
		return 0
	}
	return max(leastQueues, uint64(buffers+1)*pageSize) // the completion queue has one too
}

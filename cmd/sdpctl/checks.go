package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/verbs"
)

const nodes = "/dev/infiniband"

// cause returns an error of package verbs without its advice, which a check
// gives as commands.
func cause(err error) string {
	text, _, _ := strings.Cut(explain(err), ": run `")
	return text
}

func checkSettings() check {
	env, err := settings.Read()
	if err != nil {
		name, _, _ := strings.Cut(err.Error(), "=")
		return fail(err.Error(), "unset "+name)
	}
	detail := "the SDP_ variables allow rdma"
	if !env.Transports.Has(settings.RDMA) {
		if !slices.ContainsFunc(env.Rules, func(r settings.Rule) bool { return r.Transports.Has(settings.RDMA) }) {
			return fail(fmt.Sprintf("SDP_TRANSPORTS=%q rules rdma out", os.Getenv("SDP_TRANSPORTS")), "unset SDP_TRANSPORTS")
		}
		detail += " only where a rule does"
	}
	excluding, others := env.Rules.Excluding(settings.RDMA)
	if len(excluding) > 0 {
		detail = "SDP_RULES keeps connections off rdma if they match " + listRules(excluding)
		if !env.Transports.Has(settings.RDMA) {
			detail += "; SDP_TRANSPORTS does if they match no rule"
		}
	}
	if !env.Transports.Has(settings.TCP) {
		detail += "; without tcp, a connection ends when RDMA fails"
	}
	switch env.Verify {
	case settings.VerifyRequire:
		detail += "; SDP_VERIFY=require needs the peer's TCP port open, and rules out rsocket and the first release"
	case settings.VerifyOff:
		detail += "; SDP_VERIFY=off trusts any listener that answers"
	}
	if len(others) > 0 && len(excluding) > 0 {
		detail += "; SDP_RULES also has " + listRules(others)
	} else if len(others) > 0 {
		detail += "; SDP_RULES has " + listRules(others)
	}
	if hidden, by := env.Rules.Hidden(); hidden != nil {
		return warn(fmt.Sprintf("%s; %v never matches, because %v comes first", detail, hidden, by), "# in SDP_RULES, put the narrower rule first")
	}
	if len(excluding) > 0 {
		return warn(detail, "# if some of them should have rdma, put a rule that allows it first")
	}
	return pass(detail)
}

// listRules quotes the first few rules.
func listRules(rules settings.Rules) string {
	const most = 5
	var texts []string
	for _, rule := range rules[:min(len(rules), most)] {
		texts = append(texts, rule.String())
	}
	if len(rules) > most {
		texts = append(texts, fmt.Sprint("and ", len(rules)-most, " more"))
	}
	return strings.Join(texts, ", ")
}

func checkBuild() check {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	switch {
	case runtime.GOOS != "linux":
		return fail("built for " + platform + ", and RDMA needs Linux")
	case errors.Is(verbs.Load(), verbs.ErrNotBuilt):
		return fail("built without cgo",
			"sudo apt install gcc libc6-dev  # or: sudo dnf install gcc",
			"CGO_ENABLED=1 go install ./cmd/sdpctl  # and build your own program so too")
	}
	return pass(platform + " with cgo")
}

func checkLibraries() check {
	switch err := verbs.Load(); {
	case errors.Is(err, verbs.ErrNoLibrary):
		return fail(cause(err), "sudo apt install libibverbs1 librdmacm1 ibverbs-providers  # or: sudo dnf install libibverbs librdmacm")
	case err != nil:
		return fail(explain(err))
	}
	return pass("libibverbs and librdmacm are loaded")
}

func (d *doctor) checkDevices() check {
	devices, err := verbs.Devices()
	if len(devices) == 0 && !errors.Is(err, verbs.ErrNoDevice) {
		return fail(explain(err))
	}
	if len(devices) == 0 {
		return fail("no RDMA device: load the card's driver or, with no card, add Soft-RoCE",
			"sudo modprobe rdma_rxe", "sudo rdma link add rxe0 type rxe netdev "+likelyInterface())
	}
	var names []string
	for _, device := range devices {
		if names = append(names, device.Name); deviceAllowed(device.Name) {
			d.devices = append(d.devices, device)
		}
	}
	if len(d.devices) == 0 {
		return fail(fmt.Sprintf("SDP_DEVICE=%q names none of this host's devices", os.Getenv("SDP_DEVICE")),
			"export SDP_DEVICE="+strings.Join(names, ","))
	}
	return checkEach(&d.devices, checkDevice)
}

// deviceAllowed reports whether SDP_DEVICE allows a device.
func deviceAllowed(name string) bool {
	env, _ := settings.Read() // checkSettings reports the error
	return env.Devices == nil || slices.Contains(env.Devices, strings.ToLower(name))
}

func checkDevice(device verbs.DeviceInfo) check {
	switch {
	// The drivers are named so that nobody installs a provider in vain. usNIC sits on enic.
	case slices.Contains([]string{"efa", "enic"}, device.Driver), errors.Is(device.Err, syscall.EOPNOTSUPP):
		return fail(fmt.Sprintf("%s (%s) has no reliable-connected queue pairs, so it can't carry rdma", device.Name, device.Driver),
			"# use an InfiniBand, RoCE or iWARP device; shared memory and TCP work without one")
	case errors.Is(device.Err, verbs.ErrNoDevice):
		return fail(cause(device.Err), "sudo modprobe -a ib_uverbs rdma_ucm")
	case device.OnCard != "":
		return warn(softwareOnNICWarning(device.Name, device.OnCard), "sudo rdma link delete "+device.Name)
	case device.Software:
		return pass(fmt.Sprintf("%s (%s, software)", device.Name, device.Driver))
	}
	return pass(fmt.Sprintf("%s (%s)", device.Name, device.Driver))
}

// likelyInterface guesses the interface that Soft-RoCE should go on.
func likelyInterface() string {
	interfaces, _ := net.Interfaces()
	for _, ifi := range interfaces {
		if addrs, _ := ifi.Addrs(); len(addrs) > 0 && ifi.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp {
			return ifi.Name
		}
	}
	return "INTERFACE"
}

func (d *doctor) checkPermissions() check {
	// The connection manager has a node of its own.
	manager, managerErr := verbs.Open()
	if managerErr == nil {
		_ = manager.Close()
	}
	return checkEach(&d.devices, func(device verbs.DeviceInfo) check {
		for _, err := range []error{device.Err, managerErr} {
			if errors.Is(err, verbs.ErrPermission) {
				return fail(cause(err), fixNodesCommand(), "# docker: --device "+nodes)
			}
		}
		return pass("the nodes in " + nodes + " can be opened")
	})
}

func fixNodesCommand() string {
	for _, pattern := range []string{"rdma_cm", "uverbs*"} {
		if found, _ := filepath.Glob(filepath.Join(nodes, pattern)); len(found) == 0 {
			return "sudo modprobe -a ib_uverbs rdma_ucm"
		}
	}
	return fmt.Sprintf("sudo chmod a+rw %s/rdma_cm %[1]s/uverbs*", nodes)
}

func (d *doctor) checkProviders() check {
	return checkEach(&d.devices, func(device verbs.DeviceInfo) check {
		switch err := device.Err; {
		case errors.Is(err, verbs.ErrNoProvider):
			return fail(cause(err), "sudo apt install ibverbs-providers  # or: sudo dnf install libibverbs", "# then restart your program")
		case err != nil && !errors.Is(err, syscall.ENOMEM): // the later checks explain ENOMEM
			return fail(explain(err), "sudo dmesg | tail  # the driver may say more")
		}
		return pass(device.Name + " has its provider library")
	})
}

type devicePort struct {
	device string
	verbs.PortInfo
}

func (p devicePort) String() string { return fmt.Sprintf("%s/%d", p.device, p.Number) }

// address returns an address with which to test the port, if it has one.
func (p devicePort) address() (netip.Addr, bool) {
	i := slices.IndexFunc(p.Addrs, netip.Addr.IsGlobalUnicast)
	if i < 0 {
		return netip.Addr{}, false
	}
	return p.Addrs[i], true
}

func (d *doctor) checkPorts() check {
	for _, device := range d.devices {
		for _, p := range device.Ports {
			d.ports = append(d.ports, devicePort{device.Name, p})
		}
	}
	if len(d.ports) == 0 {
		return fail("no device has a port", "rdma link show")
	}
	return checkEach(&d.ports, checkPort)
}

func checkPort(p devicePort) check {
	detail := fmt.Sprintf("%v is %s", p, p.State)
	switch {
	case p.State == "active":
		return pass(detail)
	case p.LinkLayer == "InfiniBand" && p.State != "down":
		return fail(detail+", and waits for a subnet manager", "sudo systemctl start opensm  # on one host of the fabric")
	case p.LinkLayer == "InfiniBand" || p.Interface == "":
		return fail(detail, "rdma link show "+p.String()+"  # and check the cable and the switch")
	}
	return fail(detail, "sudo ip link set "+p.Interface+" up  # if it is up, check the cable and the switch")
}

func (d *doctor) checkAddresses() check { return checkEach(&d.ports, checkPortAddress) }

func checkPortAddress(p devicePort) check {
	switch addr, ok := p.address(); {
	case ok:
		return pass(fmt.Sprintf("%v has %v on %s", p, addr, p.Interface))
	case interfaceIsHere(p.Interface):
		return fail(fmt.Sprintf("%v has no IP address on %s", p, p.Interface), "sudo ip address add ADDRESS/PREFIX dev "+p.Interface)
	case p.LinkLayer == "InfiniBand":
		return fail(p.String()+" has no IP-over-InfiniBand interface in this network namespace", "sudo modprobe ib_ipoib", "# docker: --network host")
	}
	return fail(p.String()+" has no interface in this network namespace", "# docker: --network host; Kubernetes: hostNetwork, or a macvlan or SR-IOV interface")
}

func interfaceIsHere(name string) bool {
	_, err := net.InterfaceByName(name)
	return err == nil
}

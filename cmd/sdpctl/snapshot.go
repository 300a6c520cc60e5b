package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"path"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp"
	"github.com/sdpnet/sdpnet/verbs"
)

// In modeSnapshot the server sends its snapshot as JSON, and closes.
const (
	modeSnapshot = 'q'
	maxSnapshot  = 256 << 10
)

// A snapshot is all that a report says of one host.
type snapshot struct {
	hostFacts
	// Port is the one that has the address in use, such as mlx5_0/1.
	Port     string   `json:"port,omitempty"`
	Usage    usage    `json:"usage"`
	Counters counters `json:"counters"`
	// Only a server has these: its transports, and its connections' latest errors.
	Listening []listening `json:"listening,omitempty"`
	Errors    []string    `json:"errors,omitempty"`
}

// hostFacts are gathered once, so that a client can't make a server run doctor.
type hostFacts struct {
	Sdpnet    string            `json:"sdpnet"`
	Go        string            `json:"go"`
	System    string            `json:"system"`
	Kernel    string            `json:"kernel"`
	CPUs      int               `json:"cpus"`
	PageSize  uint64            `json:"page_size_bytes"`
	RDMACore  string            `json:"rdma_core"`
	Libraries []string          `json:"libraries"`
	Settings  map[string]string `json:"settings"`
	Devices   []deviceFacts     `json:"devices"`
	Doctor    doctorReport      `json:"doctor"`
}

type deviceFacts struct {
	device
	PCI           string   `json:"pci_id,omitempty"`
	Board         string   `json:"board,omitempty"`
	Firmware      string   `json:"firmware,omitempty"`
	DriverVersion string   `json:"driver_version,omitempty"` // most drivers in the kernel's tree have none
	Rates         []string `json:"rates,omitempty"`          // of each port
}

// usage is what a process holds.
type usage struct {
	Connections int64 `json:"connections"`
	QueuePairs  int64 `json:"queue_pairs"`
	Descriptors int64 `json:"descriptors"`
	Goroutines  int64 `json:"goroutines"`
	Pinned      int64 `json:"pinned_bytes"`
}

// counters only ever grow. A dot follows the name of a group, as in "moves.stall".
type counters map[string]uint64

// since returns the counters that have grown, and by how much.
func (now counters) since(before counters) counters {
	grown := counters{}
	for name, n := range now {
		if n > before[name] {
			grown[name] = n - before[name]
		}
	}
	return grown
}

func gatherFacts() hostFacts {
	findings := diagnose() // which also loads the libraries
	infos, _ := verbs.Devices()
	facts := thisHost.facts(infos)
	facts.Doctor = findings
	return facts
}

func (h host) facts(infos []verbs.DeviceInfo) hostFacts {
	f := hostFacts{
		Go: runtime.Version(), System: runtime.GOOS + "/" + runtime.GOARCH, Kernel: h.read("proc/sys/kernel/osrelease"),
		CPUs: runtime.GOMAXPROCS(0), PageSize: h.pageSize, Libraries: h.libraries(), Settings: settings.Given(),
	}
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "(devel)" {
		f.Sdpnet = build.Main.Version // names the commit, if built in a clone
	}
	f.RDMACore, _ = h.rdmaCore()
	for _, d := range newDevicesReport(infos, nil).Devices {
		dir := path.Join(deviceClass, d.Name)
		facts := deviceFacts{device: d, Board: h.read(dir, "board_id"), Firmware: h.read(dir, "fw_ver")}
		// A software device's "device" link may lead to the NIC beneath it.
		if vendor := h.read(dir, "device/vendor"); vendor != "" && !d.Software {
			facts.PCI = strings.ReplaceAll(vendor+":"+h.read(dir, "device/device"), "0x", "")
			facts.DriverVersion = h.read(dir, "device/driver/module/version")
		}
		for _, p := range d.Ports {
			facts.Rates = append(facts.Rates, h.read(dir, "ports", strconv.Itoa(p.Number), "rate"))
		}
		f.Devices = append(f.Devices, facts)
	}
	return f
}

// snapshot adds the present state of this process, and of the port that has the local address.
func (h host) snapshot(facts hostFacts, local net.Addr) snapshot {
	stats := sdp.ReadStats()
	s := snapshot{hostFacts: facts, Counters: counters{}, Usage: usage{
		Descriptors: int64(len(h.list("proc/self/fd"))), Goroutines: int64(runtime.NumGoroutine()), Pinned: stats.PinnedBytes,
	}}
	for _, loads := range stats.Workers {
		for _, n := range loads {
			s.Usage.QueuePairs += int64(n)
		}
	}
	add := func(group string, counts counters) {
		for name, n := range counts {
			s.Counters[group+"."+name] = n
		}
	}
	for t, n := range stats.Transports {
		s.Usage.Connections += int64(n.Open)
		add(t.String(), counters{
			"dialed": n.Dialed, "accepted": n.Accepted, "read_bytes": n.BytesRead, "written_bytes": n.BytesWritten,
			"credit_stalls": n.CreditStalls, "memory_stalls": n.MemoryStalls,
		})
	}
	add("fallbacks", stats.Fallbacks)
	for t, n := range stats.Missed {
		s.Counters["missed."+t.String()] = n
	}
	add("failed_proofs", stats.FailedProofs)
	add("moves", stats.Moves)
	if device, number := facts.portWith(local); device != "" {
		s.Port = path.Join(device, number)
		add("port", h.portCounters(device, number))
	}
	return s
}

func (f hostFacts) portWith(local net.Addr) (device, number string) {
	addr, _ := netip.ParseAddrPort(fmt.Sprint(local))
	for _, d := range f.Devices {
		for _, p := range d.Ports {
			if slices.Contains(p.Addresses, addr.Addr()) {
				return d.Name, strconv.Itoa(p.Number)
			}
		}
	}
	return "", ""
}

// portCounters returns the device's own counts, among them retries and lost packets.
func (h host) portCounters(device, number string) counters {
	counts := counters{}
	for _, folder := range []string{"counters", "hw_counters"} {
		dir := path.Join(deviceClass, device, "ports", number, folder)
		for _, name := range h.list(dir) {
			if n, err := strconv.ParseUint(h.read(dir, name), 10, 64); err == nil {
				counts[name] = n
			}
		}
	}
	return counts
}

func (s snapshot) write(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false) // readSnapshot would blank the escapes
	return encoder.Encode(s)
}

var jsonEscape = regexp.MustCompile(`\\(u[[:xdigit:]]{4}|.)`)

// readSnapshot reads a peer's snapshot. It blanks whatever isn't printable before it
// decodes, escaped or not, so that no field can be overlooked.
func readSnapshot(r io.Reader) (s snapshot, err error) {
	raw, err := io.ReadAll(io.LimitReader(r, maxSnapshot+1))
	if err != nil {
		return s, err
	}
	if len(raw) > maxSnapshot {
		return s, fmt.Errorf("its description is over %s", formatSize(maxSnapshot))
	}
	text := jsonEscape.ReplaceAllStringFunc(string(raw), func(escape string) string {
		if strings.ContainsAny(escape[1:], `"\/`) {
			return escape
		}
		return " "
	})
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		return snapshot{}, fmt.Errorf("its description is not valid: %.200s", err.Error())
	}
	return s, nil
}

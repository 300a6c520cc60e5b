package main

import (
	"cmp"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sdpnet/sdpnet/verbs"
)

const devicesHelp = `Usage: sdpctl devices [FLAG]...

Lists every RDMA device, with a line for each port. MTU is that of RDMA packets,
not of the interface. INLINE is the most bytes that a send carries inline.

Exit status: 0 if this process can open a device, 1 if not.
`

type devicesReport struct {
	Devices []device `json:"devices"`
	Error   string   `json:"error,omitempty"`
}

type device struct {
	Name     string `json:"name"`
	Driver   string `json:"driver"`
	Software bool   `json:"software"`
	OnCard   string `json:"on_card,omitempty"`
	IWARP    bool   `json:"iwarp"`
	Inline   int    `json:"inline_bytes"`
	Ports    []port `json:"ports"`
	Error    string `json:"error,omitempty"`
}

type port struct {
	Number    int          `json:"number"`
	LinkLayer string       `json:"link_layer"`
	State     string       `json:"state"`
	Interface string       `json:"interface"`
	Addresses []netip.Addr `json:"addresses"`
	MTU       int          `json:"mtu"`
}

func defineDevices(*flag.FlagSet) action {
	return func(out *output, args []string) error {
		if err := noArguments(args); err != nil {
			return err
		}
		infos, err := verbs.Devices()
		return out.finish(newDevicesReport(infos, err), err == nil)
	}
}

func newDevicesReport(infos []verbs.DeviceInfo, err error) devicesReport {
	r := devicesReport{Devices: []device{}, Error: explain(err)}
	for _, info := range infos {
		d := device{
			Name: info.Name, Driver: info.Driver, Software: info.Software, OnCard: info.OnCard,
			IWARP: info.IWARP, Inline: info.Inline, Ports: []port{}, Error: explain(info.Err),
		}
		for _, p := range info.Ports {
			d.Ports = append(d.Ports, port{
				Number: p.Number, LinkLayer: p.LinkLayer, State: p.State, Interface: p.Interface,
				Addresses: append([]netip.Addr{}, p.Addrs...), MTU: p.MTU,
			})
		}
		r.Devices = append(r.Devices, d)
	}
	return r
}

func (r devicesReport) printText(out *output) {
	if len(r.Devices) == 0 {
		out.printf("%s\n", r.Error)
		return
	}
	rows := [][]string{{"DEVICE", "DRIVER", "KIND", "PORT", "LINK", "STATE", "INTERFACE", "MTU", "INLINE", "ADDRESSES"}}
	for _, d := range r.Devices {
		rows = append(rows, d.rows()...)
	}
	out.table(rows)
	for _, d := range r.Devices {
		if d.OnCard != "" {
			out.printf("\n%s\n", softwareOnNICWarning(d.Name, d.OnCard))
		}
		if d.Error != "" {
			out.printf("\n%s can't be used: %s\n", d.Name, d.Error)
		}
	}
}

func (d device) rows() (rows [][]string) {
	kind, inline := "card", strconv.Itoa(d.Inline)
	if d.Software {
		kind = "software"
	}
	if d.Error != "" {
		inline = ""
	}
	ports := d.Ports
	if len(ports) == 0 {
		ports = []port{{}}
	}
	for _, p := range ports {
		// Every interface has a link-local address, which tells the reader nothing.
		addresses := slices.DeleteFunc(slices.Clone(p.Addresses), netip.Addr.IsLinkLocalUnicast)
		link := p.LinkLayer
		if d.IWARP {
			link += "/iWARP"
		}
		row := []string{d.Name, d.Driver, kind, unlessZero(p.Number), link, p.State, p.Interface, unlessZero(p.MTU), inline, join(addresses, " ")}
		for i := range row {
			row[i] = cmp.Or(row[i], "-")
		}
		rows = append(rows, row)
	}
	return rows
}

func unlessZero(n int) string {
	if n == 0 {
		return ""
	}
	return strconv.Itoa(n)
}

func softwareOnNICWarning(software, nic string) string {
	return fmt.Sprintf("%s is a software device on a port of the card %s, and may take the card's traffic", software, nic)
}

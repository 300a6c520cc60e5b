package limits

import (
	"math/rand/v2"
	"sync/atomic"
)

// EphemeralPorts returns the range from which the kernel picks source ports.
func EphemeralPorts() (low, high uint16) {
	if r := Numbers("/proc/sys/net/ipv4/ip_local_port_range"); len(r) == 2 {
		return uint16(r[0]), uint16(r[1])
	}
	return 32768, 60999 // Linux's default
}

var recentPorts = cached[[2]uint16]{read: func(*rootFS) (ports [2]uint16, confined bool) {
	ports[0], ports[1] = EphemeralPorts()
	return ports, false
}}

// RecentEphemeralPorts is EphemeralPorts as it was at most a second ago.
func RecentEphemeralPorts() (low, high uint16) {
	ports := recentPorts.get()
	return ports[0], ports[1]
}

// A PortPicker hands out source ports in turn, from a random start. Transports use it to
// keep out of the ephemeral range, so that their clients differ from a listener's TCP clients.
type PortPicker struct {
	first, gapStart, gapSize uint32
	next                     atomic.Uint32
}

// NewPortPicker returns a picker of the ports from first up, but for gapSize of them from gapStart.
func NewPortPicker(first, gapStart, gapSize int) *PortPicker {
	p := &PortPicker{first: uint32(first), gapStart: uint32(gapStart), gapSize: uint32(gapSize)}
	p.Skip()
	return p
}

// Pick returns the next port, or 0 if the picker has none at all.
func (p *PortPicker) Pick() uint16 {
	count := 1<<16 - p.first - p.gapSize
	if count == 0 {
		return 0
	}
	port := p.first + p.next.Add(1)%count
	if port >= p.gapStart {
		port += p.gapSize
	}
	return uint16(port)
}

// Skip moves on at random. It is for when a port is in use, since another process has
// then probably taken the next ones too.
func (p *PortPicker) Skip() { p.next.Add(rand.Uint32()) }

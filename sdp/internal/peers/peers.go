// Package peers remembers which hosts answer over RDMA, so that only the first
// dial to a silent one pays for finding out.
package peers

import (
	"context"
	"net/netip"
	"sync"
	"time"
)

const (
	firstPatience = 500 * time.Millisecond
	knownPatience = 5 * time.Second // for a host that has answered lately
	lately        = time.Minute

	probeTimeout  = 2 * time.Second
	firstInterval = time.Second
	lastInterval  = time.Minute
	forgetAfter   = 10 * time.Minute // with no dial to a silent host

	maxHosts  = 4096
	maxProbes = 16 // at once
)

// A Probe returns nil if the host answers a request to the port.
type Probe func(ctx context.Context, port uint16) error

// A Table is a bounded memory of hosts. The zero value is empty.
type Table struct {
	mu      sync.Mutex
	hosts   map[netip.Addr]*host
	probing int
}

// A host has either answered or been silent. A change makes a new one.
type host struct {
	answered time.Time
	wanted   time.Time   // when a dial last passed it over
	port     uint16      // that dial's; it may be one stopped program that is silent
	timer    *time.Timer // for the next probe, if it is silent
}

// Skip reports whether the host is known to be silent.
func (t *Table) Skip(to netip.AddrPort) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.hosts[to.Addr()]
	if h == nil || h.timer == nil {
		return false
	}
	h.wanted, h.port = time.Now(), to.Port()
	return true
}

// Patience returns how long a dial should wait for the host's answer.
func (t *Table) Patience(addr netip.Addr) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if h := t.hosts[addr]; h != nil && time.Since(h.answered) < lately {
		return knownPatience
	}
	return firstPatience
}

// Answered records an answer from the host, even a refusal.
func (t *Table) Answered(addr netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.put(addr, &host{answered: time.Now()})
}

// Silent records that a dial which began at start had no answer. The host is then
// skipped until a probe gets through, unless it has answered another dial since,
// or had answered lately and was not given its time.
func (t *Table) Silent(to netip.AddrPort, start time.Time, probe Probe) {
	addr := to.Addr()
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := t.hosts[addr]; old != nil && (old.timer != nil || old.answered.After(start) ||
		time.Since(old.answered) < lately && time.Since(start) < knownPatience) {
		return
	}
	h, interval := &host{wanted: time.Now(), port: to.Port()}, firstInterval
	h.timer = time.AfterFunc(0, func() {
		port, ok := t.startProbe(addr, h)
		if !ok {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
		defer cancel()
		err := probe(ctx, port)

		t.mu.Lock()
		defer t.mu.Unlock()
		t.probing--
		if err == nil {
			t.put(addr, &host{answered: time.Now()})
		} else if t.hosts[addr] == h {
			next := interval
			interval = min(2*interval, lastInterval)
			h.timer.Reset(next)
		}
	})
	t.put(addr, h)
}

func (t *Table) startProbe(addr netip.Addr, h *host) (port uint16, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.hosts[addr] != h:
	case time.Since(h.wanted) > forgetAfter:
		delete(t.hosts, addr)
	case t.probing >= maxProbes:
		h.timer.Reset(probeTimeout)
	default:
		t.probing++
		return h.port, true
	}
	return 0, false
}

// Forget empties the table, which ends its probing.
func (t *Table) Forget() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for addr := range t.hosts {
		t.drop(addr)
	}
}

func (t *Table) put(addr netip.Addr, h *host) {
	if t.hosts == nil {
		t.hosts = map[netip.Addr]*host{}
	}
	t.drop(addr)
	for other := range t.hosts {
		if len(t.hosts) < maxHosts {
			break
		}
		t.drop(other) // the order is random, which is fair enough
	}
	t.hosts[addr] = h
}

func (t *Table) drop(addr netip.Addr) {
	if h := t.hosts[addr]; h != nil && h.timer != nil {
		h.timer.Stop()
	}
	delete(t.hosts, addr)
}

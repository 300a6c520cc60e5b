// Package fake is a strict RDMA network in memory, on which the real
// transports run in plain tests.
//
// It refuses what hardware refuses and Soft-RoCE forgives. A broken rule fails the
// call or the request that broke it and is recorded, so a test should end by
// checking that [Network.Violations] is empty and [Host.Live] is zero. What a
// correct program can run into, such as a dead peer, a removed device or a call
// that races with the Close of anything but a QP or CQ, is only an error.
//
// The lock order is Network.mu, a connection's connMu, a CQ or an MR, then a
// channel or a watcher. The data path never takes Network.mu.
package fake

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A Network is a set of hosts that can all reach each other.
type Network struct {
	inBubble bool
	link     atomic.Pointer[Link]

	// mu guards the state of hosts, devices, managers and ids, and the making
	// and closing of everything else.
	mu     sync.Mutex
	hosts  []*Host
	owners map[netip.Addr]*nic

	logMu sync.Mutex
	log   []violation
}

type violation struct {
	host *Host
	err  error
}

// NewNetwork returns a network with no hosts.
func NewNetwork() *Network {
	return &Network{owners: map[netip.Addr]*nic{}, inBubble: realtime.InBubble()}
}

// onNetworkClock runs f, which starts a timer or a goroutine. If the network was made
// outside any synctest bubble, f runs outside the caller's bubble too, because
// hardware does not follow virtual time.
func (n *Network) onNetworkClock(f func()) {
	if n.inBubble {
		f()
	} else {
		realtime.Do(f)
	}
}

// Violations returns every rule that has been broken, oldest first.
func (n *Network) Violations() []error { return n.violations(nil) }

// Violations returns the rules that this host has broken. A message that the
// receiving device refuses counts against its sender.
func (h *Host) Violations() []error { return h.net.violations(h) }

func (n *Network) violations(only *Host) []error {
	n.logMu.Lock()
	defer n.logMu.Unlock()
	var errs []error
	for _, v := range n.log {
		if only == nil || v.host == only {
			errs = append(errs, v.err)
		}
	}
	return errs
}

// violate records a broken rule and returns it, wrapping cause.
func (h *Host) violate(cause error, format string, args ...any) error {
	err := fmt.Errorf("fake device: %s: %s: %w", h.name, fmt.Sprintf(format, args...), cause)
	if !h.opts.Unchecked {
		h.net.logMu.Lock()
		defer h.net.logMu.Unlock()
		h.net.log = append(h.net.log, violation{h, err})
	}
	return err
}

// failure returns an error that a correct program can meet, so it is not recorded.
func failure(what string, cause error) error { return fmt.Errorf("fake device: %s: %w", what, cause) }

// canonical returns the form of a in which addresses are compared.
func canonical(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

func without[T comparable](s []T, v T) []T {
	return slices.DeleteFunc(s, func(e T) bool { return e == v })
}

type set[T comparable] map[T]struct{}

func (s set[T]) add(v T) { s[v] = struct{}{} }

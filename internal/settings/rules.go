package settings

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
)

// A Role is the end of a connection that a rule is for.
type Role uint8

// The roles. A rule for "any" has both bits.
const (
	Dial Role = 1 << iota
	Listen
)

// A Rule is one rule of SDP_RULES. docs/rules.md describes them to users.
type Rule struct {
	// Transports are those that the rule allows. If empty, it leaves them to SDP_TRANSPORTS.
	Transports TransportSet

	roles  Role
	prefix netip.Prefix // the zero value stands for every address
	ports  portRange
	place  string // such as "rule 2", or `line 7 of "/etc/sdp.rules"`
	text   string // in lower case, with single spaces
}

// String says where the rule is, and quotes it. A valid rule has only printable characters.
func (r *Rule) String() string { return fmt.Sprintf("%s (%s)", r.place, r.text) }

// A portRange includes both its ends. Only allPorts has port 0, with which a listener asks for any port.
type portRange struct{ first, last uint16 }

var allPorts = portRange{0, math.MaxUint16}

func (p portRange) covers(other portRange) bool {
	return p.first <= other.first && other.last <= p.last
}

// Rules are the rules of SDP_RULES, in order.
type Rules []Rule

// Match returns the first rule for a dial to addr or a listener on it, or else nil. A listener's
// address is the wildcard if it is unspecified or zero.
func (rules Rules) Match(role Role, addr netip.AddrPort) *Rule {
	ip, port := addr.Addr().Unmap().WithZone(""), portRange{addr.Port(), addr.Port()}
	wildcard := !ip.IsValid() || ip.IsUnspecified()
	if wildcard && role == Dial { // The kernel takes that for this host.
		if wildcard = false; ip.Is6() {
			ip = netip.IPv6Loopback()
		} else {
			ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
	}
	for i := range rules {
		r := &rules[i]
		if r.roles&role == 0 || !r.ports.covers(port) {
			continue
		}
		if !r.prefix.IsValid() || wildcard && r.namesWildcard() || !wildcard && r.prefix.Contains(ip) {
			return r
		}
	}
	return nil
}

// namesWildcard reports whether the rule's address is 0.0.0.0 or ::, alone or with /0. The family
// makes no difference, since package net serves both from a listener on either.
func (r *Rule) namesWildcard() bool {
	return r.prefix.Addr().IsUnspecified() && (r.prefix.Bits() == 0 || r.prefix.IsSingleIP())
}

// Hidden returns the first rule that can never match because of a single earlier one, and that one.
func (rules Rules) Hidden() (hidden, by *Rule) {
	for i := range rules {
		for j := range i {
			if rules[j].covers(&rules[i]) {
				return &rules[i], &rules[j]
			}
		}
	}
	return nil, nil
}

// Excluding separates the rules that keep connections off a transport from the others. A rule
// that can never match keeps none off.
func (rules Rules) Excluding(t Transport) (excluding, others Rules) {
	for i, r := range rules {
		if r.Transports == 0 || r.Transports.Has(t) || slices.ContainsFunc(rules[:i], func(earlier Rule) bool { return earlier.covers(&rules[i]) }) {
			others = append(others, r)
		} else {
			excluding = append(excluding, r)
		}
	}
	return excluding, others
}

func (r *Rule) covers(other *Rule) bool {
	switch {
	case other.roles&^r.roles != 0 || !r.ports.covers(other.ports):
		return false
	case !r.prefix.IsValid():
		return true
	case other.namesWildcard() && !r.namesWildcard():
		return false
	}
	return r.prefix.Bits() <= other.prefix.Bits() && r.prefix.Contains(other.prefix.Addr())
}

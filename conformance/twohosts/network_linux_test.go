package twohosts

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// newAddress returns an unused address in the subnet of like.
func (p *pair) newAddress(like netip.Addr) netip.Addr {
	b := like.AsSlice()
	b[len(b)-1] = byte(100 + p.addresses.Add(1))
	address, _ := netip.AddrFromSlice(b)
	return address
}

// addAddress gives eth0 another address. It is deprecated, so that it is never
// chosen as the source for another host.
func (g *guest) addAddress(t *testing.T, address netip.Addr) (remove func()) {
	t.Helper()
	prefix := netip.PrefixFrom(address, 64)
	if address.Is4() {
		prefix = netip.PrefixFrom(address, 24)
	}
	return g.Change(t, fmt.Sprintf("ip address add %v dev eth0 preferred_lft 0", prefix), fmt.Sprintf("ip address del %v dev eth0", prefix))
}

func (g *guest) setMTU(t *testing.T, mtu int) (undo func()) {
	t.Helper()
	return g.Change(t, fmt.Sprint("ip link set eth0 mtu ", mtu), "ip link set eth0 mtu 4200")
}

// drop discards the packets to and from s that match, as they arrive at the guests
// given. Their senders learn nothing, as when a switch loses them.
func (s *service) drop(t *testing.T, match string, at ...*guest) (mend func()) {
	t.Helper()
	family := "ip6"
	if s.host.Is4() {
		family = "ip"
	}
	var undo []func()
	for _, g := range at {
		undo = append(undo, g.Nft(t, "filter hook prerouting",
			fmt.Sprintf("%s daddr %v %s drop", family, s.host, match), fmt.Sprintf("%s saddr %v %s drop", family, s.host, match)))
	}
	return func() {
		for _, remove := range undo {
			remove()
		}
	}
}

// impair sends the packets of each IPv4 service, in both directions, through a netem
// of its own. It returns a function for each that sets that netem's options. As with
// emulate, call it while the wire is quiet.
func (p *pair) impair(t *testing.T, services ...*service) (set []func(t *testing.T, options string)) {
	t.Helper()
	sides := map[*guest]string{p.a: "src", p.b: "dst"}
	for g := range sides {
		g.Change(t, fmt.Sprintf("tc qdisc add dev eth0 root handle 1: prio bands %d priomap %s", 1+len(services), strings.Repeat("0 ", 16)),
			"tc qdisc del dev eth0 root")
	}
	for i, s := range services {
		netem := fmt.Sprintf("dev eth0 parent 1:%d netem limit 100000 ", i+2)
		for g, side := range sides {
			g.Run(t, "tc qdisc add "+netem)
			g.Run(t, fmt.Sprintf("tc filter add dev eth0 parent 1: protocol ip u32 match ip %s %v flowid 1:%d", side, s.host, i+2))
		}
		set = append(set, func(t *testing.T, options string) {
			for g := range sides {
				g.Run(t, "tc qdisc change "+netem+options)
			}
		})
	}
	return set
}

// sockets lists the TCP sockets that a filter for ss selects, whatever their state.
func (g *guest) sockets(t *testing.T, filter string) (lines []string) {
	t.Helper()
	for line := range strings.Lines(g.Run(t, "ss --no-header --tcp --all --numeric "+filter).Value) {
		lines = append(lines, line)
	}
	return lines
}

// cases are subtests, by name.
type cases map[string]func(*testing.T)

// together runs subtests at the same time. t.Parallel would run only as many as this
// machine has processors.
func together(t *testing.T, all cases) {
	var running sync.WaitGroup
	for name, test := range all {
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
}

// form chooses between a test's long and short forms. testkit.Size would always take
// the long one, since these tests run outside the guests.
func form[T int | time.Duration](long, short T) T {
	if testkit.Long() {
		return long
	}
	return short
}

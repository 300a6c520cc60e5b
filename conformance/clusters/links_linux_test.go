package clusters

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/guests"
)

// This file learns each connection's transport from the guests' kernels, since an
// unedited program can't be asked.

// A link is two processes, by name and in order.
type link [2]string

func between(a, b string) link { return link{min(a, b), max(a, b)} }

// A count is the connections of a link, by what the kernel holds for them.
type count struct{ shm, rdma, tcp int }

func (n count) String() string { return fmt.Sprintf("(%d shm, %d rdma, %d tcp)", n.shm, n.rdma, n.tcp) }

type links map[link]count

// An end is one side of a connection. Its addresses are the other side's, swapped.
type end struct{ process, local, remote string }

// pairUp returns the link of each connection whose two ends are both there.
func pairUp(ends []end) (found []link) {
	owners := map[[2]string]string{}
	for _, e := range ends {
		if other, ok := owners[[2]string{e.remote, e.local}]; ok {
			found = append(found, between(e.process, other))
		}
		owners[[2]string{e.local, e.remote}] = e.process
	}
	return found
}

var (
	// A shm connection has a pair of Unix sockets, whose addresses here are their inodes.
	shmLine = regexp.MustCompile(`(?m)@sdpnet/\S+ +(\d+) +\S+ +(\d+) +users:\(\("([^"]+)"`)
	tcpLine = regexp.MustCompile(`(?m)(\S+:\d+) +(\S+:\d+) +users:\(\("([^"]+)"`)

	// A dual-stack listener's sockets have IPv4 addresses in IPv6's form.
	unmap = strings.NewReplacer("::ffff:", "", "[", "", "]", "").Replace
)

func socketEnds(t *testing.T, g *guests.Guest, family string, line *regexp.Regexp) (ends []end) {
	t.Helper()
	for _, m := range line.FindAllStringSubmatch(g.Run(t, "ss --numeric --processes "+family+" state established").Value, -1) {
		ends = append(ends, end{process: m[3], local: unmap(m[1]), remote: unmap(m[2])})
	}
	return ends
}

func rdmaEnds(t *testing.T, g *guests.Guest) (ends []end) {
	t.Helper()
	type cmID struct {
		State, Comm string
		Local       string `json:"src-addr"`
		Remote      string `json:"dst-addr"`
	}
	for _, id := range guests.Query[cmID](t, g, "rdma -j resource show cm_id") {
		if id.State == "CONNECT" {
			ends = append(ends, end{process: id.Comm, local: unmap(id.Local), remote: unmap(id.Remote)})
		}
	}
	return ends
}

// links counts the connections that are open now.
func (c *cluster) links(t *testing.T) links {
	t.Helper()
	all := links{}
	add := func(ends []end, field func(*count) *int) {
		for _, l := range pairUp(ends) {
			n := all[l]
			*field(&n)++
			all[l] = n
		}
	}
	var rdma, tcp []end
	for _, g := range []*guests.Guest{c.A, c.B} {
		add(socketEnds(t, g, "--unix", shmLine), func(n *count) *int { return &n.shm })
		rdma, tcp = append(rdma, rdmaEnds(t, g)...), append(tcp, socketEnds(t, g, "--tcp", tcpLine)...)
	}
	add(rdma, func(n *count) *int { return &n.rdma })
	add(tcp, func(n *count) *int { return &n.tcp })
	return all
}

// everyone returns the members and the client.
func (c *cluster) everyone() []*member {
	return append([]*member{{name: filepath.Base(os.Args[0]), guest: c.B}}, c.members...)
}

// check requires a link between each two processes. All of its connections must be on
// shm within a guest, and on rdma between the guests. An rdma connection has one TCP
// companion, so any further TCP connection is a plain one.
func (now links) check(processes []*member) (err error) {
	for i, a := range processes {
		for _, b := range processes[:i] {
			got := now[between(a.name, b.name)]
			want := count{shm: max(got.shm, 1)}
			if a.guest != b.guest {
				want = count{rdma: max(got.tcp, 1), tcp: max(got.tcp, 1)}
			}
			if got != want {
				err = errors.Join(err, fmt.Errorf("%s and %s have %v, and should have %v", a.name, b.name, got, want))
			}
		}
	}
	return err
}

var bytesReceived = regexp.MustCompile(`(\S+:\d+) +(\S+:\d+) .*\bbytes_received:(\d+)`)

// A socket is a TCP socket, by its addresses.
type socket struct{ local, remote netip.AddrPort }

// tcpBytes returns what each open TCP socket of the guests has received so far.
func (c *cluster) tcpBytes(t *testing.T) map[socket]int {
	t.Helper()
	sockets := map[socket]int{}
	for _, g := range []*guests.Guest{c.A, c.B} {
		for _, m := range bytesReceived.FindAllStringSubmatch(g.Run(t, "ss --numeric --oneline --info --tcp state established").Value, -1) {
			n, err := strconv.Atoi(m[3])
			require.NoError(t, err)
			sockets[socket{netip.MustParseAddrPort(unmap(m[1])), netip.MustParseAddrPort(unmap(m[2]))}] = n
		}
	}
	return sockets
}

// redialPlainLinks waits for the mesh. Three kinds of dial end on TCP for good: one during a cut,
// one that RDMA refuses just before the listener opens, and one whose timeout is too short for an
// emulated guest. This resets those connections, so that they are dialled again, and never one
// of the old. A fallback for any other reason still fails the test, when kill reads the log.
func (c *cluster) redialPlainLinks(t *testing.T, processes []*member, old map[socket]int) {
	t.Helper()
	c.awaitMesh(t)
	// A companion has carried little but its proof, and a plain connection at least a greeting.
	const proofBytes = 96
	isServed := func(s socket) bool {
		return slices.ContainsFunc(c.members, func(m *member) bool {
			return slices.Contains([]netip.AddrPort{m.peer, m.client}, s.local) || slices.Contains([]netip.AddrPort{m.peer, m.client}, s.remote)
		})
	}
	guestOf := map[netip.Addr]*guests.Guest{guests.A4: c.A, guests.B4: c.B}
	testkit.EventuallyNoError(t, func() error {
		err := c.links(t).check(processes)
		if err == nil {
			return nil
		}
		for s, n := range c.tcpBytes(t) {
			if _, isOld := old[s]; !isOld && isServed(s) && n > proofBytes {
				t.Logf("resetting the plain TCP connection from %v to %v", s.local, s.remote)
				guestOf[s.local.Addr()].Run(t, fmt.Sprintf("ss --kill --tcp sport = %d dport = %d", s.local.Port(), s.remote.Port()))
			}
		}
		time.Sleep(2 * time.Second) // The members need the processor for their dials.
		c.awaitMesh(t)
		return err
	})
}

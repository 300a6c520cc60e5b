package inspect

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
)

// A socket is what the kernel says about a TCP connection. Its counts are of sequence numbers, so
// they include one for each SYN and FIN.
type socket struct {
	local, remote          netip.AddrPort
	inode                  uint64
	state                  uint8
	unread, unacknowledged uint64
	counted                bool // received and acknowledged are known
	received, acknowledged uint64
}

// A socketSet has the TCP connections of one network namespace.
type socketSet struct {
	byInode     map[inodeKey]*socket
	byAddresses map[[2]netip.AddrPort]*socket
}

// An inodeKey has an address too, since the subflows of a Multipath TCP socket share its inode.
type inodeKey struct {
	inode uint64
	local netip.AddrPort
}

// A socketCache holds the sets that one look has needed, by namespace.
type socketCache map[uint64]*socketSet

func (c socketCache) of(t *table) (*socketSet, error) {
	if set := c[t.network]; set != nil {
		return set, nil
	}
	sockets, err := askSockDiag(t.namespace, t.network)
	if err != nil {
		sockets, err = readProcNet(t.PID)
	}
	if err != nil {
		return nil, aboutProcess(t.PID, fmt.Errorf("asking the kernel about its TCP connections: %w", err))
	}
	set := &socketSet{map[inodeKey]*socket{}, map[[2]netip.AddrPort]*socket{}}
	for i, s := range sockets {
		set.byInode[inodeKey{s.inode, s.local}] = &sockets[i]
		set.byAddresses[[2]netip.AddrPort{s.local, s.remote}] = &sockets[i]
	}
	c[t.network] = set
	return set, nil
}

func withoutZone(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().WithZone(""), a.Port())
}

// addSockets completes the connections that are on TCP, and drops those that have closed.
func (t *table) addSockets(cache socketCache) error {
	tcp := settings.TCP.String()
	if !slices.ContainsFunc(t.Conns, func(c Conn) bool { return c.Transport == tcp }) {
		return nil
	}
	set, err := cache.of(t)
	if err != nil {
		return err
	}
	open := t.Conns[:0]
	for _, c := range t.Conns {
		local, remote := withoutZone(c.Local), withoutZone(c.Remote)
		if c.origin.transport == settings.TCP {
			// A load balancer in the kernel may hide from a dialler where it is connected to, and its own port says enough.
			s := set.byInode[inodeKey{c.origin.inode, local}]
			if s == nil || c.origin.inode == 0 || c.origin.kind == conntable.Accepted && s.remote != remote {
				continue
			}
			s.describe(&c)
		} else if s := set.byAddresses[[2]netip.AddrPort{local, remote}]; s != nil && c.Transport == tcp && c.SendQueue != nil {
			*c.SendQueue += s.unacknowledged
			*c.ReceiveQueue += s.unread
		}
		open = append(open, c)
	}
	t.Conns = open
	return nil
}

// describe fills in a plain TCP connection.
func (s *socket) describe(c *Conn) {
	var state conntable.State
	var syn, finReceived, finSent, finUnacknowledged uint64
	if c.origin.kind == conntable.Dialed {
		syn = 1
	}
	switch s.state {
	case unix.BPF_TCP_CLOSE_WAIT:
		state, finReceived = conntable.ReadEnded, 1
	case unix.BPF_TCP_FIN_WAIT1:
		state, finSent, finUnacknowledged = conntable.WriteEnded, 1, 1
	case unix.BPF_TCP_FIN_WAIT2:
		state, finSent = conntable.WriteEnded, 1
	case unix.BPF_TCP_CLOSING, unix.BPF_TCP_LAST_ACK:
		state, finReceived, finSent, finUnacknowledged = conntable.ReadEnded|conntable.WriteEnded, 1, 1, 1
	}
	c.State = stateName(state)
	c.ReceiveQueue, c.SendQueue = new(less(s.unread, finReceived)), new(less(s.unacknowledged, finUnacknowledged))
	if s.counted {
		c.BytesRead = new(less(s.received, finReceived+*c.ReceiveQueue))
		c.BytesWritten = new(less(s.acknowledged+s.unacknowledged, syn+finSent))
	}
}

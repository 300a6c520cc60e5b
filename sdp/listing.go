package sdp

import (
	"net"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file puts connections into the table that sdpctl conns reads. listing_listener.go does so for listeners.

// These say why a connection is on TCP where no dial of ours has fallen back.
const (
	reasonTCPOnly   = "tcp-only"  // no other transport was allowed
	reasonRule      = "rule"      // the same, by a rule of SDP_RULES
	reasonMultipath = "multipath" // the program asked package net for Multipath TCP
	reasonClient    = "client"    // the client came that way, and only it knows why
)

// A byteCounter counts the bytes of one direction. While the connection is listed, the count is in its row.
type byteCounter struct {
	at    *conntable.Counter // changed only while nothing adds, and with the listing's lock
	start uint64             // what earlier connections have left there
	own   conntable.Counter
}

func (b *byteCounter) add(n int)     { b.at.Add(n) }
func (b *byteCounter) count() uint64 { return b.at.Load() - b.start }

func (b *byteCounter) moveTo(c *conntable.Counter) { b.at, b.start = c, c.Load() }

func (b *byteCounter) moveBack() {
	b.at, b.start = &b.own, -b.count() // own is 0, so count wraps round to the same value
}

// A listing is a connection's place in the table.
type listing struct {
	table *conntable.Table

	mu  sync.Mutex
	row *conntable.Row // nil unless it is listed
}

// list gives a new connection a row, before the program has it.
func (sc scope) list(c *conn) {
	c.in.bytes.at, c.out.bytes.at = &c.in.bytes.own, &c.out.bytes.own
	if sc.env.NoInspect {
		return
	}
	kind := conntable.Dialed
	if c.acceptedBy != nil {
		kind = conntable.Accepted
	}
	_, peer := c.stream.Addrs()
	row := sc.table.Add(conntable.Conn{
		Kind: kind, Transport: c.stream.Transport(), Local: c.addrs.local, Remote: c.addrs.remote, PeerPort: peer.Port(),
	})
	if row == nil {
		return
	}
	c.listing.table, c.listing.row = &sc.table, row
	c.in.bytes.moveTo(&row.Read)
	c.out.bytes.moveTo(&row.Written)
	transport.Publish(c.stream, row)
}

// unlist is called once no Read or Write can run, with loanMu held.
func (c *conn) unlist() {
	c.listing.mu.Lock()
	defer c.listing.mu.Unlock()
	if row := c.listing.row; row != nil {
		transport.Publish(c.stream, nil)
		c.in.bytes.moveBack()
		c.out.bytes.moveBack()
		c.listing.row = nil
		c.listing.table.Remove(row)
	}
}

// mark shows a change of the connection's state.
func (l *listing) mark(state conntable.State) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.row != nil {
		l.row.State.Or(uint32(state))
	}
}

func (c *conn) bytesMoved() (read, written uint64) {
	c.listing.mu.Lock()
	defer c.listing.mu.Unlock()
	return c.in.bytes.count(), c.out.bytes.count()
}

// whyOnlyTCP returns the reason for a connection that could have had no other transport.
func (sc *scope) whyOnlyTCP() string {
	if sc.rule != nil && sc.rule.Transports != 0 {
		return reasonRule
	}
	return reasonTCPOnly
}

// dialedTCP counts and lists a plain connection.
func (sc scope) dialedTCP(c net.Conn, reason string) {
	sc.counters.dialed[TCP].Add(1)
	sc.listTCP(c, conntable.Dialed, reason)
}

// acceptedTCP counts and lists a plain connection.
func (sc scope) acceptedTCP(c net.Conn) {
	sc.counters.accepted[TCP].Add(1)
	if sc.Allowed == settings.TCP.Only() {
		sc.listTCP(c, conntable.Accepted, sc.whyOnlyTCP())
	} else {
		sc.listTCP(c, conntable.Accepted, reasonClient)
	}
}

// listTCP makes no system call, allocates nothing and keeps no pointer to c.
func (sc scope) listTCP(c net.Conn, kind conntable.Kind, reason string) {
	tcp, ok := c.(*net.TCPConn)
	if !ok || sc.env.NoInspect {
		return
	}
	local, _ := tcp.LocalAddr().(*net.TCPAddr)
	remote, _ := tcp.RemoteAddr().(*net.TCPAddr)
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			sc.table.AddTCP(conntable.Conn{
				Kind: kind, Transport: settings.TCP, Local: addrPort(local), Remote: addrPort(remote), Reason: reason,
			}, int(fd))
		})
	}
}

// totals names the counters for the table's header.
func (k *counters) totals() (all []conntable.Total) {
	add := func(name, label string, value *atomic.Uint64) {
		all = append(all, conntable.Total{Name: name, Label: label, Value: value})
	}
	for t := range settings.AllTransports.All() {
		add(conntable.TotalDialed, t.String(), &k.dialed[t])
		add(conntable.TotalAccepted, t.String(), &k.accepted[t])
		if t != settings.TCP {
			add(conntable.TotalMissed, t.String(), &k.missed[t])
		}
	}
	for reason := range transport.Reasons {
		add(conntable.TotalFallbacks, reason.String(), &k.fallbacks[reason])
	}
	for failure := range companion.Failures {
		add(conntable.TotalFailedProofs, failure.String(), &k.failedProofs[failure])
	}
	for move := range transport.Moves {
		add(conntable.TotalMoves, move.String(), &k.moves[move])
	}
	add(conntable.TotalDialWaits, "", &k.dialWaits)
	add(conntable.TotalDialWaitTime, "", &k.dialWaitTime)
	return all
}

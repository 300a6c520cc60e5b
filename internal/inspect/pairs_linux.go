package inspect

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
)

// A shared-memory peer fills and drains the rings without the other end running, so neither end
// can keep a count of what they hold. It is what one end has written and the other has not read.

// A pairKey is the same for the two ends of a shared-memory connection.
type pairKey struct {
	network          uint64
	dialler, service netip.AddrPort
}

type end struct {
	*Conn
	table *table
}

// pairUp sets the queues of the shared-memory connections that have both ends in the tables, and
// reports whether all have.
func pairUp(tables []*table) (all bool) {
	pairs := map[pairKey][2]end{}
	for _, t := range tables {
		for i := range t.Conns {
			c := &t.Conns[i]
			if c.origin.transport != settings.SharedMemory {
				continue
			}
			key, role := pairKey{t.network, c.Local, c.Remote}, 0
			if c.origin.kind == conntable.Accepted {
				key, role = pairKey{t.network, netip.AddrPortFrom(c.Remote.Addr(), c.origin.peerPort), c.Local}, 1
			}
			// A server may still have an older connection from the same port, whose client has closed. The newer comes later.
			pair := pairs[key]
			pair[role] = end{c, t}
			pairs[key] = pair
		}
	}
	all = true
	for _, pair := range pairs {
		if pair[0].Conn == nil || pair[1].Conn == nil {
			all = false
		} else {
			setQueues(pair[0], pair[1])
		}
	}
	return all
}

func setQueues(a, b end) {
	toB, toA := less(*a.BytesWritten, *b.BytesRead), less(*b.BytesWritten, *a.BytesRead)
	if toB > 0 || toA > 0 {
		// The two rows were read some time apart, and what has flowed in between would look queued. So they are
		// read again, each writer before its reader: then a delay can only make a queue look shorter.
		first, ok1 := a.traffic()
		second, ok2 := b.traffic()
		third, ok3 := a.traffic()
		if !ok1 || !ok2 || !ok3 {
			return
		}
		toB = less(first[conntable.BytesWritten], second[conntable.BytesRead])
		toA = less(second[conntable.BytesWritten], third[conntable.BytesRead])
	}
	a.SendQueue, a.ReceiveQueue, b.SendQueue, b.ReceiveQueue = &toB, &toA, &toA, &toB
	a.notePeer(b)
	b.notePeer(a)
}

// traffic reads the end's counts again, unless it has closed.
func (e end) traffic() (_ conntable.Traffic, ok bool) {
	rows := make([]conntable.Row, 1)
	_, err := e.table.file.ReadAt(conntable.RowBytes(rows), conntable.HeaderSize+int64(e.origin.index)*conntable.RowSize)
	return ownTraffic(&rows[0]), err == nil && rows[0].Serial == e.ID
}

// notePeer shows the end of the peer's stream before the program has read that far, as TCP's state does.
func (e end) notePeer(peer end) {
	if peer.origin.state&conntable.WriteEnded != 0 {
		e.State = stateName(e.origin.state | conntable.ReadEnded)
	}
}

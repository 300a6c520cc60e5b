package fake

import (
	"slices"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

// packetOverhead is what RoCE v2 adds to each packet on the wire: Ethernet's preamble, header,
// checksum and gap (38 bytes), IPv4 (20), UDP (8), the transport header (12) and its checksum (4).
const packetOverhead = 82

// A Link gives a network's sends a rate and a delay, in a virtual time that moves only when the
// test calls Step. Whatever the hosts do between two steps takes no time. It plays no faults.
type Link struct {
	bitsPerSecond float64
	delay         time.Duration

	mu     sync.Mutex // comes after a connection's connMu
	now    time.Duration
	free   map[*Host]time.Duration // when each port has sent all that it holds
	events []linkEvent             // by time, and then in the order in which they were added
}

type linkEvent struct {
	at time.Duration
	q  *qp
	do func() // with q.connMu held
}

// UseLink puts a link between each two hosts. Handshakes take no time, as before, but sends that
// are posted from now on wait for Step.
func (n *Network) UseLink(bitsPerSecond float64, roundTrip time.Duration) *Link {
	l := &Link{bitsPerSecond: bitsPerSecond, delay: roundTrip / 2, free: map[*Host]time.Duration{}}
	n.link.Store(l)
	return l
}

// Now returns the time since UseLink.
func (l *Link) Now() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.now
}

// Step moves on to the next arrival of a message or an acknowledgement. It reports false if none is on its way.
func (l *Link) Step() bool {
	l.mu.Lock()
	if len(l.events) == 0 {
		l.mu.Unlock()
		return false
	}
	e := l.events[0]
	l.now, l.events = e.at, l.events[1:]
	l.mu.Unlock()

	e.q.connMu.Lock()
	defer e.q.connMu.Unlock()
	if e.q.state == ready {
		e.do()
	}
	return true
}

// transmit puts q's new sends on the wire. q.connMu is held.
func (l *Link) transmit(q *qp) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for q.transmitted = max(q.transmitted, q.sq.done); q.transmitted < q.sq.posted; q.transmitted++ {
		r := &q.sq.at(q.transmitted).SendRequest
		packets := 1 + max(len(r.Data)-1, 0)/int(q.host.mtu.Load())
		bits := float64(8 * (len(r.Data) + packets*packetOverhead))
		sent := max(l.now, l.free[q.host]) + time.Duration(bits/l.bitsPerSecond*float64(time.Second))
		l.free[q.host] = sent

		status := verbs.StatusRetryExceeded
		l.add(linkEvent{sent + l.delay, q, func() {
			if delivered, ok := q.deliver(r); ok {
				status = delivered
			}
		}})
		l.add(linkEvent{sent + 2*l.delay, q, func() { q.finishSend(status) }})
	}
}

func (l *Link) add(e linkEvent) {
	i := len(l.events)
	for i > 0 && l.events[i-1].at > e.at {
		i--
	}
	l.events = slices.Insert(l.events, i, e)
}

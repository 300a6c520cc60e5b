package fabric

import (
	"context"
	"net/netip"
	"sync"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A Protocol gives meaning to a link's messages. It embeds the Link, whose lock
// guards it too. The methods below, except Open, are called with that lock held.
// An error from any of them ends the link.
type Protocol interface {
	transport.Stream

	// Open gets memory, calls NewQP and posts receives. Nothing else touches
	// the protocol meanwhile. It returns our side of the handshake.
	Open(ctx context.Context) (verbs.ConnParams, error)
	// Start takes the acceptor's private data, on the dialler only. If it
	// succeeds, the dial has.
	Start(reply []byte) error
	// Live reports whether Accept may have the connection. It is asked of the
	// acceptor only, until it says yes.
	Live(established bool) bool

	// Complete takes a successful completion. It must not post, since the queue
	// pair may have failed by now.
	Complete(c *verbs.Completion) error
	// Advance posts whatever is due.
	Advance() error
	// CanGo reports whether a side has bytes or room, or has ended.
	CanGo(s transport.Side) bool
	// Urgent reports whether accepted bytes are waiting for a completion.
	Urgent() bool
	// Probe makes sure that a send completion is due, to show that the peer's
	// card is there.
	Probe() error
	// Delivered reports whether a closing connection may now be cut.
	Delivered() bool
	// Release frees registered memory, keeping unread bytes, and returns how many
	// those are. It is called once, after the queue pair is destroyed, even if
	// Open failed.
	Release() (unread int)
}

// A Link is one reliable connection: a queue pair with its own completion
// queue. Exported methods need the lock unless they say otherwise.
type Link struct {
	f             *Fabric
	id            provider.ID
	dev           *device
	worker        *worker
	tag           uint64
	local, remote netip.AddrPort
	confined      bool // the process was, when the link was made
	wake          [2]chan struct{}
	step          chan struct{} // the dialler's next step may be taken
	down          chan struct{} // closed when err is set

	sync.Mutex
	protocol Protocol
	cq       provider.CQ
	qp       provider.QP
	burst    [16]verbs.Completion
	err      error // why the link is down
	holds    int   // reasons to put off the teardown
	charged  int64 // to the account
	released bool  // the protocol holds nothing but unread bytes

	running     bool // completions go to the protocol
	established bool
	notice      *realtime.Timer // see notifyLater
	onLive      func(live bool) // tells the listener how the handshake ended
	closing     bool
	deaf        bool            // the peer broke the rules, so the rest is ignored
	timer       *realtime.Timer // bounds the handshake, and later the close

	// Until it is down, a running link is armed or covered, or both.
	armed, covered bool
	waiting        [2]bool
	polled, read   bool // by the program, since the worker last looked in
	readBefore     bool // in the interval before that

	keepalive keepalive
}

func (f *Fabric) newLink() *Link {
	return &Link{
		f:        f,
		confined: f.memory.account.Confined(),
		wake:     [2]chan struct{}{make(chan struct{}, 1), make(chan struct{}, 1)},
		step:     make(chan struct{}, 1),
		down:     make(chan struct{}),
		holds:    1, // until it is set up
	}
}

func nudge(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Err returns why the link is down, or nil. Every message that arrived before
// has gone to the protocol.
func (l *Link) Err() error { return l.err }

// QP returns the queue pair, for posting while Err is nil.
func (l *Link) QP() provider.QP { return l.qp }

// Device returns the card. It needs no lock.
func (l *Link) Device() provider.Device { return l.dev.card }

// Addrs implements transport.Stream. It needs no lock.
func (l *Link) Addrs() (local, remote netip.AddrPort) { return l.local, l.remote }

// Closing reports whether the program has closed the connection.
func (l *Link) Closing() bool { return l.closing }

// Reading records that the program is keeping up with what arrives.
func (l *Link) Reading() { l.read, l.polled = true, true }

// ReaderExpected reports whether the program is likely to read very soon. After
// it turns false, Advance is called again.
func (l *Link) ReaderExpected() bool { return l.read || l.readBefore || l.waiting[transport.In] }

// Poll takes the completions that are there, and advances.
func (l *Link) Poll() {
	if !l.running || l.err != nil {
		return
	}
	if !l.take() {
		l.Advance()
	}
}

// take reports whether there were completions, and if so advances.
func (l *Link) take() bool {
	n, err := l.drain()
	if err != nil {
		l.Fail(err)
	} else if n > 0 {
		l.Advance()
	}
	return n > 0
}

// drain empties the completion queue and returns its length and the failure in it.
func (l *Link) drain() (taken int, failure error) {
	for {
		n, err := l.cq.Poll(l.burst[:])
		if err != nil {
			return taken, l.postError(err)
		}
		taken += n
		for i := range l.burst[:n] {
			c := &l.burst[i]
			switch {
			case c.Status != verbs.StatusSuccess:
				// Flushes follow from a failure, but may be queued ahead of it.
				if failure == nil || failure == errFlushed && !l.deaf {
					failure = completionError(c.Status)
				}
			case !l.deaf:
				l.keepalive.unanswered = false
				if err := l.protocol.Complete(c); err != nil {
					l.deaf, failure = true, err
				}
			}
		}
		if n < len(l.burst) {
			return taken, failure
		}
	}
}

// Advance has the protocol post what is due, and wakes whoever can now go on.
func (l *Link) Advance() {
	if l.err != nil {
		return
	}
	if err := l.protocol.Advance(); err != nil {
		l.Check(err)
		return
	}
	if l.onLive != nil {
		l.checkLive()
	}
	for s, waiting := range l.waiting {
		if waiting && l.protocol.CanGo(transport.Side(s)) {
			l.waiting[s], l.polled = false, true
			l.read = l.read || transport.Side(s) == transport.In
			nudge(l.wake[s])
		}
	}
	if l.closing && l.protocol.Delivered() {
		l.Fail(errClosed)
	}
}

// Flush arms the queue if accepted bytes are waiting for a completion, so that
// they go out whatever the program does next.
func (l *Link) Flush() {
	if !l.armed && l.protocol.Urgent() {
		l.arm()
	}
}

func (l *Link) arm() {
	if l.armed || l.err != nil {
		return
	}
	if err := l.cq.Arm(); err != nil {
		l.Check(err)
		return
	}
	l.armed = true
	l.Poll() // arming says nothing of what is already queued
}

// Ready implements transport.Stream. It takes the lock.
func (l *Link) Ready(s transport.Side) bool {
	if !l.TryLock() {
		return false // the holder is doing the work, and we spin on
	}
	l.polled = true
	l.read = l.read || s == transport.In
	if l.err == nil {
		l.take()
	}
	ready := l.err != nil || l.protocol.CanGo(s)
	l.Unlock()
	return ready
}

// Wait implements transport.Stream. It takes the lock.
func (l *Link) Wait(s transport.Side) {
	l.Lock()
	if l.err != nil || l.protocol.CanGo(s) {
		l.Unlock()
		return
	}
	l.waiting[s] = true
	if s == transport.Out {
		l.persist()
	}
	l.arm()
	l.Unlock()

	<-l.wake[s]

	l.Lock()
	l.waiting[s] = false
	l.Unlock()
}

// Wake implements transport.Stream. It needs no lock.
func (l *Link) Wake(s transport.Side) { nudge(l.wake[s]) }

func (l *Link) onCompletionEvent() {
	l.Lock()
	defer l.Unlock()
	l.armed = false
	l.Poll()
	if l.standBy(l.polled) && !l.covered {
		l.covered = true
		l.worker.cover(l)
	}
}

// onCoverTick reports whether the link needs another.
func (l *Link) onCoverTick() bool {
	l.Lock()
	defer l.Unlock()
	polled := l.polled
	l.polled, l.read, l.readBefore = false, false, l.read
	l.Poll()
	l.covered = l.standBy(polled)
	return l.covered
}

// standBy arms the queue unless the program seems to be looking after itself,
// and reports whether the worker must look in by the clock.
func (l *Link) standBy(attended bool) (cover bool) {
	if !attended || l.closing || l.waiting[transport.In] || l.waiting[transport.Out] || l.err == nil && l.protocol.Urgent() {
		l.arm()
	}
	return l.err == nil && (!l.armed || l.read || l.readBefore)
}

// Package endpoint runs one queue pair from its creation to its destruction. It
// polls and arms the completion queue, parks callers, sends keepalive probes and
// tears everything down in the right order. What the messages mean is left to a
// [Handler], and how the peers find each other to package cm.
//
// Whoever is using a connection polls it. When nobody is, one of the device's
// workers does.
//
// An endpoint's lock comes before every other lock of this package and of package mem.
//
// Endpoints must be set up and closed outside any synctest bubble. The data path
// may run in one, so the timers and goroutines that it can start come from package
// realtime.
package endpoint

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A state is a stage in an endpoint's life. It only ever moves down this diagram.
//
//	           connecting ─────────────────────┐
//	ExpectPeer │        │ Established          │
//	(acceptor) ▼        │ (dialler)            │
//	       accepting ───│──────────────────────┤
//	 Confirmed │        │                      │
//	           ▼        ▼                      │ Fail: an error from the
//	              open ────────────────────────┤ queue pair, the connection
//	               │ Close                     │ manager, the device, the
//	               ▼                           │ handler or a timer
//	            closing ───────────────────────┤
//	               │ Delivered                 │
//	               ▼                           │
//	              down ◄───────────────────────┘
//	               │ the last hold is dropped, and teardown runs
//	               ▼
//	            released
//
// Confirmed and Delivered are the handler's conditions. The other labels are methods.
type state uint8

const (
	connecting state = iota // the queues are being made, or the request is on its way
	accepting               // completions are handled, but the dialler may yet give up
	open                    // the handshake is over
	closing                 // the program has closed, and its last bytes are in flight
	down                    // err says why; nothing more is posted or polled
	released                // the queues and the registered memory are gone
)

// A Handler is the protocol that runs on an endpoint.
//
// The endpoint's lock guards the handler too, and is held in each of these calls:
// they are the data path, and unlocking around each completion would cost more than
// handling it. So they must not block. An error from any of them takes the endpoint down.
type Handler interface {
	// Established says that the connection manager has finished its handshake. A
	// dialler gets the acceptor's private data. An acceptor may have had completions before.
	Established(reply []byte) error
	// Complete takes a successful completion. It must not post, since the queue
	// pair may have failed by now.
	Complete(c *verbs.Completion) error
	// Advance posts whatever is due.
	Advance() error
	// Probe makes sure that a send completion is due, which will show that the peer's
	// device is still there.
	Probe() error
	// Is reports whether a condition holds.
	Is(c Condition) bool
	// Release gives up registered memory, and returns how many unread bytes the handler
	// keeps. It is called once, after the queue pair is destroyed.
	Release() (unread int)
	// Deregister follows Release, and is the one call that is made without the lock. It
	// frees what the device must be asked to.
	Deregister()
}

// A Condition is a fact about a handler on which the endpoint acts.
type Condition uint8

// The conditions. Readable and Writable must come first: they have the values of the two
// sides, 0 and 1, and iota numbers the rest from their position, so from 2.
const (
	// Readable means that there are unread bytes, or that the peer's stream has ended.
	Readable = Condition(transport.In)
	// Writable means that a write would accept bytes or fail.
	Writable = Condition(transport.Out)
	// Unsent means that accepted bytes are waiting for a completion before they are posted.
	Unsent Condition = iota
	// Confirmed means that the dialler has committed itself to the connection.
	Confirmed
	// Delivered means that a closing connection has nothing left to send.
	Delivered
)

// An Endpoint is one end of a reliable connection: a queue pair with a completion
// queue of its own. The caller of a method must hold the lock, unless the method's
// comment says that it takes the lock or needs none.
type Endpoint struct {
	// These are fixed once Attach has returned.
	group         *Group
	id            provider.ID
	device        *device
	worker        *worker
	tag           uint64 // names the endpoint in completion events and asynchronous events
	local, remote netip.AddrPort
	mtu           int
	wake          [2]chan struct{} // by side
	done          chan struct{}    // closed once the endpoint is down
	ended         chan struct{}    // gets a value when the connection manager has nothing more to say

	blocked atomic.Bool // a reader is asleep in Block

	mu          sync.Mutex
	state       state
	err         error // set from state down onwards
	stopCause   error // see Stop
	holds       int   // reasons to put off the teardown
	handler     Handler
	memory      mem.Client
	cq          provider.CQ
	qp          provider.QP
	onHandshake func(error)
	onFailure   func()          // see OnFailure
	reports     func()          // see report
	deadline    *realtime.Timer // bounds the states accepting and closing
	notify      *realtime.Timer // see notifyLater
	polling     polling
	keepalive   keepalive

	// These are apart from the state, since each can come about in several states.
	established bool // the connection manager has said so, which an acceptor may hear late or never
	abandoned   bool // the program will read nothing more
	releasing   bool // the memory manager expects memory back from it
	awaitsReply bool // to its disconnect request
}

// New returns an endpoint that takes over id. It starts with a hold, which the
// caller drops with EndSetup.
//
// onHandshake is called exactly once, without the lock: with nil if the connection
// has come about, even if it has failed since, and otherwise with the reason. It must
// not block or use the endpoint.
func (g *Group) New(id provider.ID, onHandshake func(error)) *Endpoint {
	return &Endpoint{
		group: g, id: id, onHandshake: onHandshake, holds: 1, done: make(chan struct{}), ended: make(chan struct{}, 1),
		wake: [2]chan struct{}{make(chan struct{}, 1), make(chan struct{}, 1)},
	}
}

// Lock takes the lock that guards the endpoint and its handler.
func (e *Endpoint) Lock() { e.mu.Lock() }

// Unlock releases the lock, and then makes the reports that fell due while it was held.
func (e *Endpoint) Unlock() {
	reports := e.reports
	if reports == nil {
		e.mu.Unlock()
		return
	}
	if e.state < down {
		e.reports = nil
	}
	e.mu.Unlock()
	reports()
}

// report has Unlock call f, which is how the endpoint calls the layers above it.
// Once the endpoint is down, every Unlock waits until the reports have been made.
// A program that exits on an error therefore finds the cause in its log.
func (e *Endpoint) report(f func()) {
	earlier := e.reports
	e.reports = sync.OnceFunc(func() {
		if earlier != nil {
			earlier()
		}
		f()
	})
}

// after calls f with the lock held when d has passed, unless the endpoint is down by then.
func (e *Endpoint) after(d time.Duration, f func()) *realtime.Timer {
	return realtime.AfterFunc(d, func() { e.Do(f) })
}

// Do takes the lock and calls f, unless the endpoint is down.
func (e *Endpoint) Do(f func()) {
	e.Lock()
	defer e.Unlock()
	if e.state < down {
		f()
	}
}

// Err returns why the endpoint is down, or nil. Every message that arrived before
// the failure has gone to the handler.
func (e *Endpoint) Err() error { return e.err }

// Device returns the device. It needs no lock.
func (e *Endpoint) Device() provider.Device { return e.device.Device }

// Addrs returns the addresses of the two ends, which are zero until Attach has opened
// the device. It needs no lock.
func (e *Endpoint) Addrs() (local, remote netip.AddrPort) { return e.local, e.remote }

// MTU returns the path MTU, which is 0 on iWARP and until Attach has opened the device.
// It needs no lock.
func (e *Endpoint) MTU() int { return e.mtu }

// Memory returns the connection's part in the process's memory. It needs no lock.
func (e *Endpoint) Memory() *mem.Client { return &e.memory }

package fake

import (
	"cmp"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// Options say what kind of device a host has.
type Options struct {
	// IWARP makes the device iWARP instead of RoCE. The two kinds ignore each other's packets.
	IWARP bool
	// Software has the device say that it is a software one, and changes nothing else.
	Software bool
	// Inline is the most bytes that a request may carry inline.
	Inline int
	// QPDepth and CQSize are the device's limits on its queues; 0 means none.
	QPDepth, CQSize int
	// QPPinned and CQPinned are the bytes that each such queue takes of MaxPinned.
	QPPinned, CQPinned int64
	// PostAfterError, unless it is 0, is the error of a post to a queue pair that has failed,
	// even if its owner can't know that yet. The peer's disconnect then makes it fail.
	PostAfterError syscall.Errno
	// Vectors is the number of completion vectors; 0 means 1.
	Vectors int
	// MTU is the port's MTU, as a path MTU: 1024 for an interface MTU of 1500. 0 means 4096.
	MTU int
	// MaxPinned bounds registered memory, in whole pages; 0 means no limit.
	MaxPinned int64
	// WithholdFlush drops the completions of flushed requests.
	WithholdFlush bool
	// PurgeOnClose drops a queue pair's unpolled completions when it is closed.
	PurgeOnClose bool
	// LateEstablished loses the last packet of each RoCE handshake that the host
	// accepts, so that Established waits for Notify or for Timing.Resend.
	LateEstablished bool
	// MissesFirst leaves the host's first message as a dialler unread at the peer until it posts
	// another request, as can happen with software iWARP. It needs IWARP and Deferred.
	MissesFirst bool
	// Deferred delivers the host's sends on another goroutine, after PostSend.
	// On iWARP a send then completes first, and a Disconnect can still lose it.
	Deferred bool
	// Unchecked records no violation and drops the data path's checks, for
	// measuring a transport or for simulating a peer that breaks the rules.
	Unchecked bool
}

// Timing says how long a host waits for an answer. A zero field is the default.
type Timing struct {
	// Send is the time until an unanswered send fails with RetryExceeded: 200 ms.
	Send time.Duration
	// Resend is the time between the connection manager's attempts: 50 ms.
	Resend time.Duration
	// Connect is the time until the connection manager gives up: 78 s, as on Linux.
	Connect time.Duration
}

// A Host is one process on a machine of its own.
type Host struct {
	net  *Network
	name string
	opts Options

	linkDown, stopped atomic.Bool
	mtu, dropOver     atomic.Int64
	timing            atomic.Pointer[Timing]
	checkBind         atomic.Pointer[func(netip.AddrPort) error]
	notReady          atomic.Int64
	keys              keyTable
	alsoIWARP         sync.Map // see AddIWARPDevice
	firmware          firmware

	// Guarded by net.mu.
	nics              []*nic
	links             links
	ports             map[uint16][]*id
	lastPort          uint16
	killed, failARP   bool
	made              Made
	openErr           error
	pinned, maxPinned int64
	pds, mrs          int
	closedCalls       Calls // of closed QPs and CQs
	lastDial          DialParams
	lastAccept        DialParams
	routesHeld        chan struct{} // see HoldRoutes
	managers          set[*manager]
	ids               set[*id]
	qps               set[*qp]
	cqs               set[*cq]
	channels          set[*channel]
	watchers          set[*watcher]
	addrWatches       set[*addrWatch]
}

var _ provider.Host = (*Host)(nil)

// AddHost adds a host with one device, fake0, that owns addrs. Any address given
// is an ordinary one, even if it looks like loopback.
func (n *Network) AddHost(o Options, addrs ...netip.Addr) *Host {
	o.Vectors = max(o.Vectors, 1)
	h := &Host{
		net: n, name: fmt.Sprint("host ", addrs), opts: o, maxPinned: o.MaxPinned,
		ports: map[uint16][]*id{}, managers: set[*manager]{}, ids: set[*id]{},
		qps: set[*qp]{}, cqs: set[*cq]{}, channels: set[*channel]{}, watchers: set[*watcher]{},
		addrWatches: set[*addrWatch]{},
	}
	h.SetTiming(Timing{})
	h.SetMTU(cmp.Or(o.MTU, provider.MaxMTU))
	h.AddDevice("fake0", addrs...)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.hosts = append(n.hosts, h)
	return h
}

// IsLoopback implements provider.Host. Of IPv4's loopback addresses, only 127.0.x.x count as
// such, and only if no device has them. A test can give devices addresses that real TCP has too.
func (h *Host) IsLoopback(a netip.Addr) bool {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return a.IsLoopback() && (a.Is6() || a.As4()[1] == 0) && h.net.owners[canonical(a)] == nil
}

// SetTiming applies to waits that start afterwards.
func (h *Host) SetTiming(t Timing) {
	h.timing.Store(&Timing{
		Send:    cmp.Or(t.Send, 200*time.Millisecond),
		Resend:  cmp.Or(t.Resend, 50*time.Millisecond),
		Connect: cmp.Or(t.Connect, 78*time.Second),
	})
}

// Resources counts what is open. It is the zero value when nothing is.
type Resources struct {
	IDs, QPs, CQs, MRs, PDs, Channels, Watchers, Managers int

	Pinned      int64
	CQsByVector map[int]int
}

// Live returns what the host has open.
func (h *Host) Live() Resources {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	r := Resources{
		IDs: len(h.ids), QPs: len(h.qps), CQs: len(h.cqs), MRs: h.mrs, PDs: h.pds,
		Channels: len(h.channels), Watchers: len(h.watchers), Managers: len(h.managers), Pinned: h.pinned,
	}
	if len(h.cqs) > 0 {
		r.CQsByVector = map[int]int{}
	}
	for c := range h.cqs {
		r.CQsByVector[c.vector]++
	}
	return r
}

// Made counts the costly things that a host has ever made.
type Made struct{ Managers, IDs, QPs, MRs, RelaxedMRs int }

// Made returns the totals since the host was added.
func (h *Host) Made() Made {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.made
}

// Calls counts a host's use of the data path, and of Notify.
type Calls struct {
	PostSend, PostRecv, Poll, Arm int // calls; a PollOrArm is an Arm if it arms, and otherwise a Poll
	Sent, Signalled, Inline       int // send requests
	Notify                        int
	Block, Mute                   int // calls on completion channels
	Events                        int // completion events taken, and calls of Poll that found none
	HandOffs                      int // returns from Channel.Next
}

func (c *Calls) add(d Calls) {
	c.PostSend += d.PostSend
	c.PostRecv += d.PostRecv
	c.Poll += d.Poll
	c.Arm += d.Arm
	c.Sent += d.Sent
	c.Signalled += d.Signalled
	c.Inline += d.Inline
	c.Block += d.Block
	c.Mute += d.Mute
	c.Events += d.Events
	c.HandOffs += d.HandOffs
}

// Calls returns the totals since the host was added.
func (h *Host) Calls() Calls {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	total := h.closedCalls
	for q := range h.qps {
		q.connMu.Lock()
		total.add(q.calls)
		q.connMu.Unlock()
	}
	for c := range h.cqs {
		c.mu.Lock()
		total.add(c.calls)
		c.mu.Unlock()
	}
	for c := range h.channels {
		c.mu.Lock()
		total.add(c.calls)
		c.mu.Unlock()
	}
	return total
}

// DialParams are the settings of one dial.
type DialParams struct {
	TOS, AckTimeout, Retry, RNRRetry uint8
	HasTOS                           bool
}

// LastDial returns the settings of the host's latest Connect.
func (h *Host) LastDial() DialParams {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.lastDial
}

// LastAccept returns the settings that the host gave to the id of its latest Accept.
func (h *Host) LastAccept() DialParams {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.lastAccept
}

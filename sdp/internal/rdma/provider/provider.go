// Package provider is the part of package verbs that the transports use, as
// interfaces, so that the same transport code runs on a fake device in tests.
//
// Methods are safe for concurrent use and return an error after Close, except
// those of QP and CQ, whose owner serialises them and stops using them at Close.
package provider

import (
	"context"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

// A path MTU is a power of two within these bounds.
const (
	MinMTU = 256
	MaxMTU = 4096
)

// FloorMTU returns the largest path MTU that is not above n, or 0 if there is none.
func FloorMTU(n int) int {
	for mtu := MaxMTU; mtu >= MinMTU; mtu /= 2 {
		if mtu <= n {
			return mtu
		}
	}
	return 0
}

// A Host is one machine's RDMA stack.
type Host interface {
	// Open makes a connection manager event channel. The error wraps EMFILE, or one of
	// the errors with which package verbs says why there is no RDMA.
	Open() (Manager, error)
	// IsLoopback reports whether a is a loopback address, which RDMA can't reach.
	IsLoopback(a netip.Addr) bool
	// HasDevice reports whether the kernel may have a device. It costs far less than Open.
	HasDevice() bool
	// OnLink reports whether a may be in the subnet of one of the host's interfaces.
	OnLink(a netip.Addr) bool
	// Source returns the address from which the host would reach a, or zero if it can't tell.
	Source(a netip.Addr) netip.Addr
	// Devices names the host's devices. It fails as Open does.
	Devices() ([]string, error)
	// AwaitDevice sleeps until a host that has no device may have one, or the context ends, and
	// reports true. It reports false at once if the host has one, or would not hear of it.
	AwaitDevice(ctx context.Context) bool
	// WatchAddr calls removed, at most once, when a may have left an interface. An id that is
	// bound to a stays with that interface's device, and gets no event. removed must not block.
	WatchAddr(a netip.Addr, removed func()) (stop func(), err error)
	// IWARPDevices names those of the host's devices that are iWARP.
	IWARPDevices() []string
	// Addrs returns the addresses that can be bound to.
	Addrs() ([]Addr, error)
	// WatchDevices and WatchAddrs call changed whenever a device, or an address, may have come
	// or gone. It may be called once more after stop.
	WatchDevices(changed func()) (stop func(), err error)
	WatchAddrs(changed func()) (stop func(), err error)
	// ReserveTCPPort keeps a free TCP port from other programs, on all the addresses of a wildcard.
	ReserveTCPPort(wildcard netip.Addr) (port uint16, release func(), err error)
}

// An Addr is an address of the host, and the index of the interface that has it.
type Addr struct {
	IP        netip.Addr
	Interface int
}

// A Manager makes connection ids and reports their events.
type Manager interface {
	NewID() (ID, error)
	// Next blocks until there is an event. After Close it returns os.ErrClosed. An error that
	// wraps verbs.ErrPermission is final, and says that the kernel has destroyed every id.
	Next() (Event, error)
	// Close must be called after every id is closed.
	Close() error
}

// An Event is a connection manager event, already copied and acknowledged.
type Event struct {
	Type verbs.EventType
	// ID equals the value that NewID or an earlier ConnectRequest gave. In a
	// ConnectRequest it is new, and the receiver must close it.
	ID       ID
	Listener ID // in a ConnectRequest
	// Code is a negated errno or, if positive, an InfiniBand reject reason.
	Code        int
	PrivateData []byte // may be padded with zeros
	// Err is set only in the ConnectError that package cm makes up when Next has failed for good.
	Err error
}

// An ID is a listener or one end of a connection.
type ID interface {
	// Bind gives EADDRINUSE for every port conflict, as Listen does.
	Bind(addr netip.AddrPort, v6only bool) error
	Listen(backlog int) error
	// ResolveAddr chooses the source address itself if src is zero.
	ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error
	ResolveRoute(timeout time.Duration) error
	// CopyRoute takes the place of ResolveRoute. It gives the id the route of another
	// between the same addresses, with a path MTU of at most maxMTU.
	CopyRoute(from ID, maxMTU int) error
	SetTOS(tos uint8) error
	// SetAckTimeout sets the retransmission time to 4.096 us x 2^exponent.
	SetAckTimeout(exponent uint8) error

	// Device is nil until the id is bound to one. Ids on one device give equal
	// values; a device that was removed and came back gives a new one.
	Device() Device
	// LocalAddr and RemoteAddr are never IPv4-mapped.
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort
	// PathMTU is the most bytes of payload in a packet, which the dialler's route sets for
	// both ends. It is 0 until the route is resolved, and on iWARP.
	PathMTU() int
	// PortMTU asks the device for the largest path MTU that the id's port now carries.
	PortMTU() (int, error)

	// NewQP makes the id's queue pair, with both its queues reporting to cq.
	NewQP(pd PD, cq CQ, config verbs.QPConfig) (QP, error)
	Connect(params verbs.ConnParams) error
	Accept(params verbs.ConnParams) error
	Reject(privateData []byte) error
	// Notify tells the connection manager that data arrived before the Established
	// event, as rdma_notify does.
	Notify() error
	// Migrate has another of the host's managers report the id's events, including any that wait.
	// The id must not be a listener.
	Migrate(to Manager) error
	// Disconnect moves the queue pair to the error state and tells the peer.
	Disconnect() error
	// Close must be called after the queue pair is closed.
	Close() error
}

// A Device is an open RDMA device. Everything made on it must be closed before the
// last id that is bound to it.
type Device interface {
	Name() string
	IWARP() bool
	// Software reports whether the kernel does the device's work, on the processors that we run on.
	Software() bool
	// Vectors is the number of completion vectors, at least 1.
	Vectors() int
	NewPD() (PD, error)
	NewChannel() (Channel, error)
	// Watch subscribes to the device's asynchronous events. A device can have only one
	// watcher at a time.
	Watch() (Watcher, error)
}

// A Watcher reports a device's asynchronous events.
type Watcher interface {
	// Next blocks until there is an event. After Close it returns os.ErrClosed;
	// any other error means that the device is gone.
	Next() (verbs.AsyncEvent, error)
	Close() error
}

// A PD is a protection domain.
type PD interface {
	// Register pins mem. The error wraps ENOMEM if that would exceed the locked-memory
	// limit.
	Register(mem []byte, access verbs.Access) (MR, error)
	Close() error
}

// An MR is registered memory. Peers address it by its virtual address.
type MR interface {
	Addr() uint64
	LKey() uint32
	RKey() uint32
	Close() error
}

// A Channel reports which armed completion queues have had a completion.
type Channel interface {
	// NewCQ makes a queue that Next will report by its tag, which is not 0.
	NewCQ(size, vector int, tag uint64) (CQ, error)
	// Next blocks until there is an event, and returns its tag.
	// After Close it returns os.ErrClosed; any other error means that the device
	// is gone.
	Next() (uint64, error)

	// Mute keeps events from waking Next, or ends that. They stay pending meanwhile.
	// Calls are serialised, and each changes the setting.
	Mute(muted bool)
	// Block holds the calling thread until an event is pending, Interrupt is called, the limit has
	// passed or other goroutines need the thread. It takes no event, and may return early.
	// One caller at a time may be in it, and not across Close.
	Block(limit time.Duration) WakeUp
	// Interrupt ends the current Block, or else the next.
	Interrupt()
	// Poll takes one event without waiting, and returns its tag, or 0 if none is pending.
	Poll() (uint64, error)

	// Close must be called after every completion queue is closed.
	Close() error
}

// A WakeUp says why [Channel.Block] has returned.
type WakeUp uint8

// The reasons. If several hold, any of them may be given.
const (
	Expired WakeUp = iota // the thread must not be held any longer
	EventPending
	Interrupted
)

// A CQ is a completion queue.
type CQ interface {
	Poll(into []verbs.Completion) (int, error)
	// Arm asks for one event, on the next completion that is added.
	Arm() error
	// PollOrArm is Poll, but if the queue is empty it arms it and polls again.
	PollOrArm(into []verbs.Completion) (n int, armed bool, err error)
	Close() error
}

// A QP is a reliable-connected queue pair.
type QP interface {
	// Inline is the most bytes that a request may carry inline.
	Inline() int
	PostSend(requests []verbs.SendRequest) error
	PostRecv(requests []verbs.RecvRequest) error
	Close() error
}

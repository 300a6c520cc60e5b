// Package transport is the seam between package sdp, which keeps the contract of
// package net, and the transports, which connect and move bytes.
//
// A transport implements [Driver], whose Dial and Listen lead to a [Stream], and is
// added to the list in sdp/drivers.go. docs/contributing.md has all the steps. Programs
// name peers by IP address and port, so a transport with other addresses must map them.
// TCP is not behind this seam, because its connections are package net's own.
//
// Package sdp calls Dial, Listen, Accept, Close and Abort outside any synctest
// bubble. A stream's other methods may be called inside one, so any timer or
// goroutine that they start must come from package realtime.
package transport

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
)

// A Driver implements a transport, or several that share one listener.
type Driver interface {
	Dialer
	// Listen starts to serve an address that the caller has on TCP, or is about to.
	// The error wraps EADDRINUSE if another program has the port on this transport. The caller
	// tries again from time to time, unless the error's [Reason] is NotApplicable.
	Listen(config ListenConfig) (Listener, error)
	// Transports returns those that the driver implements.
	Transports() settings.TransportSet
}

// A Dialer connects to a listener on the same transport.
type Dialer interface {
	// Dial returns a stream on one of the allowed transports. If it fails, the
	// listener's program has seen nothing, so the caller may try another transport.
	// The error should carry a [Reason].
	Dial(ctx context.Context, config DialConfig) (Stream, error)
}

// A Listener accepts connections on one driver's transports.
type Listener interface {
	// Accept waits for a connection, for one caller at a time. After Close it returns
	// net.ErrClosed. An error that wraps ErrLost is final. Any other, such as EMFILE, may pass.
	Accept() (Stream, error)
	// Close frees the address, and resets the connections that Accept has not returned.
	Close() error
}

// ErrLost is in Accept's error once a listener can take no more connections, as when its
// device has gone, and has returned all those that it had. Package sdp then closes it, and
// calls Listen until that succeeds.
var ErrLost = errors.New("the listener has stopped")

// ErrAfterTCP is how a driver declines ListenConfig.BeforeTCP. It is asked again once TCP has the port.
var ErrAfterTCP = errors.New("the transport must be opened after TCP")

// A PartialListener is a [Listener] that may lack some of its driver's allowed transports, for
// good or for a time.
type PartialListener interface {
	// TransportErr says why it lacks t now, or returns nil if it has it. It may run at any time.
	TransportErr(t settings.Transport) error
}

// A Drainer is a [Listener] that can make way for a successor without resetting anyone.
type Drainer interface {
	// Drain frees the address before it returns. Accept goes on to return each connection whose
	// dial has succeeded or yet will, and then net.ErrClosed. Close is still called in the end.
	Drain()
}

// A Waiter is a [Driver] that can hear when a cause of Listen's failure may have passed. That
// spares a process which will never have the transport from trying every second.
type Waiter interface {
	// AwaitChange waits for that, or for the context to end, and reports true. It reports false
	// at once if the cause is not one of which it would hear.
	AwaitChange(ctx context.Context, cause error) bool
}

// Config holds the settings that a dial and a listener have in common.
type Config struct {
	// Allowed has at least one of the driver's transports.
	Allowed settings.TransportSet
	// Devices names the RDMA devices that may be used. If it is empty, any may.
	Devices []string
	// Verify says whether a connection needs the proof that TCP leads to the same listener.
	Verify settings.Verify
	// Stall is how long a path may hold sends up. No driver gives up on one sooner.
	Stall time.Duration
}

// CanFallBack reports whether a connection that the driver does not make can use TCP.
// A driver may then give up where it would otherwise wait, as RDMA does on a silent host.
func (c Config) CanFallBack() bool { return c.Allowed.Has(settings.TCP) }

// DialConfig says where to connect. Its addresses are never IPv4-mapped.
type DialConfig struct {
	Config
	// Local's address and its port may each be zero, which leaves them to the driver.
	Local, Remote netip.AddrPort
	// Wait is how long a dial that can fall back waits for the peer's host. 0 leaves that to the
	// driver, and a negative one means not at all unless the host has answered before.
	Wait time.Duration
	// Hooked says that the program has a Control hook. It may change where TCP leads, so an
	// earlier dial's proof says nothing about this one.
	Hooked bool
	// PickPort, if it is set, chooses the source port of the proof's TCP connection. See [EarlyChannel].
	PickPort func() uint16
	// Again says that a claim has just been dropped, and may still hold Local's port.
	Again bool
	// OursOnly makes the dial fail unless the listener is one of ours.
	OursOnly bool
}

// ListenConfig says where and how to listen.
type ListenConfig struct {
	Config
	Addr netip.AddrPort
	// V6Only keeps a listener on the IPv6 wildcard from serving IPv4.
	V6Only bool
	// SharedPort says that other listeners may share the TCP port, so that one dial's proof
	// says nothing about the next.
	SharedPort bool
	// Backlog is how many connections may wait for Accept. 0 means as many as for TCP.
	Backlog int
	// Limit is MaxConns. The driver calls Acquire for each connection, at any time before
	// Accept returns it, and refuses or resets one that gets no slot. It calls Release if
	// the handshake then fails. Package sdp releases those that Accept has returned.
	Limit *ConnLimit
	// BeforeTCP says that the TCP port has yet to be bound, and may be another program's.
	BeforeTCP bool
	// CloseTCP frees the TCP port, for a transport that finds that it needs that very
	// port. It is nil unless the driver's own transports are the only ones allowed.
	CloseTCP func() error
	// Prove is the listener's side of the proof. If it is nil, the listener can't do that.
	Prove VerifyFunc
	// Changed, if it is set, is for a [PartialListener] to call when TransportErr may have a new answer.
	// It calls TransportErr.
	Changed func()
}

// Usage is what the drivers hold for the whole process.
type Usage struct {
	// PinnedBytes is the registered memory in use, of PinnedBudget.
	PinnedBytes, PinnedBudget int64
	// Workers has, for each device in use, the number of connections of each worker.
	Workers map[string][]int
}

// A UsageReporter is a [Driver] that holds such resources.
type UsageReporter interface {
	// AddUsage adds the driver's share to u.
	AddUsage(u *Usage)
}

package sdp

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"syscall"
	"time"
)

// Dial is [net.Dial] on the fastest transport that both ends have. The
// connection is a [*Conn], or over TCP a [*net.TCPConn].
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialTimeout is [Dial] with a limit on the time that it takes.
func DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	d := Dialer{Timeout: timeout}
	return d.Dial(network, address)
}

// DialContext is [Dial] with a context, which has no effect once connected.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	var d Dialer
	return d.DialContext(ctx, network, address)
}

// A Dialer holds the options for connecting. The zero value works.
type Dialer struct {
	// These mean what they do in [net.Dialer].
	Timeout         time.Duration
	Deadline        time.Time
	LocalAddr       net.Addr
	FallbackDelay   time.Duration
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	Resolver        *net.Resolver

	// Control and ControlContext are called as in [net.Dialer], with a TCP socket,
	// before any transport is tried. An error from them stops every transport, but
	// the options that they set matter only while the bytes go over TCP. As in package net,
	// they are called again if the socket has to be replaced because its port is taken.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	// Transports are those allowed, in any order. If empty, SDP_RULES and then SDP_TRANSPORTS decide.
	Transports []Transport
	// Devices names the RDMA devices allowed. If empty, SDP_DEVICE decides.
	Devices []string
	// Verify says when a connection needs the proof through TCP. If zero, SDP_VERIFY decides.
	Verify Verify
	// Stall is the longest pause before a connection leaves RDMA for TCP, from 100 ms to a
	// minute. If zero, SDP_STALL decides.
	Stall time.Duration
	// DialWait is how long a dial waits for a host to answer over RDMA before it settles for
	// TCP, even if that host was silent before. Half of any deadline is still kept for TCP. If it
	// is negative, a dial waits only for a host that has answered an earlier dial or a background
	// probe, and only briefly. If zero, SDP_DIAL_WAIT decides.
	DialWait time.Duration

	stack *stack // nil means the process's
}

// Dial is [Dial] with d's options.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is [DialContext] with d's options.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	ctx = roundHooks(ctx)
	plain := net.Dialer{
		Timeout: d.Timeout, Deadline: d.Deadline, LocalAddr: d.LocalAddr, FallbackDelay: d.FallbackDelay,
		KeepAlive: d.KeepAlive, KeepAliveConfig: d.KeepAliveConfig, Resolver: d.Resolver,
		Control: d.Control, ControlContext: d.ControlContext,
	}
	local, isTCP := d.LocalAddr.(*net.TCPAddr)
	if !accelerated(network) || address == "" || d.LocalAddr != nil && !isTCP {
		return plain.DialContext(ctx, network, address) // which also has the errors for those
	}
	sc, err := newScope(d.stack, overrides{d.Transports, d.Devices, d.Verify, d.Stall})
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	if sc.onlyTCP() {
		c, err := plain.DialContext(ctx, network, address)
		if err == nil {
			sc.dialedTCP(c, sc.whyOnlyTCP())
		}
		return c, err
	}

	var cancel context.CancelFunc
	if d.Timeout != 0 {
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	if !d.Deadline.IsZero() {
		ctx, cancel = context.WithDeadline(ctx, d.Deadline)
		defer cancel()
	}
	plain.Timeout, plain.Deadline = 0, time.Time{}
	call := &dialCall{scope: sc, plain: plain, network: network, wait: cmp.Or(d.DialWait, sc.env.DialWait)}
	if local != nil {
		call.local = addrPort(local)
	}
	if a, err := netip.ParseAddrPort(address); err == nil && call.matchesFamily(a.Addr().Unmap()) && !a.Addr().IsUnspecified() {
		return call.dialAddr(ctx, netip.AddrPortFrom(a.Addr().Unmap(), a.Port()), address)
	}
	addrs, err := call.resolve(ctx, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	return call.dialParallel(ctx, addrs)
}

// A dialCall is one call of Dial. resolve.go finds its addresses, and choose.go connects to each.
type dialCall struct {
	scope
	plain   net.Dialer
	network string
	wait    time.Duration
	local   netip.AddrPort // its address may be zero although its port is not
	// tcp, if set, makes the TCP dial of the call's one address. Package net supplies it: see hooks.go.
	tcp func(context.Context, net.Dialer) (net.Conn, error)
}

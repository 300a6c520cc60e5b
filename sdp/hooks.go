package sdp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"runtime"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file serves package net's own Dial and Listen in a program that sdpctl go has built.
// internal/netpatch has the other side. The tool looks for this file by name, to tell whether a
// module's copy of the library has the hooks.

// The types that cross over are all standard ones, so neither side needs to import the other.
type (
	plainDial   = func(context.Context, *net.Dialer, *net.TCPAddr) (*net.TCPConn, error)
	plainListen = func(context.Context, *net.ListenConfig) (*net.TCPListener, error)

	patchedNet interface {
		SDPNetHooksV1(
			dial func(ctx context.Context, d *net.Dialer, network string, laddr, raddr *net.TCPAddr, multipath bool, plain plainDial) (net.Conn, error),
			listen func(ctx context.Context, lc *net.ListenConfig, network string, laddr *net.TCPAddr, plain plainListen) (net.Listener, error),
			adopt func(*net.TCPListener) (net.Listener, error),
		) (plainFileListener func(*os.File) (net.Listener, error))
	}
)

var (
	netIsPatched      bool
	plainFileListener = net.FileListener
)

func init() {
	if patched, ok := any(net.DefaultResolver).(patchedNet); ok {
		netIsPatched = true
		plainFileListener = patched.SDPNetHooksV1(dialForNet, listenForNet, adoptForNet)
	}
}

// roundHooks returns a context with which package net gives plain TCP.
func roundHooks(ctx context.Context) context.Context {
	if netIsPatched && ctx != nil { // Package net has its own answer to a nil context.
		return transport.Plain(ctx)
	}
	return ctx
}

// dialForNet connects to one address. Package net has put the dialler's time limits into the context.
func dialForNet(ctx context.Context, d *net.Dialer, network string, laddr, raddr *net.TCPAddr, multipath bool, plain plainDial) (net.Conn, error) {
	if transport.IsPlain(ctx) {
		return nil, nil
	}
	sc, err := newScope(nil, overrides{})
	if err != nil {
		return nil, err
	}
	ctx = transport.Plain(ctx)
	call := &dialCall{scope: sc, plain: *d, network: network, wait: sc.env.DialWait}
	if call.plain.LocalAddr = nil; laddr != nil {
		call.plain.LocalAddr, call.local = laddr, addrPort(laddr)
	}
	call.tcp = func(ctx context.Context, d net.Dialer) (net.Conn, error) {
		laddr, _ := d.LocalAddr.(*net.TCPAddr)
		tcp, err := plain(ctx, &d, laddr)
		if err != nil {
			return nil, &net.OpError{Op: "dial", Net: network, Addr: raddr, Err: err}
		}
		return tcp, nil
	}

	var c net.Conn
	// Package net has the errors for addresses that make no sense.
	remote := destination(network, raddr)
	usable := wellFormed(laddr) && wellFormed(raddr) && call.matchesFamily(remote.Addr())
	if usable {
		call.applyRules(settings.Dial, remote)
	}
	if usable && !call.onlyTCP() && (!multipath || !call.CanFallBack()) {
		c, err = call.dialAddr(ctx, remote, "")
	} else if c, err = call.tcp(ctx, call.plain); err == nil && multipath && !call.onlyTCP() {
		sc.dialedTCP(c, reasonMultipath)
	} else if err == nil {
		sc.dialedTCP(c, call.whyOnlyTCP())
	}
	// Our error says what the dial waited for, but that is worth a type of its own only if TCP was ruled out.
	if _, timedOut := errors.AsType[timeoutError](err); timedOut && call.CanFallBack() {
		err = context.DeadlineExceeded // which package net turns into its own error for that
	}
	return forNet(c), causeForNet(err)
}

func wellFormed(a *net.TCPAddr) bool {
	return a == nil || (len(a.IP) == 0 || a.IP.To16() != nil) && 0 <= a.Port && a.Port <= math.MaxUint16
}

// destination returns the address that the drivers are to dial, as [dialCall.resolve] would.
func destination(network string, raddr *net.TCPAddr) netip.AddrPort {
	remote := addrPort(cmp.Or(raddr, &net.TCPAddr{}))
	switch ip := remote.Addr(); {
	case ip == netip.IPv6Unspecified(), !ip.IsValid() && network == "tcp6":
		return netip.AddrPortFrom(netip.IPv6Loopback(), remote.Port())
	case !ip.IsValid():
		return netip.AddrPortFrom(netip.IPv4Unspecified(), remote.Port())
	}
	return remote
}

// causeForNet takes off the OpError, since package net adds its own.
func causeForNet(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost is ours
		err = op.Err
	}
	if err == (canceledError{}) {
		return context.Canceled // which package net turns into its own error for that
	}
	return err
}

func listenForNet(ctx context.Context, config *net.ListenConfig, network string, laddr *net.TCPAddr, plain plainListen) (net.Listener, error) {
	if transport.IsPlain(ctx) {
		return nil, nil
	}
	lc := ListenConfig{KeepAlive: config.KeepAlive, KeepAliveConfig: config.KeepAliveConfig, Control: config.Control}
	sc, err := lc.scope()
	if err != nil {
		return nil, err
	}
	ctx = transport.Plain(ctx)
	if sc.applyRules(settings.Listen, listenAddr(laddr)); sc.onlyTCP() {
		tcp, err := plain(ctx, config)
		if err != nil {
			return nil, err
		}
		return newCountingListener(tcp, sc), nil
	}
	ln, err := lc.listen(sc, network, laddr.String(), *config, func(config net.ListenConfig) (net.Listener, error) {
		tcp, err := plain(ctx, &config)
		if err != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Addr: laddr, Err: err}
		}
		return tcp, nil
	})
	return listenerForNet(ln), causeForNet(err)
}

// listenAddr returns the address that package net is to listen on, which may lack its IP address.
func listenAddr(laddr *net.TCPAddr) netip.AddrPort {
	addr := addrPort(cmp.Or(laddr, &net.TCPAddr{}))
	return netip.AddrPortFrom(cmp.Or(addr.Addr(), netip.IPv6Unspecified()), addr.Port())
}

func adoptForNet(tcp *net.TCPListener) (net.Listener, error) {
	var lc ListenConfig
	sc, err := lc.inheritedScope(tcp)
	if err != nil {
		return nil, err
	} else if sc.onlyTCP() {
		return newCountingListener(tcp, sc), nil
	}
	ln, err := lc.inherit(sc, tcp)
	return listenerForNet(ln), err
}

// A netListener is a Listener with what a net.TCPListener needs of the one inside it.
type netListener struct{ *Listener }

func listenerForNet(ln net.Listener) net.Listener {
	if l, ok := ln.(*Listener); ok {
		return netListener{l}
	}
	return nil
}

func (l netListener) TCP() *net.TCPListener { return l.l.rawTCP }

func (l netListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return forNet(c), err
}

// A countingListener is all that stands between the program and package net when TCP alone is allowed.
type countingListener struct {
	*net.TCPListener
	scope   scope
	listing *listenerListing
}

func newCountingListener(tcp *net.TCPListener, sc scope) countingListener {
	listing := new(listenerListing)
	listing.add(sc, tcp.Addr().(*net.TCPAddr), func(t Transport) error {
		if t == TCP {
			return nil
		}
		return sc.notAllowed()
	})
	runtime.AddCleanup(tcp, listing.remove, sc) // for a listener that is dropped without Close
	return countingListener{tcp, sc, listing}
}

func (l countingListener) Close() error {
	l.listing.remove(l.scope)
	return l.TCPListener.Close()
}

func (l countingListener) TCP() *net.TCPListener { return l.TCPListener }

func (l countingListener) Accept() (net.Conn, error) {
	c, err := l.TCPListener.Accept()
	if err == nil {
		l.scope.acceptedTCP(c)
	}
	return c, err
}

// A netConn is a Conn with what a net.TCPConn needs of the one inside it.
type netConn struct{ *Conn }

func forNet(c net.Conn) net.Conn {
	if fast, ok := c.(*Conn); ok {
		return netConn{fast}
	}
	return c
}

func (c netConn) WriteBuffers(v *net.Buffers) (int64, error) { return c.writeBuffers(v, "writev") }

func (netConn) MultipathTCP() (bool, error) { return false, nil }

func (c netConn) File() (*os.File, error) {
	if c.c.isClosed() {
		return nil, c.c.opError("file", net.ErrClosed)
	}
	return nil, c.c.opError("file", fmt.Errorf("no socket carries a connection over %v, and a program that needs one must run with SDP_TRANSPORTS=tcp, or have tcp for this address in SDP_RULES: %w",
		c.c.stream.Transport(), errors.ErrUnsupported))
}

package sdp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// portAttempts is how many ports a listener on port 0 tries, to find one that is free
// on every transport. A clash is rare, so a few are enough.
const portAttempts = 5

// Listen is [net.Listen] on every transport at once. It goes on without those
// that can't be had, and adds each as soon as it can be: see [Listener.TransportErr]. For "tcp", "tcp4" and "tcp6"
// the listener is a [*Listener].
func Listen(network, address string) (net.Listener, error) {
	var lc ListenConfig
	return lc.Listen(context.Background(), network, address)
}

// A ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	// These mean what they do in [net.ListenConfig]. Control sees the TCP socket.
	Control         func(network, address string, c syscall.RawConn) error
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Transports are those allowed, in any order. If empty, SDP_RULES and then SDP_TRANSPORTS decide.
	Transports []Transport
	// Devices names the RDMA devices allowed. If empty, SDP_DEVICE decides.
	Devices []string
	// Verify says when a connection needs the proof through TCP. If zero, SDP_VERIFY decides.
	Verify Verify
	// Stall is the longest pause before a connection leaves RDMA for TCP, from 100 ms to a
	// minute. If zero, SDP_STALL decides.
	Stall time.Duration
	// Backlog is how many connections may wait for Accept on each transport. If it
	// is 0, they are as many as for TCP.
	Backlog int
	// MaxConns, if positive, is how many of the listener's connections may be open
	// at once, on all transports together. Further ones are refused or reset.
	MaxConns int

	stack *stack // nil means the process's
}

// Listen is [Listen] with lc's options. The context covers only the name lookup.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	plain := net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
	if !accelerated(network) {
		return plain.Listen(ctx, network, address)
	}
	sc, err := lc.scope()
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	return lc.listen(sc, network, address, plain, func(config net.ListenConfig) (net.Listener, error) {
		return config.Listen(roundHooks(ctx), network, address)
	})
}

// listen opens every transport. It has listenTCP open TCP, with plain or a variant of it.
func (lc *ListenConfig) listen(sc scope, network, address string, plain net.ListenConfig, listenTCP func(net.ListenConfig) (net.Listener, error)) (net.Listener, error) {
	host, service, _ := net.SplitHostPort(address)
	anyPort := service == "" || service == "0"

	for attempt := 1; ; attempt++ {
		var l *listener
		realtime.Do(func() { l = lc.newListener(sc, network) })
		config := plain
		if l.anyPort = anyPort; !anyPort && !sc.onlyTCP() {
			config.Control = l.openBeforeTCP(lc.Control)
		}
		tcp, err := listenTCP(config)
		if err != nil {
			realtime.Do(l.close)
			return nil, err
		}
		// Each transport has its own ports, and TCP chose without asking the others.
		outer, err := l.start(tcp.(*net.TCPListener), host, anyPort && attempt < portAttempts)
		if err != errPortTaken {
			return outer, err
		}
	}
}

func (lc *ListenConfig) scope() (scope, error) {
	sc, err := newScope(lc.stack, overrides{transports: lc.Transports, devices: lc.Devices, verify: lc.Verify, stall: lc.Stall})
	if err == nil && (lc.Backlog < 0 || lc.MaxConns < 0) {
		err = fmt.Errorf("%w: Backlog and MaxConns can't be negative", syscall.EINVAL)
	}
	return sc, err
}

// newListener returns a listener that has no socket yet. It must be called outside any synctest bubble.
func (lc *ListenConfig) newListener(sc scope, network string) *listener {
	l := &listener{
		scope: sc, network: network, options: newOptions(lc.KeepAlive, lc.KeepAliveConfig),
		results: make(chan acceptResult), started: make(chan struct{}), done: make(chan struct{}), timedOut: make(chan struct{}),
		asked: make(chan struct{}), abandoned: make(chan struct{}),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.ctx.Done() // Done makes its channel on first use, which must be outside any bubble.
	l.limit = transport.NewConnLimit(lc.MaxConns, func() { l.tcpConns.releaseClosed(l.limit) })
	l.config = transport.ListenConfig{Backlog: lc.Backlog, Limit: l.limit, Prove: l.prove, Changed: l.relist}
	l.deadline.changed, l.acceptDue.changed = l.onDeadline, l.onAcceptDue
	return l
}

// chooseDrivers gives the listener a service for each allowed driver, unless it has done so. That has to
// wait until package net has resolved the address, which the rules need. It must be called outside any synctest bubble.
func (l *listener) chooseDrivers(addr netip.AddrPort) {
	if l.chosen {
		return
	}
	if l.chosen = true; l.anyPort { // The kernel's choice of a port must not decide which rule matches.
		addr = netip.AddrPortFrom(addr.Addr(), 0)
	}
	l.applyRules(settings.Listen, addr)
	l.config.Config = l.Config
	for _, driver := range l.drivers {
		if l.Allowed&driver.Transports() != 0 {
			l.services = append(l.services, &service{driver: driver, retry: make(chan struct{}, 1)})
		}
	}
}

// openBeforeTCP returns a Control hook that opens the other transports, after the program's own
// hook. Clients that keep dialling a server that restarts would otherwise find TCP first, and stay there.
func (l *listener) openBeforeTCP(control func(string, string, syscall.RawConn) error) func(string, string, syscall.RawConn) error {
	return func(network, address string, raw syscall.RawConn) error {
		if control != nil {
			if err := control(network, address, raw); err != nil {
				return err
			}
		}
		// The network has the socket's own family, which for a wildcard the address may not show.
		host, port, _ := net.SplitHostPort(address)
		if ip, err := netip.ParseAddr(host); err != nil || ip.IsUnspecified() {
			host = map[string]string{"tcp4": "0.0.0.0", "tcp6": "::"}[network]
		}
		if addr, err := netip.ParseAddrPort(net.JoinHostPort(host, port)); err == nil && addr.Port() != 0 {
			l.describe(addr, raw)
			realtime.Do(func() {
				l.chooseDrivers(addr)
				l.opened = l.openAll(nil) == nil // After a failure, start tries again and reports it.
			})
		}
		return nil
	}
}

// describe tells the drivers what the TCP socket serves. Control may have narrowed that, and no
// transport may serve more.
func (l *listener) describe(addr netip.AddrPort, raw syscall.RawConn) {
	if l.socket = describeSocket(raw); addr.Addr().IsLinkLocalUnicast() && addr.Addr().Zone() != "" {
		l.socket.device = "" // The kernel binds the socket to the zone's interface, which narrows nothing.
	}
	l.config.Addr, l.config.V6Only, l.config.SharedPort = addr, l.socket.v6only || l.network == "tcp6", l.socket.reusePort
}

// prove is the listener's side of the proof. A dialler that comes before TCP is open waits for it.
func (l *listener) prove(ctx context.Context, channel transport.Channel, path transport.Path) (transport.Stream, error) {
	select {
	case <-l.started:
		if err := l.awaitGrace(ctx); err != nil {
			return nil, err
		}
		return l.tcp.Verify(ctx, channel, path)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

var errPortTaken = errors.New("the port is taken on another transport")

// start takes over the TCP listener, opens the drivers unless that has been done, and starts to accept.
// With wholePort, it fails with errPortTaken unless every transport has the port free.
func (l *listener) start(tcp *net.TCPListener, host string, wholePort bool) (_ net.Listener, err error) {
	l.addr, l.rawTCP = tcp.Addr().(*net.TCPAddr), tcp
	addr := addrPort(l.addr)
	if _, zone, ok := strings.Cut(host, "%"); ok {
		// Package net listens with Multipath TCP, whose sockets don't report their zone.
		addr = netip.AddrPortFrom(addr.Addr().WithZone(zone), addr.Port())
	}
	raw, err := tcp.SyscallConn()
	if err == nil && l.config.Backlog > 0 {
		err = setBacklog(raw, l.config.Backlog)
	}
	realtime.Do(func() {
		l.chooseDrivers(addr)
		l.tcp = companion.NewListener(tcp, l.companionConfig())
		if l.inherited {
			l.handOver()
		}
		if close(l.started); err == nil && !l.opened {
			l.describe(addr, raw)
			err = l.openAll(l.tcp.Close)
		}
		if wholePort && l.portTaken() {
			err = errPortTaken
		}
		if err != nil {
			l.close()
			return
		}
		l.listing.add(l.scope, l.addr, l.lacks)
		l.accepting.Go(func() { _ = l.acceptLoop(l.acceptTCP) })
		for _, s := range l.services {
			l.accepting.Go(func() { l.serve(s) })
		}
	})
	switch {
	case err == errPortTaken:
		return nil, err
	case err != nil:
		return nil, &net.OpError{Op: "listen", Net: l.network, Addr: l.addr, Err: err}
	}
	outer := &Listener{l: l}
	outer.cleanup = runtime.AddCleanup(outer, func(l *listener) { go l.close() }, l)
	return outer, nil
}

package sdp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// portAttempts is how many ports a listener on port 0 tries, to find one that is free
// on every transport. A clash is rare, so a few are enough.
const portAttempts = 5

// Listen is [net.Listen] on every transport at once. It goes on without those
// that can't be had: see [Listener.TransportErr]. For "tcp", "tcp4" and "tcp6"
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

	// Transports are those allowed, in any order. If empty, SDP_TRANSPORTS decides.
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
	sc, err := newScope(lc.stack, overrides{lc.Transports, lc.Devices, lc.Verify, lc.Stall})
	if err == nil && (lc.Backlog < 0 || lc.MaxConns < 0) {
		err = fmt.Errorf("%w: Backlog and MaxConns can't be negative", syscall.EINVAL)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	host, service, _ := net.SplitHostPort(address)
	anyPort := service == "" || service == "0"

	for attempt := 1; ; attempt++ {
		tcp, err := plain.Listen(ctx, network, address)
		if err != nil {
			return nil, err
		}
		var l *listener
		var again bool
		realtime.Do(func() {
			l = lc.newListener(sc, network, host, tcp.(*net.TCPListener))
			err = l.open(tcp.(*net.TCPListener), lc.Backlog)
			// Each transport has its own ports, and TCP chose without asking the others.
			if again = anyPort && l.portTaken() && attempt < portAttempts; again || err != nil {
				l.close()
			} else {
				l.start()
			}
		})
		if again {
			continue
		}
		if err != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Addr: l.addr, Err: err}
		}
		outer := &Listener{l: l}
		outer.cleanup = runtime.AddCleanup(outer, func(l *listener) { go l.close() }, l)
		return outer, nil
	}
}

func (lc *ListenConfig) newListener(sc scope, network, host string, tcp *net.TCPListener) *listener {
	l := &listener{
		scope: sc, network: network, tcp: companion.NewListener(tcp, sc.companionConfig()), addr: tcp.Addr().(*net.TCPAddr),
		options: newOptions(lc.KeepAlive, lc.KeepAliveConfig),
		results: make(chan acceptResult), done: make(chan struct{}), timedOut: make(chan struct{}),
	}
	l.bound = addrPort(l.addr)
	if _, zone, ok := strings.Cut(host, "%"); ok {
		// Package net listens with Multipath TCP, whose sockets don't report their zone.
		l.bound = netip.AddrPortFrom(l.bound.Addr().WithZone(zone), l.bound.Port())
	}
	l.limit = transport.NewConnLimit(lc.MaxConns, func() { l.tcpConns.releaseClosed(l.limit) })
	l.deadline.changed = l.onDeadline
	return l
}

// open has each allowed driver listen beside TCP. It goes on without those that fail,
// unless that leaves no allowed transport or the cause is a lack of descriptors.
func (l *listener) open(tcp *net.TCPListener, backlog int) error {
	raw, err := tcp.SyscallConn()
	if err == nil && backlog > 0 {
		err = setBacklog(raw, backlog)
	}
	if err != nil {
		return err
	}
	// Control may have narrowed what the socket serves, and no transport may serve more.
	v6only, device := socketScope(raw)
	config := transport.ListenConfig{
		Config: l.Config, Addr: l.bound, V6Only: v6only || l.network == "tcp6", Backlog: backlog, Limit: l.limit,
		Prove: l.tcp.Verify, SharedPort: l.tcp.Shared(),
	}

	var failures []error
	for _, driver := range l.drivers {
		ln, err := l.openDriver(driver, config, device)
		if spare.OutOfDescriptors(err) {
			return descriptorError("socket", err)
		}
		for t := range (l.Allowed & driver.Transports()).All() {
			err := err
			if partial, ok := ln.(transport.PartialListener); ok && err == nil {
				err = partial.TransportErr(t)
			}
			if l.missing[t] = err; err != nil && !slices.ContainsFunc(failures, func(e error) bool { return errors.Is(e, err) }) {
				failures = append(failures, fmt.Errorf("%v: %w", t, err))
			}
		}
	}
	if l.CanFallBack() || len(l.listeners) > 0 {
		return nil
	}
	return errors.Join(failures...)
}

// openDriver does nothing unless one of the driver's transports is allowed. device is
// the interface that the TCP socket is bound to, if any.
func (l *listener) openDriver(driver transport.Driver, config transport.ListenConfig, device string) (transport.Listener, error) {
	switch {
	case l.Allowed&driver.Transports() == 0:
		return nil, nil
	case device != "":
		return nil, fmt.Errorf("only TCP can be bound to interface %s; listen on its address instead", device)
	}
	if l.Allowed&^driver.Transports() == 0 {
		config.CloseTCP = l.tcp.Close
	}
	ln, err := driver.Listen(config)
	if err == nil {
		l.listeners = append(l.listeners, ln)
	}
	return ln, err
}

// portTaken reports whether another program has the port on one of the transports.
func (l *listener) portTaken() bool {
	return errors.Is(errors.Join(l.missing[:]...), syscall.EADDRINUSE)
}

// start gives each open transport a goroutine that accepts on it.
func (l *listener) start() {
	go l.acceptLoop(l.acceptTCP)
	for _, ln := range l.listeners {
		go l.acceptLoop(func() acceptResult {
			s, err := ln.Accept()
			return acceptResult{stream: s, err: err}
		})
	}
	for t := range l.Allowed.All() {
		if err := l.missing[t]; err != nil {
			l.log.log(slog.LevelInfo, "sdp: listening without a transport",
				slog.String("address", l.addr.String()), slog.String("transport", t.String()), slog.Any("error", err))
		}
	}
}

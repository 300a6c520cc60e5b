package sdp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/shm"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	defaultBacklog = 4096 // Linux's for TCP
	portAttempts   = 5
)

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
	sc, err := newScope(lc.stack, lc.Transports, lc.Devices)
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
			err = l.open(lc.Backlog)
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
		scope: sc, network: network, tcp: tcp, addr: tcp.Addr().(*net.TCPAddr),
		options:  newOptions(lc.KeepAlive, lc.KeepAliveConfig),
		arrivals: make(chan arrival), done: make(chan struct{}), timedOut: make(chan struct{}),
	}
	l.bound = addrPort(l.addr)
	if _, zone, ok := strings.Cut(host, "%"); ok {
		// A Multipath TCP socket doesn't report its zone.
		l.bound = netip.AddrPortFrom(l.bound.Addr().WithZone(zone), l.bound.Port())
	}
	l.gate = transport.NewGate(lc.MaxConns, func() { l.tcpConns.sweep(l.gate) })
	l.deadline.changed = l.onDeadline
	return l
}

// open starts the transports beside TCP, and fails if that leaves none allowed.
func (l *listener) open(backlog int) error {
	raw, err := l.tcp.SyscallConn()
	if err == nil && backlog > 0 {
		err = setBacklog(raw, backlog)
	}
	if err != nil {
		return err
	}
	// Control may have narrowed the socket, and no transport may be wider.
	v6only, device := socketScope(raw)
	v6only = v6only || l.network == "tcp6"
	if device != "" {
		err := fmt.Errorf("only TCP can be bound to interface %s; listen on its address instead", device)
		l.missing[SharedMemory], l.missing[RDMA], l.missing[Rsocket] = err, err, err
	}
	if l.allowed.has(SharedMemory) && device == "" {
		ln, err := shm.Listen(l.bound, v6only, backlog)
		if l.missing[SharedMemory] = err; err == nil {
			l.shm = ln
			if l.allowed.has(TCP) {
				ln.AllowFallback()
			}
		}
	}
	if l.allowed.hasFabric() && device == "" {
		err := l.openFabric(v6only, backlog)
		l.missing[RDMA], l.missing[Rsocket] = err, err
	}

	var causes []error
	working := false
	for t := TCP; t.valid(); t++ {
		switch err := l.missing[t]; {
		case !l.allowed.has(t):
			l.missing[t] = errNotAllowed
		case err == nil:
			working = true
		case outOfDescriptors(err):
			return descriptorError("socket", err)
		case t != Rsocket || !l.allowed.has(RDMA): // they fail together
			causes = append(causes, fmt.Errorf("%v: %w", t, err))
		}
	}
	if working {
		return nil
	}
	return errors.Join(causes...)
}

func (l *listener) openFabric(v6only bool, backlog int) (err error) {
	if backlog == 0 {
		backlog = defaultBacklog
	}
	config := fabric.ListenConfig{
		Addr: l.bound, V6Only: v6only, Devices: l.devices,
		Backlog: backlog, Gate: l.gate, Greet: l.allowed.greet,
	}
	l.rdmaLn, err = l.rdma().Listen(config)
	if errors.Is(err, syscall.EADDRINUSE) && !l.allowed.has(TCP) && !l.allowed.has(SharedMemory) {
		// Software iWARP runs over that very TCP port.
		_ = l.tcp.Close()
		l.rdmaLn, err = l.rdma().Listen(config)
	}
	return err
}

func (l *listener) portTaken() bool {
	return errors.Is(errors.Join(l.missing[:]...), syscall.EADDRINUSE)
}

func (l *listener) start() {
	go l.pump(l.acceptTCP)
	if l.shm != nil {
		go l.pump(l.acceptShm)
	}
	if l.rdmaLn != nil {
		go l.pump(l.acceptFabric)
	}
	for t := TCP; t.valid(); t++ {
		if err := l.missing[t]; err != nil && l.allowed.has(t) {
			l.log.log(slog.LevelInfo, "sdp: listening without a transport",
				slog.String("address", l.addr.String()), slog.String("transport", t.String()), slog.Any("error", err))
		}
	}
}

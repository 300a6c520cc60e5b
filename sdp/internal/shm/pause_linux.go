package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A TCP connection carries nothing while either of its addresses is away from the host, and
// carries on if the address comes back. Ours pause likewise. An end stops both directions by
// itself, because its peer may be stopped, or of a release that knows nothing of this.

const (
	// probeTimeout outlasts one repeated ARP request or SYN.
	probeTimeout = 2 * time.Second
	// probeInterval is TCP's shortest retransmission timeout.
	probeInterval = 200 * time.Millisecond
)

// absenceLimit is how long an address may be away before its connections are reset. That is
// ample for a network service to restart. TCP may wait for a quarter of an hour, but a client
// whose server has failed over is better off dialling again. monitors.mu guards it, for tests.
var absenceLimit = 30 * time.Second

var (
	// errPaused tells the writing calls to accept nothing for now. They don't return it.
	errPaused         = errors.New("an address of the connection is away from this host")
	errOtherNamespace = errors.New("the socket is in another network namespace")
)

// A routeKey is the addresses of a connection, as one end sees them.
type routeKey struct {
	local, remote netip.Addr // without zones
	zone          uint32
}

// A route is the connections that share a routeKey. monitors.mu guards it.
type route struct {
	routeKey
	monitor *monitor
	conns   map[*conn]struct{}
	absence *absence // nil while both addresses are local
}

// An absence lasts from when one of a route's addresses leaves until both are back.
type absence struct {
	addr   netip.Addr // the one that is away; the local one if both are
	timer  *realtime.Timer
	cancel context.CancelFunc // ends the probe; nil if there is none
}

// A cutoff is as far as a paused or lost connection may read: what had come before the pause.
type cutoff struct {
	tail position
	end  error // what follows those bytes, or nil while that is not known
	lost error // why the connection was reset, once it is
}

// needsMonitor reports whether either address could leave the host.
func (h hello) needsMonitor() bool { return !h.src.Addr().IsLoopback() || !h.dst.Addr().IsLoopback() }

// prepareMonitor takes the descriptors that joinRoute will need for the connection on fd.
func prepareMonitor(fd int) error {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	_, err := monitorFor(fd)
	return err
}

// joinRoute has the connection paused whenever one of its addresses is away.
func (c *conn) joinRoute(zone uint32) error {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	m, err := monitorFor(c.fd)
	if err != nil {
		return err
	}
	key := routeKey{bare(c.local.Addr()), bare(c.remote.Addr()), zone}
	r, known := m.routes[key]
	if !known {
		r = &route{routeKey: key, monitor: m, conns: map[*conn]struct{}{}}
	}
	// The handshake found both addresses local, but the monitor may have older or newer news.
	if !known || r.absence != nil {
		if err := r.update(); err != nil {
			return err
		}
	}
	m.routes[key], r.conns[c], c.route = r, struct{}{}, r
	if r.absence != nil {
		c.pause()
	}
	return nil
}

// leaveRoute undoes joinRoute. After it, the monitor does not touch the connection.
func (c *conn) leaveRoute() {
	if r := c.route; r != nil {
		monitors.mu.Lock()
		defer monitors.mu.Unlock()
		if delete(r.conns, c); len(r.conns) == 0 {
			r.monitor.tidySoon()
		}
	}
}

// catchUp acts on a change that the monitor has not got to, as when the process has been stopped.
func (r *route) catchUp() {
	if r != nil && r.monitor.behind() {
		monitors.mu.Lock()
		defer monitors.mu.Unlock()
		_ = r.update() // If this fails, it is left to the monitor.
	}
}

// update asks the routing table about the addresses, and pauses or resumes the connections.
func (r *route) update() error {
	away, err := r.findAway()
	switch {
	case err != nil:
		return err
	case !away.IsValid():
		r.endAbsence()
	case r.absence != nil:
		r.absence.addr = away
	default:
		for c := range r.conns {
			c.pause()
		}
		a, limit := &absence{addr: away}, absenceLimit
		a.timer = realtime.AfterFunc(limit, func() { r.reset(a, fmt.Sprint("has been away from this host for ", limit)) })
		r.absence = a
	}
	return nil
}

// findAway returns an address that is not local, or else the zero Addr.
func (r *route) findAway() (netip.Addr, error) {
	for _, addr := range []netip.Addr{r.local, r.remote} {
		if addr.IsLoopback() {
			continue
		}
		if _, err := routeSource(r.monitor.queries, addr, r.zone); errors.Is(err, errNotLocal) {
			return addr, nil
		} else if err != nil {
			return netip.Addr{}, err
		}
	}
	return netip.Addr{}, nil
}

// endAbsence resumes the connections that are paused.
func (r *route) endAbsence() {
	a := r.absence
	if a == nil {
		return
	}
	r.absence = nil
	if a.timer.Stop(); a.cancel != nil {
		a.cancel()
	}
	for c := range r.conns {
		c.leavePause(peerAlive)
	}
}

// reset fails the paused connections, unless a is over. what says what became of the address.
func (r *route) reset(a *absence, what string) {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	if r.absence != a {
		return
	}
	if _ = r.update(); r.absence != a { // If the query fails, the last answer stands.
		return
	}
	err := fmt.Errorf("address %v %s: %w", a.addr, what, unix.ECONNRESET)
	for c := range r.conns {
		c.lose(err)
	}
	r.endAbsence()
	_ = r.update() // This begins a new absence, for a connection whose handshake is under way.
}

// startProbe is called when a paused connection has bytes to send. If only the peer's address is
// away, TCP would send them out, and a host that now has the address would answer with a reset.
func (r *route) startProbe() {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	a := r.absence
	if a == nil || a.cancel != nil || a.addr == r.local {
		return
	}
	realtime.Do(func() {
		var ctx context.Context
		ctx, a.cancel = context.WithCancel(context.Background())
		go func() {
			if r.probe(ctx) {
				r.reset(a, "has moved to another host")
			}
		}()
	})
}

// probe reports whether some host answers for the remote address before the context ends. It
// dials port 0, where no program can listen, so that none sees a connection.
func (r *route) probe(ctx context.Context) bool {
	d := net.Dialer{Timeout: probeTimeout, LocalAddr: r.tcpAddr(r.local)}
	d.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { // Control fails only on a closed socket.
			if namespaceOf(int(fd)) != r.monitor.namespace {
				err = errOtherNamespace
			}
		})
		return err
	}
	for {
		c, err := d.DialContext(transport.Plain(ctx), "tcp", r.tcpAddr(r.remote).String())
		switch {
		case err == nil: // A proxy may take every port.
			_ = c.Close()
			return true
		case errors.Is(err, unix.ECONNREFUSED):
			return true
		case errors.Is(err, errOtherNamespace):
			return false
		}
		select {
		case <-ctx.Done():
			return false
		case <-time.After(probeInterval):
		}
	}
}

func (r *route) tcpAddr(a netip.Addr) *net.TCPAddr {
	if needsZone(a) {
		a = a.WithZone(fmt.Sprint(r.zone))
	}
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(a, 0))
}

// pause stops the connection in both directions, unless it has ended. The caller holds
// monitors.mu, as it does for the next two methods.
func (c *conn) pause() {
	if hungUp(c.fd) {
		c.peerGone(c.own.tail.Load())
	}
	if c.peerStatus.Load() != peerAlive {
		return
	}
	end := c.readEnd(peerAlive) // Load this before the tail, so that no byte ahead of the end is missed.
	c.cutoff.Store(&cutoff{tail: unpack(c.peer.tail.Load()), end: end})
	if c.peerStatus.CompareAndSwap(peerAlive, peerAway) {
		c.Wake(transport.Out) // A blocked Write has bytes to send, so it should start the probe.
	}
}

// leavePause gives a paused connection another status, and reports whether it was paused.
func (c *conn) leavePause(status uint32) bool {
	if !c.peerStatus.CompareAndSwap(peerAway, status) {
		return false
	}
	c.Wake(transport.In)
	c.Wake(transport.Out)
	return true
}

// lose resets a paused connection.
func (c *conn) lose(err error) {
	if c.peerStatus.Load() != peerAway {
		return
	}
	cut := *c.cutoff.Load()
	if cut.lost = err; cut.end == nil {
		cut.end = err
	}
	c.cutoff.Store(&cut)
	if c.leavePause(peerLost) {
		c.own.state.Or(stateReset)
		shutdown(c.fd)
	}
}

// beforeCutoff is incoming for a connection that is paused or lost.
func (c *conn) beforeCutoff() (tail position, end error) {
	cut := c.cutoff.Load()
	if !cut.tail.minus(c.in.tail).within(position{smallSize, c.version.capacity()}) {
		return c.in.tail, cut.end // The reader loaded a later tail just as the pause began.
	}
	return cut.tail, cut.end
}

// unlessPaused turns the error with which a writing call can't begin into the one that it returns.
func (c *conn) unlessPaused(err error) error {
	if !errors.Is(err, errPaused) {
		return err
	}
	c.route.startProbe()
	return nil
}

package cm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// lostPatience is how long a listener that is lost waits for the handshakes that were under
// way. It can't be replaced meanwhile.
const lostPatience = 500 * time.Millisecond

// kernelBacklog is the most that Linux allows by default. The kernel drops the
// requests beyond its backlog, and their diallers wait for seconds to send them
// again. So it gets a long one, and we reject those beyond the program's.
const kernelBacklog = 1024

// A HelloFunc reads the private data of a request. It returns the Conn that will serve
// it, or else nil and the reason for the reject. With neither, the reject has no
// private data, and looks like another program's. It must not block.
type HelloFunc func(hello []byte) (Conn, Reason)

// A Listener finishes handshakes in the background. bind.go has its ids, and
// accept.go its requests. It implements transport.Listener and transport.Drainer.
type Listener struct {
	transport.ListenConfig
	m       *Manager
	onHello HelloFunc
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc

	anyPort     bool   // the port is not that of a TCP listener
	iwarpBarred string // why it keeps off iWARP, if it does

	idMu sync.Mutex // comes before the manager's lock
	binding

	mu       sync.Mutex
	changed  sync.Cond                   // Accept has something to return
	pending  map[Conn]*endpoint.Endpoint // in their handshake or in the queue; at most Backlog
	queue    []arrival
	shortage error // of descriptors, for Accept to report once
	stopped  error // why it takes no more requests; Accept returns that once nothing is pending
	overdue  bool  // Accept waits no longer for handshakes
}

// An arrival is a connection that waits for Accept, and the stream that Accept will return for it.
type arrival struct {
	conn   Conn
	stream transport.Stream
}

// ListenOnAnyPort is Listen on a port that the kernel chooses. The address must be a wildcard,
// so that no device's removal can take the port away.
func (m *Manager) ListenOnAnyPort(config transport.ListenConfig, onHello HelloFunc) (*Listener, uint16, error) {
	ln := m.newListener(config, onHello)
	ln.anyPort = true
	if m.mayUseIWARP(config) {
		// The connection manager would choose without asking TCP.
		port, release, err := m.host.ReserveTCPPort(config.Addr.Addr())
		if err != nil {
			ln.cancel()
			return nil, 0, err
		}
		ln.port, ln.release = port, []func(){release}
	} else {
		ln.iwarpBarred = "another program may have the TCP port"
	}
	if err := ln.start(); err != nil {
		return nil, 0, err
	}
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	return ln, ln.port, nil
}

// Listen starts a listener. config.Backlog must not be 0.
func (m *Manager) Listen(config transport.ListenConfig, onHello HelloFunc) (*Listener, error) {
	switch {
	case m.host.IsLoopback(config.Addr.Addr()):
		return nil, ErrLoopback // the kernel would take it for a wildcard
	case config.BeforeTCP && m.mayUseIWARP(config):
		return nil, transport.ErrAfterTCP
	}
	ln := m.newListener(config, onHello)
	if err := ln.start(); err != nil {
		return nil, err
	}
	return ln, nil
}

func (m *Manager) newListener(config transport.ListenConfig, onHello HelloFunc) *Listener {
	ln := &Listener{
		ListenConfig: config, m: m, onHello: onHello, iwarpBarred: iwarpBarred(config), pending: map[Conn]*endpoint.Endpoint{},
		binding: binding{ids: map[provider.Addr]provider.ID{}, port: config.Addr.Port(), reported: map[string]bool{}},
	}
	ln.changed.L = &ln.mu
	ln.ctx, ln.cancel = context.WithCancel(context.Background())
	return ln
}

func (ln *Listener) start() error {
	err := ln.bind()
	if err != nil {
		_ = ln.Close()
	}
	return err
}

// hasFamilyOf reports whether a wildcard listener serves addresses of the same family as a.
func (ln *Listener) hasFamilyOf(a netip.Addr) bool {
	bound := ln.Addr.Addr()
	return bound.Is4() == a.Is4() || bound.Is6() && !ln.V6Only
}

func (ln *Listener) onEvent(event provider.Event) {
	if event.Err != nil {
		ln.end(event.Err) // The manager has reported it.
		return
	}
	switch event.Type {
	case verbs.EventConnectRequest:
		ln.onRequest(event.ID, event.PrivateData)
	case verbs.EventDeviceRemoval:
		ln.lose(fmt.Errorf("the RDMA device of the listener on %v was removed", ln.Addr))
	case verbs.EventAddrChange: // The id stays on the old device.
		ln.lose(fmt.Errorf("the address of the listener on %v has moved to another RDMA device", ln.Addr))
	}
}

// stop turns further requests away, and reports whether it was the first to.
func (ln *Listener) stop(why error) bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.stopped != nil {
		return false
	}
	ln.stopped = why
	ln.changed.Signal()
	return true
}

// lose reports why a listener can get no more requests, and ends it.
func (ln *Listener) lose(cause error) {
	if ln.end(cause) {
		ln.m.config.Fault(netip.AddrPort{}, cause)
	}
}

// end has Accept give ErrLost, so that the owner makes another listener. It reports false if this
// one had stopped already, and does not block.
func (ln *Listener) end(cause error) bool {
	if !ln.stop(fmt.Errorf("%w: %w", transport.ErrLost, cause)) {
		return false
	}
	go func() {
		ln.unbind() // A device's removal waits for this.
		select {
		case <-ln.ctx.Done():
		case <-time.After(lostPatience):
		}
		ln.mu.Lock()
		defer ln.mu.Unlock()
		ln.overdue = true
		ln.changed.Signal()
	}()
	return true
}

// Drain implements transport.Drainer. The ids of requests don't hold the port.
func (ln *Listener) Drain() {
	ln.stop(net.ErrClosed)
	ln.unbind()
}

// Err returns why the listener can take no requests now, or nil if it can. A wildcard's id outlives
// every device and serves those that come later, with no event for either, so this asks the host.
func (ln *Listener) Err() error {
	ln.mu.Lock()
	stopped := ln.stopped
	ln.mu.Unlock()
	if stopped != nil {
		return stopped
	}
	if err := ln.checkDevices(); err != nil {
		return err
	}
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if len(ln.ids) == 0 {
		return cmp.Or(ln.lookErr, errNoDeviceForAddr)
	}
	return nil
}

// Close frees the port, and resets the connections that Accept has not returned.
func (ln *Listener) Close() error {
	ln.cancel()
	ln.Drain()
	ln.mu.Lock()
	defer ln.mu.Unlock()
	pending, queue := ln.pending, ln.queue
	ln.pending, ln.queue = nil, nil
	ln.changed.Broadcast()
	go func() { // there may be thousands
		for _, a := range queue {
			if _, bare := a.stream.(Conn); !bare {
				a.stream.Abort() // or it would move to TCP
			}
		}
		for _, ep := range pending {
			ep.Discard()
		}
	}()
	return nil
}

package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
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

// A Listener finishes handshakes in the background. This file has its id, and
// accept.go its requests. It implements transport.Listener and transport.Drainer.
type Listener struct {
	transport.ListenConfig
	m       *Manager
	onHello HelloFunc
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc

	idMu    sync.Mutex  // comes before the manager's lock
	id      provider.ID // nil once it has stopped
	unwatch func()      // ends the watch on the address, if there is one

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
	ln, err := m.Listen(config, onHello)
	if err != nil {
		return nil, 0, err
	}
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if ln.id == nil {
		return nil, 0, ln.Err()
	}
	return ln, ln.id.LocalAddr().Port(), nil
}

// Listen starts a listener. config.Backlog must not be 0.
func (m *Manager) Listen(config transport.ListenConfig, onHello HelloFunc) (*Listener, error) {
	if m.host.IsLoopback(config.Addr.Addr()) {
		return nil, ErrLoopback // the kernel would take it for a wildcard
	}
	ln := &Listener{ListenConfig: config, m: m, onHello: onHello, pending: map[Conn]*endpoint.Endpoint{}}
	ln.changed.L = &ln.mu
	ln.ctx, ln.cancel = context.WithCancel(context.Background())
	if err := ln.bind(); err != nil {
		_ = ln.Close()
		return nil, err
	}
	return ln, nil
}

// bind makes an id and listens on it.
func (ln *Listener) bind() error {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	id, err := ln.m.newID()
	if err != nil {
		return err
	}
	ln.m.setHandler(id, ln.onEvent)
	if err = ln.watchAddr(); err == nil {
		err = id.Bind(ln.Addr, ln.V6Only)
	}
	if !ln.Addr.Addr().IsUnspecified() {
		if err == nil {
			err = checkDevice(id.Device(), ln.Devices)
		} else if errors.Is(err, syscall.ENODEV) {
			err = checkDevice(nil, nil)
		}
	}
	if err == nil && ln.m.config.HasTOS {
		err = id.SetTOS(ln.m.config.TOS)
	}
	if err == nil {
		err = id.Listen(max(ln.Backlog, kernelBacklog))
	}
	if err != nil {
		ln.m.closeID(id)
		return err
	}
	ln.id = id
	ln.m.addListener(id)
	return nil
}

// watchAddr comes before Bind, so that no removal is missed. A sandbox may forbid the watch, and
// the listener then does without.
func (ln *Listener) watchAddr() (err error) {
	if ln.Addr.Addr().IsUnspecified() {
		return nil
	}
	ln.unwatch, err = ln.m.host.WatchAddr(ln.Addr.Addr(), func() {
		ln.lose(fmt.Errorf("the address of the listener on %v was removed from its interface", ln.Addr))
	})
	if !spare.OutOfDescriptors(err) {
		return nil
	}
	return err
}

func (ln *Listener) unbind() {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if ln.unwatch != nil {
		ln.unwatch()
		ln.unwatch = nil
	}
	if ln.id != nil {
		ln.m.closeID(ln.id)
		ln.id = nil
	}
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
	names, err := ln.m.host.Devices()
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	if !slices.ContainsFunc(names, func(name string) bool { return allows(ln.Devices, name) }) {
		return fmt.Errorf("%w: %w: the host has %s, and SDP_DEVICE or Devices allows only %s",
			syscall.ENODEV, ErrWrongDevice, strings.Join(names, ", "), strings.Join(ln.Devices, ", "))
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
	go func() { // each disconnect is a device command, and there may be thousands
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

package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// relistenInterval is how often a listener whose device is gone looks for it. No
// event tells of a new device.
const relistenInterval = 250 * time.Millisecond

// kernelBacklog is the most that Linux allows by default. The kernel drops the
// requests beyond its backlog, and their diallers wait for seconds to send them
// again. So it gets a long one, and we reject those beyond the program's.
const kernelBacklog = 1024

// A HelloFunc reads the private data of a request. It returns the Conn that will serve
// it, or else nil and the reason for the reject. With neither, the reject has no
// private data, and looks like another program's. It must not block.
type HelloFunc func(hello []byte) (Conn, Reason)

// A listener finishes handshakes in the background. This file has its id, and
// accept.go its requests.
type listener struct {
	transport.ListenConfig
	m       *Manager
	onHello HelloFunc
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc

	idMu sync.Mutex  // comes before the manager's lock
	id   provider.ID // nil while the device is gone

	mu       sync.Mutex
	changed  sync.Cond                   // Accept has something to return
	pending  map[Conn]*endpoint.Endpoint // in their handshake or in the queue; at most Backlog
	queue    []arrival
	shortage error // of descriptors, for Accept to report once
}

// An arrival is a connection that waits for Accept, and the stream that Accept will return for it.
type arrival struct {
	conn   Conn
	stream transport.Stream
}

// ListenOnAnyPort is Listen on a port that the kernel chooses. The address must be a wildcard,
// so that no device's removal can take the port away.
func (m *Manager) ListenOnAnyPort(config transport.ListenConfig, onHello HelloFunc) (transport.Listener, uint16, error) {
	ln, err := m.Listen(config, onHello)
	if err != nil {
		return nil, 0, err
	}
	return ln, ln.(*listener).id.LocalAddr().Port(), nil
}

// Listen starts a listener. config.Backlog must not be 0.
func (m *Manager) Listen(config transport.ListenConfig, onHello HelloFunc) (transport.Listener, error) {
	if m.host.IsLoopback(config.Addr.Addr()) {
		return nil, ErrLoopback // the kernel would take it for a wildcard
	}
	ln := &listener{ListenConfig: config, m: m, onHello: onHello, pending: map[Conn]*endpoint.Endpoint{}}
	ln.changed.L = &ln.mu
	ln.ctx, ln.cancel = context.WithCancel(context.Background())
	if err := ln.bind(); err != nil {
		ln.cancel()
		return nil, err
	}
	return ln, nil
}

// bind makes an id and listens on it, unless the listener is closed.
func (ln *listener) bind() error {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if ln.ctx.Err() != nil {
		return nil
	}
	id, err := ln.m.newID()
	if err != nil {
		return err
	}
	ln.m.setHandler(id, ln.onEvent)
	err = id.Bind(ln.Addr, ln.V6Only)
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

func (ln *listener) unbind() {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if ln.id != nil {
		ln.m.closeID(ln.id)
		ln.id = nil
	}
}

func (ln *listener) onEvent(event provider.Event) {
	switch event.Type {
	case verbs.EventConnectRequest:
		ln.onRequest(event.ID, event.PrivateData)
	case verbs.EventDeviceRemoval:
		ln.m.config.Fault(netip.AddrPort{}, fmt.Errorf("the RDMA device of the listener on %v was removed", ln.Addr))
		go ln.relisten()
	}
}

// relisten lets go of a device that is being removed, and listens again as soon as it is back.
func (ln *listener) relisten() {
	ln.unbind()
	for bound := false; !bound; bound = ln.bind() == nil {
		select {
		case <-ln.ctx.Done():
		case <-time.After(relistenInterval):
		}
	}
}

// Close frees the port, and resets the connections that Accept has not returned.
func (ln *listener) Close() error {
	ln.cancel()
	ln.unbind()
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

package fabric

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// relistenInterval is how often a listener whose device is gone looks for it.
const relistenInterval = 250 * time.Millisecond

// kernelBacklog is the most that Linux allows by default. The kernel drops the
// requests beyond its backlog, and their diallers wait for seconds to send them
// again. So it gets a long one, and we reject those beyond the program's.
const kernelBacklog = 1024

// ListenConfig says where and how to listen.
type ListenConfig struct {
	Addr    netip.AddrPort
	V6Only  bool
	Devices []string // those allowed; none means all
	Backlog int      // most connections in their handshake or waiting for Accept
	// Gate is entered for each connection. Whoever accepts it must leave.
	Gate *transport.ConnLimit
	// Greet reads a hello, and returns the protocol for it or why there is none.
	// With neither, the reject doesn't say that we are one of ours.
	Greet func(hello []byte) (Factory, sdpwire.Reason)
}

// A Listener finishes handshakes in the background.
type Listener struct {
	f      *Fabric
	config ListenConfig
	ctx    context.Context // ends at Close
	cancel context.CancelFunc
	ready  chan struct{}

	idMu sync.Mutex  // comes before the fabric's lock
	id   provider.ID // nil while the device is gone

	mu       sync.Mutex
	pending  map[*Link]struct{} // in their handshake or in the queue
	queue    []*Link
	shortage error // for Accept to report once
}

// Listen starts a listener.
func (f *Fabric) Listen(config ListenConfig) (*Listener, error) {
	if f.host.IsLoopback(config.Addr.Addr()) {
		// The connection manager would take it for a wildcard.
		return nil, ErrLoopback
	}
	ln := &Listener{f: f, config: config, ready: make(chan struct{}, 1), pending: map[*Link]struct{}{}}
	ln.ctx, ln.cancel = context.WithCancel(context.Background())
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if err := ln.bind(); err != nil {
		ln.cancel()
		return nil, err
	}
	return ln, nil
}

func (ln *Listener) bind() error {
	id, err := ln.f.newID(ln.onEvent)
	if err != nil {
		return err
	}
	err = id.Bind(ln.config.Addr, ln.config.V6Only)
	if !ln.config.Addr.Addr().IsUnspecified() {
		if err == nil {
			err = checkDevice(id.Device(), ln.config.Devices)
		} else if errors.Is(err, syscall.ENODEV) {
			err = checkDevice(nil, nil)
		}
	}
	if err == nil && ln.f.config.HasTOS {
		err = id.SetTOS(ln.f.config.TOS)
	}
	if err == nil {
		err = id.Listen(max(ln.config.Backlog, kernelBacklog))
	}
	if err != nil {
		ln.f.closeID(id)
		return err
	}
	ln.id = id
	ln.f.addListener(id)
	return nil
}

func (ln *Listener) onEvent(event provider.Event) {
	switch event.Type {
	case verbs.EventConnectRequest:
		ln.onRequest(event.ID, event.PrivateData)
	case verbs.EventDeviceRemoval:
		ln.f.fault(netip.AddrPort{}, fmt.Errorf("the RDMA device of the listener on %v was removed", ln.config.Addr))
		go ln.relisten()
	}
}

// relisten lets go of the device, and listens again as soon as it is back.
func (ln *Listener) relisten() {
	ln.unbind()
	for bound := false; !bound; {
		select {
		case <-ln.ctx.Done():
			return
		case <-time.After(relistenInterval):
		}
		ln.idMu.Lock()
		bound = ln.ctx.Err() != nil || ln.bind() == nil
		ln.idMu.Unlock()
	}
}

func (ln *Listener) unbind() {
	ln.idMu.Lock()
	defer ln.idMu.Unlock()
	if ln.id != nil {
		ln.f.closeID(ln.id)
		ln.id = nil
	}
}

// serves reports whether a request is for an address that TCP would accept on.
func (ln *Listener) serves(id provider.ID) bool {
	bound, local, remote := ln.config.Addr.Addr(), id.LocalAddr().Addr().Unmap(), id.RemoteAddr().Addr().Unmap()
	switch {
	case ln.f.host.IsLoopback(remote) || ln.f.host.IsLoopback(local) || checkDevice(id.Device(), ln.config.Devices) != nil:
		return false
	case !bound.IsUnspecified():
		return bound.WithZone("") == local.WithZone("")
	}
	return bound.Is4() == local.Is4() || bound.Is6() && !ln.config.V6Only
}

func (ln *Listener) onRequest(id provider.ID, hello []byte) {
	var factory Factory
	reason := sdpwire.NotOffered
	if ln.serves(id) {
		factory, reason = ln.config.Greet(hello)
	}
	if factory != nil {
		l := ln.f.newLink()
		l.id, l.onLive = id, func(live bool) { ln.onHandshake(l, live) }
		if reason = ln.admit(l); reason == 0 {
			ln.f.setHandler(id, l.onEvent)
			go ln.accept(l, factory)
			return
		}
	}
	var data []byte
	if reason != 0 {
		data = reason.Bytes()
	}
	_ = id.Reject(data) // fails if the dialler has given up
	ln.f.closeID(id)
}

func (ln *Listener) admit(l *Link) sdpwire.Reason {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	switch {
	case ln.ctx.Err() != nil:
		return sdpwire.NotOffered
	case len(ln.pending) >= ln.config.Backlog:
		return sdpwire.BacklogFull
	case !ln.config.Gate.Acquire():
		return sdpwire.TooManyConns
	}
	ln.pending[l] = struct{}{}
	return 0
}

func (ln *Listener) accept(l *Link, factory Factory) {
	params, err := l.open(ln.ctx, factory)
	l.Lock()
	defer l.Unlock()
	defer l.Drop()
	if err == nil {
		err = l.err
	}
	if err != nil {
		_ = l.id.Reject(ln.refusal(l, err).Bytes())
		l.Fail(err)
		return
	}
	l.running = true
	l.timer = realtime.AfterFunc(ln.f.config.HandshakeTimeout, func() {
		l.Lock()
		defer l.Unlock()
		// It may be our own process that was stopped.
		if l.Poll(); l.onLive != nil {
			l.Fail(fmt.Errorf("%w: the dialler never finished its handshake", syscall.ETIMEDOUT))
		}
	})
	l.arm()
	if l.err != nil {
		return
	}
	l.Unlock() // the manager's events must not wait behind the queue for slow calls
	err = ln.f.slowly(ln.ctx, func() error { return l.id.Accept(params) })
	l.Lock()
	if err != nil {
		l.Fail(syscall.ECONNRESET) // the dialler has given up, or we are closing
	}
}

// refusal says what a dialler is told of err.
func (ln *Listener) refusal(l *Link, err error) sdpwire.Reason {
	if ln.ctx.Err() != nil {
		return sdpwire.NotOffered
	}
	ln.f.fault(l.remote, err)
	switch {
	case errors.Is(err, ErrNoMemory):
		return sdpwire.NoMemory
	case errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE):
		ln.mu.Lock()
		defer ln.mu.Unlock()
		ln.shortage = err
		nudge(ln.ready)
		return sdpwire.BacklogFull // so that the dialler waits, as it would for TCP
	}
	return sdpwire.NoResources
}

func (l *Link) checkLive() {
	if !l.protocol.Live(l.established) {
		return
	}
	l.notifyLater()
	l.timer.Stop()
	l.endHandshake(true)
}

func (l *Link) endHandshake(live bool) {
	tell := l.onLive
	l.onLive = nil
	tell(live)
}

func (ln *Listener) onHandshake(l *Link, live bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if live {
		ln.queue = append(ln.queue, l)
		nudge(ln.ready)
		return
	}
	delete(ln.pending, l)
	ln.config.Gate.Release()
}

// Accept waits for a connection, for one caller at a time. An error other than
// net.ErrClosed says that descriptors ran out, and passes.
func (ln *Listener) Accept() (transport.Stream, error) {
	for ln.ctx.Err() == nil {
		if s, err := ln.take(); s != nil || err != nil {
			return s, err
		}
		select {
		case <-ln.ready:
		case <-ln.ctx.Done():
		}
	}
	return nil, net.ErrClosed
}

func (ln *Listener) take() (transport.Stream, error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if len(ln.queue) == 0 {
		err := ln.shortage
		ln.shortage = nil
		return nil, err
	}
	l := ln.queue[0]
	ln.queue[0], ln.queue = nil, ln.queue[1:]
	delete(ln.pending, l)
	return l.protocol, nil
}

// Close frees the port and resets the connections that Accept has not had.
func (ln *Listener) Close() error {
	ln.cancel()
	ln.unbind()
	ln.mu.Lock()
	pending := ln.pending
	ln.pending, ln.queue = nil, nil
	ln.mu.Unlock()
	if len(pending) > 0 {
		go func() {
			for l := range pending {
				l.Lock()
				l.Fail(errClosed)
				l.abandon()
				l.Unlock()
			}
		}()
	}
	return nil
}

package cm

import (
	"errors"
	"net"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// onRequest takes over the id of a request, and rejects it or starts to accept it.
func (ln *Listener) onRequest(id provider.ID, hello []byte) {
	var conn Conn
	reason := NotOffered
	if ln.serves(id) {
		conn, reason = ln.onHello(hello)
	}
	if conn != nil {
		ep := ln.m.endpoints.New(id, func(result error) { ln.onHandshake(conn, result) })
		if reason = ln.admit(conn, ep); reason == 0 {
			ln.m.setHandler(id, func(event provider.Event) { deliver(ep, event, true) })
			go func() { ep.EndSetup(ln.reply(id, conn, ep)) }()
			return
		}
	}
	var data []byte
	if reason != 0 {
		data = reason.Bytes()
	}
	_ = id.Reject(data) // fails if the dialler has given up
	ln.m.closeID(id)
}

// serves reports whether a request is for an address that TCP would accept on.
func (ln *Listener) serves(id provider.ID) bool {
	bound, local, remote := ln.Addr.Addr(), id.LocalAddr().Addr(), id.RemoteAddr().Addr()
	switch {
	case ln.m.host.IsLoopback(remote) || ln.m.host.IsLoopback(local) || checkDevice(id.Device(), ln.Devices) != nil:
		return false
	case !bound.IsUnspecified():
		return bound.WithZone("") == local.WithZone("")
	}
	return ln.hasFamilyOf(local)
}

// admit gives a connection a slot in the backlog and under the limit, or says why there is none.
func (ln *Listener) admit(conn Conn, ep *endpoint.Endpoint) Reason {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	switch {
	case ln.stopped != nil:
		return NotOffered
	case len(ln.pending) >= ln.Backlog:
		return BacklogFull
	case !ln.Limit.Acquire():
		return TooManyConns
	}
	if _, ok := conn.(Unproven); ok {
		ln.Limit.Release()
	}
	ln.pending[conn] = ep
	return 0
}

// reply opens conn and accepts the request, or rejects it if that fails.
func (ln *Listener) reply(id provider.ID, conn Conn, ep *endpoint.Endpoint) error {
	var mtu int
	_ = ln.m.endpoints.Throttle(ln.ctx, func() error { // If we are closing, Open fails too.
		if mtu = smallerMTU(id, conn); mtu == 0 {
			ln.m.moveAside(id)
		}
		return nil
	})
	if mtu != 0 {
		ep.Discard()                  // which frees the backlog's slot, before the dialler can ask for it again
		_ = id.Reject(mtuReject(mtu)) // fails if the dialler has given up
		return ErrDeclined
	}
	// Only on RoCE does the request carry the dialler's. On InfiniBand it has the subnet's.
	_ = id.SetAckTimeout(ackTimeout(ln.Stall))
	params, err := conn.Open(ln.ctx, ep)
	if err == nil {
		ep.Lock()
		err = ep.Err()
		ep.Unlock()
	}
	if err != nil {
		_ = id.Reject(ln.rejectReason(ep, err).Bytes())
		return err
	}
	if err := ep.ExpectPeer(); err != nil {
		return err // from here on the endpoint reports its own faults, and closing the id rejects
	}
	if ln.m.endpoints.Throttle(ln.ctx, func() error { return id.Accept(params) }) != nil {
		return syscall.ECONNRESET // the dialler has given up, or we are closing
	}
	return nil
}

// rejectReason reports the failure to open a connection, and returns what the dialler is told of it.
func (ln *Listener) rejectReason(ep *endpoint.Endpoint, err error) Reason {
	if ln.ctx.Err() != nil || errors.Is(err, ErrDeclined) {
		return NotOffered
	}
	_, remote := ep.Addrs() // zero if the device did not open, which is no fault of this one connection
	ln.m.config.Fault(remote, err)
	switch {
	case errors.Is(err, mem.ErrNoMemory):
		return NoMemory
	case spare.OutOfDescriptors(err):
		ln.mu.Lock()
		defer ln.mu.Unlock()
		ln.shortage = err
		ln.changed.Signal()
		return BacklogFull // so that the dialler waits, as it would for TCP
	}
	return NoResources
}

// onHandshake queues a connection for Accept, or frees its slots if it has not come about.
func (ln *Listener) onHandshake(conn Conn, result error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	switch unproven, ok := conn.(Unproven); {
	case result == nil && ok:
		go ln.prove(conn, unproven)
	case result == nil:
		ln.enqueue(arrival{conn, conn})
	case ok:
		ln.forget(conn)
	default:
		ln.forget(conn)
		ln.Limit.Release()
	}
}

// forget frees the backlog's slot of a connection that has not come about.
func (ln *Listener) forget(conn Conn) {
	if delete(ln.pending, conn); ln.stopped != nil {
		ln.changed.Signal()
	}
}

func (ln *Listener) enqueue(a arrival) {
	ln.queue = append(ln.queue, a)
	ln.changed.Signal()
}

func (ln *Listener) prove(conn Conn, unproven Unproven) {
	s, err := unproven.Prove()
	ln.mu.Lock()
	queued := err == nil && ln.ctx.Err() == nil && ln.Limit.Acquire()
	if queued {
		ln.enqueue(arrival{conn, s})
	} else {
		ln.forget(conn)
	}
	ln.mu.Unlock()
	if err != nil {
		conn.Close() // which delivers the last word of the proof
	} else if !queued {
		s.Abort()
	}
}

// Accept waits for a connection. An error other than net.ErrClosed or transport.ErrLost says
// that descriptors ran out, which may pass.
func (ln *Listener) Accept() (transport.Stream, error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	for ; ln.ctx.Err() == nil; ln.changed.Wait() {
		if len(ln.queue) > 0 {
			a := ln.queue[0]
			ln.queue[0], ln.queue = arrival{}, ln.queue[1:]
			delete(ln.pending, a.conn)
			return a.stream, nil
		}
		if ln.stopped != nil && (len(ln.pending) == 0 || ln.overdue) {
			return nil, ln.stopped
		}
		if err := ln.shortage; err != nil {
			ln.shortage = nil
			return nil, err
		}
	}
	return nil, net.ErrClosed
}

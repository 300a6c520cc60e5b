package endpoint

import (
	"context"
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// Retries is the retry count for the handshake's parameters. With the timeout that
// package cm sets, a busy connection fails about 4 s after its link is cut. It is
// not the usual 7, which Soft-RoCE would take to mean for ever.
const Retries = 6

// RNRRetries is how often the peer tries again if our device says that it has no receive. Credits
// prevent that, but a card may say so for a moment when it is short of its own resources.
const RNRRetries = 3

// Attach gives the endpoint its handler, and a worker on the device to which its
// id is bound. If it succeeds, h will be released in the end. It takes the lock.
func (e *Endpoint) Attach(ctx context.Context, h Handler) error {
	var d *device
	err := e.group.Throttle(ctx, func() (err error) {
		d, err = e.group.useDevice(e.id.Device())
		return err
	})
	if err != nil {
		return err
	}
	e.Lock()
	e.device, e.memory = d, e.group.Memory.NewClient(d.pd)
	e.local, e.remote, e.mtu = e.id.LocalAddr(), e.id.RemoteAddr(), e.id.PathMTU()
	e.Unlock()
	if err := d.assignWorker(e); err != nil {
		return err
	}
	e.handler = h
	return nil
}

// NewQP makes the queues, in pd or if that is nil in the domain that the device's
// endpoints share. The handler may post to the queue pair for as long as Err is nil.
// NewQP follows Attach, and must be called without the lock.
func (e *Endpoint) NewQP(ctx context.Context, pd provider.PD, config verbs.QPConfig) (provider.QP, error) {
	if pd == nil {
		pd = e.device.pd
	}
	create := func() (err error) {
		if e.cq == nil {
			e.cq, err = e.worker.channel.NewCQ(config.SendDepth+config.RecvDepth, e.worker.vector, e.tag)
		}
		if err == nil {
			e.qp, err = e.id.NewQP(pd, e.cq, config)
		}
		return err
	}
	// Devices pin their queues, so this too can run into the locked-memory limit.
	err := e.memory.Reclaim(ctx, func() error { return e.group.Throttle(ctx, create) })
	return e.qp, err
}

// ExpectPeer starts to handle an acceptor's completions. It comes before the reply
// is sent, since the dialler's data can overtake the end of the handshake. It returns
// Err, and takes the lock.
func (e *Endpoint) ExpectPeer() error {
	e.Lock()
	defer e.Unlock()
	if e.state == connecting {
		e.state = accepting
		e.deadline = e.after(e.group.HandshakeTimeout, func() {
			// Poll first, since it may be our own process that was stopped.
			if e.Poll(); e.state == accepting {
				e.Fail(fmt.Errorf("%w: the dialler never finished its handshake", syscall.ETIMEDOUT))
			}
		})
		e.arm()
	}
	return e.err
}

// Established takes the connection manager's event of that name. It takes the lock.
func (e *Endpoint) Established(reply []byte) {
	e.Lock()
	defer e.Unlock()
	if e.state >= down {
		if e.holds > 0 {
			// Our disconnect was too early to reach the peer, and a hold puts off
			// the closing of the id, which would otherwise tell it.
			e.disconnect(e.group.closing)
		}
		return
	}
	e.established = true
	e.notify.Stop()
	if err := e.handler.Established(reply); err != nil {
		e.Fail(err)
		return
	}
	if e.state == connecting {
		// The dial succeeds here and not in the dialler's goroutine. That leaves no
		// gap in which the peer's close could be taken for a failed dial.
		e.finishHandshake()
	}
	e.Advance()
	e.arm()
}

// EndSetup drops a hold. If err is not nil, it also fails the endpoint, unless the
// handshake has succeeded meanwhile. It takes the lock.
func (e *Endpoint) EndSetup(err error) {
	e.Lock()
	defer e.Unlock()
	if err != nil && e.state < open {
		e.Fail(err)
	}
	e.Drop()
}

func (e *Endpoint) finishHandshake() {
	e.state = open
	e.deadline.Stop()
	e.notifyLater()
	e.report(func() { e.onHandshake(nil) })
}

// notifyLater is for data that comes ahead of the Established event. The connection
// works meanwhile, and we call rdma_notify only once the kernel's own retries have
// failed too. It is a last resort: if either end disconnects before the kernel has
// acted on it, Linux 6.12 never cancels its reply, and destroying the id blocks.
func (e *Endpoint) notifyLater() {
	if e.established || e.notify != nil {
		return
	}
	e.notify = e.after(e.group.HandshakeTimeout, func() {
		if !e.established {
			_ = e.id.Notify() // fails if the event is on its way after all
		}
	})
}

// onAsyncEvent takes an event that the device reports for the queue pair or its completion queue.
func (e *Endpoint) onAsyncEvent(kind verbs.AsyncType) {
	switch kind {
	case verbs.AsyncCommEstablished:
		e.notifyLater()
	case verbs.AsyncQPAccessError, verbs.AsyncQPRequestError:
		e.Fail(fmt.Errorf("%w: the peer made a request that the queue pair forbids", syscall.EPROTO))
	case verbs.AsyncCQError, verbs.AsyncQPFatal:
		e.Fail(fmt.Errorf("%w: the device reports that the queue pair has failed", syscall.ECONNABORTED))
	}
}

package endpoint

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

const (
	// closeTimeout bounds how long Close waits for the peer's device to take the last
	// bytes. Waiting at all keeps them from being lost if the program exits at once.
	closeTimeout = 2 * time.Second
	// lingerTimeout bounds how long we go on trying in the background. It is Linux's
	// default for a closed TCP socket, tcp_fin_timeout.
	lingerTimeout = 60 * time.Second
)

// ErrDevice is in the error of an endpoint whose device is gone.
var ErrDevice = errors.New("was removed or has failed")

// errFlushed is all that is known when a queue pair stops for a reason not given.
var errFlushed error = syscall.ECONNRESET

// Close says that the program has closed the connection. The endpoint goes down
// when the handler has delivered all that it holds. Close releases the lock, and
// then waits a bounded time for that.
func (e *Endpoint) Close() {
	e.abandon()
	e.state = max(e.state, closing)
	e.Advance()
	e.arm()
	if e.state >= down {
		e.Unlock()
		return
	}
	e.deadline = e.after(lingerTimeout, func() {
		e.Fail(fmt.Errorf("%w: the peer never took the last bytes", syscall.ETIMEDOUT))
	})
	e.Unlock()
	select {
	case <-e.done:
	case <-time.After(closeTimeout):
	}
}

// Discard resets a connection that no program will ever have. It takes the lock.
func (e *Endpoint) Discard() {
	e.Lock()
	defer e.Unlock()
	e.Fail(net.ErrClosed)
	e.abandon()
}

// abandon records that the program will read nothing more.
func (e *Endpoint) abandon() {
	if e.abandoned = true; e.state == released {
		e.memory.LowerCharge(0)
	}
}

// Fail takes the endpoint down and starts to free it. Only the first call counts.
func (e *Endpoint) Fail(err error) {
	was := e.state
	if was >= down {
		return
	}
	if e.stopCause != nil && err != net.ErrClosed { //nolint:errorlint // never wrapped
		err = e.stopCause // and not the flushes that have followed from it
	}
	e.state, e.err = down, err
	if e.releasing = e.device != nil; e.releasing {
		e.group.Memory.BeginRelease()
	}
	if (was != connecting || e.established) && e.stopCause == nil {
		e.disconnect(e.group.closing)
	}
	if was != connecting {
		// The connection manager's events overtake completions. All that arrived before the peer
		// disconnected is in the completion queue, and so perhaps is a better explanation than err.
		discarded := e.polling.discard
		if _, cause := e.drain(false); !discarded && (e.polling.discard || cause != nil && err == errFlushed) {
			e.err = cause
		}
	}
	if e.onFailure != nil {
		e.report(e.onFailure)
	} else if was != connecting && !errors.Is(e.err, net.ErrClosed) && !errors.Is(e.err, syscall.ECONNRESET) {
		e.report(func() { e.group.Fault(e.remote, e.err) })
	}
	switch {
	case was == accepting && e.handler.Is(Confirmed):
		e.report(func() { e.onHandshake(nil) }) // as with TCP, the program can still accept it and read
	case was < open:
		e.report(func() { e.onHandshake(e.err) })
	}
	for _, t := range []*realtime.Timer{e.deadline, e.notify, e.keepalive.timer, e.keepalive.persist} {
		t.Stop()
	}
	close(e.done)
	e.Wake(transport.In)
	e.Wake(transport.Out)
	if e.holds == 0 {
		realtime.Go(e.teardown)
	}
}

// Stop is Fail for a connection whose peer may go on sending. The queue pair is stopped first, so
// that every message which the device has acknowledged reaches the handler. The handler must
// post nothing more.
func (e *Endpoint) Stop(err error) {
	if e.state < down && e.stopCause == nil {
		e.stopCause = err
		e.disconnect(e.group.stopping)
	}
}

// disconnect stops the queue pair and tells the peer, in the background, since that waits for
// a card's firmware. The teardown must not have begun.
func (e *Endpoint) disconnect(semaphore chan struct{}) {
	e.Hold()
	realtime.Go(func() {
		var err error
		inTurn(semaphore, func() { err = e.id.Disconnect() }) // fails if the peer or the device went first
		e.Lock()
		defer e.Unlock()
		e.Fail(e.stopCause) // Without one, it is down already.
		// A companion tells the peer for us, and a path that has timed out would carry no answer.
		e.awaitsReply = err == nil && e.established && e.onFailure == nil && !errors.Is(e.err, syscall.ETIMEDOUT)
		e.Drop()
	})
}

// Ended takes an event of the connection manager that ends the connection, or answers our
// disconnect. It takes the lock.
func (e *Endpoint) Ended(err error) {
	e.Lock()
	defer e.Unlock()
	e.Fail(err)
	select {
	case e.ended <- struct{}{}:
	default:
	}
}

// OnFailure has f called without the lock when the endpoint goes down, or at once if it has.
// That takes the place of Config.Fault, for an owner that outlives the endpoint.
func (e *Endpoint) OnFailure(f func()) {
	if e.onFailure = f; e.state >= down {
		e.report(f)
	}
}

// Check fails the endpoint if err, the result of posting, is not nil.
func (e *Endpoint) Check(err error) {
	if err != nil {
		e.failVerb(err)
	}
}

// failVerb is apart from Check so that Check is inlined.
func (e *Endpoint) failVerb(err error) { e.Fail(e.verbError(err)) }

// Hold puts off the teardown until Drop, which keeps the id and registered memory
// valid. The endpoint must not be down, unless the caller has another hold.
func (e *Endpoint) Hold() { e.holds++ }

// Drop undoes Hold.
func (e *Endpoint) Drop() {
	if e.holds--; e.holds == 0 && e.state == down {
		realtime.Go(e.teardown)
	}
}

// teardown frees an endpoint that is down, in the order that the verbs require. It
// ignores errors, which only a device that is gone gives.
func (e *Endpoint) teardown() {
	g := e.group
	inTurn(g.closing, func() {
		if e.qp != nil {
			_ = e.qp.Close()
		}
		if e.cq != nil {
			_ = e.cq.Close()
		}
		if e.handler != nil {
			e.worker.remove(e)
			e.release()
			e.handler.Deregister()
		}
	})
	if e.releasing {
		g.Memory.EndRelease()
	}

	// The kernel sends a lost disconnect request again only for as long as the id is open.
	if e.awaitsReply {
		select {
		case <-e.ended:
		case <-time.After(g.HandshakeTimeout):
		}
	}
	inTurn(g.closingIDs, func() { g.releaseID(e.device, e.id) })
}

// release frees the handler's memory. Unread bytes stay charged until the program
// reads them or closes the connection.
func (e *Endpoint) release() {
	e.Lock()
	defer e.Unlock()
	e.state = released
	e.memory.LowerCharge(int64(e.handler.Release()))
	if e.abandoned {
		e.memory.LowerCharge(0)
	}
}

func completionError(status verbs.Status) error {
	switch status {
	case verbs.StatusFlushed:
		return errFlushed
	case verbs.StatusRetryExceeded:
		return syscall.ETIMEDOUT
	case verbs.StatusLocalLength:
		return fmt.Errorf("%w: the peer sent a message too long for its receive", syscall.EPROTO)
	case verbs.StatusRNRRetryExceeded:
		return fmt.Errorf("%w: the peer granted a credit without posting a receive", syscall.EPROTO)
	}
	return fmt.Errorf("%w: an RDMA request failed: %v", syscall.ECONNRESET, status)
}

// verbError wraps the failure of a verb, whose errno would mislead by itself.
func (e *Endpoint) verbError(err error) error {
	switch {
	case errors.Is(err, syscall.EPROTO):
		return err
	case errors.Is(err, syscall.EIO), errors.Is(err, syscall.ENODEV):
		return removedError(e.device.Name()) // the event that says so is yet to come
	case (errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ENOTCONN)) && e.device.IWARP():
		// On iWARP the peer's disconnect stops the queue pair before we hear of it. Where
		// other devices would flush a request, Chelsio's then refuse it, and software iWARP does while it stops.
		return errFlushed
	}
	return fmt.Errorf("%w: %s", syscall.ECONNABORTED, err.Error())
}

// DeviceRemoved takes the connection manager's event of that name. It takes the lock.
func (e *Endpoint) DeviceRemoved() {
	name := "of the connection"
	e.Do(func() {
		if e.device != nil {
			name = e.device.Name()
		}
	})
	e.Ended(removedError(name))
}

func removedError(device string) error {
	return fmt.Errorf("%w: RDMA device %s %w", syscall.ECONNABORTED, device, ErrDevice)
}

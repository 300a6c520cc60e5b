package endpoint

import (
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/spin"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// blockRounds bounds how often one Block handles completions that bring no bytes. It is enough for an
// old event, a send's completion and an update to come before a message.
const blockRounds = 4

// Block is Wait for a reader that sleeps on the completion channel itself, and so needs no worker to
// wake it. It releases the lock meanwhile. A limit applies to each sleep. With [transport.NoLimit], the worker
// ends a sleep that has lasted from one of its ticks to the next. Block reports false if the caller should go on with Wait.
//
// The channel stays muted after it returns, since muting it for each message would cost more than
// it saves. That leaves the endpoint as a spinning reader does: on the worker's timer, and handed back
// by the next call of arm. Other endpoints' events can't wait for that, so this is only for an endpoint
// that has its worker to itself.
func (e *Endpoint) Block(limit time.Duration) bool {
	p := &e.polling
	p.polled, p.read = true, true
	if e.ready(transport.In) {
		return true
	}
	for range blockRounds {
		if e.needsWorker() || !e.hasChannel() && !e.takeChannel() {
			return false
		}
		var taken int
		var err error
		wakeUp := provider.EventPending
		if !p.armed {
			taken, err = e.drain(true)
		}
		if taken == 0 && err == nil {
			if wakeUp = e.sleep(limit); e.state < down {
				_, err = e.drain(false)
			}
		}
		if err != nil {
			e.Fail(err)
		}
		if e.ready(transport.In) && !e.needsWorker() {
			break // The caller is about to read, which advances. If it doesn't after all, the next tick does.
		}
		if e.Advance(); e.needsWorker() {
			e.arm()
		}
		if ready := e.ready(transport.In); ready || wakeUp != provider.EventPending {
			return ready || wakeUp == provider.Interrupted
		}
	}
	return true
}

// YieldToDevice follows the posting of a request or an answer on Soft-RoCE. The kernel thread
// that sends it is usually queued behind ours, and would otherwise wait until the program's next Read
// has given up polling. Among many connections, it gains more by sending their messages together.
// It may release the lock for a while.
func (e *Endpoint) YieldToDevice() {
	if e.worker.load() == 1 {
		e.Unlock()
		spin.YieldThread()
		e.Lock()
	}
}

// hasChannel reports whether takeChannel would have nothing to do.
func (e *Endpoint) hasChannel() bool {
	return e.polling.onTimer && !e.polling.eventPending && e.worker.muted.Load()
}

// takeChannel mutes the channel for the worker, and reports whether it could. It also takes the event
// that ended the last sleep. That was left until now so as not to hold up the program's answer.
func (e *Endpoint) takeChannel() bool {
	p := &e.polling
	ok, taken := e.worker.lend(e, p.eventPending)
	if p.eventPending = false; taken {
		p.armed = false
	}
	if ok {
		e.joinTimer()
	}
	return ok
}

// sleep releases the lock while it blocks. It returns EventPending for an event that it has taken too.
func (e *Endpoint) sleep(limit time.Duration) provider.WakeUp {
	p, w := &e.polling, e.worker
	p.waiting[transport.In], p.overdue = true, false
	e.blocked.Store(true)
	e.Hold() // which keeps the channel open
	e.Unlock()

	var tag uint64
	var err error
	wakeUp, woken := provider.Interrupted, len(e.wake[transport.In]) > 0
	switch {
	case woken: // by a Wake that may not have seen blocked
		<-e.wake[transport.In]
	case limit == transport.NoLimit:
		tag, err = w.channel.Wait()
	default:
		wakeUp = w.channel.Block(limit)
	}
	e.blocked.Store(false)
	if tag != 0 && tag != e.tag {
		w.deliver(tag) // Another endpoint has joined the worker.
	}

	e.Lock()
	p.waiting[transport.In], p.eventPending = false, wakeUp == provider.EventPending
	if tag == e.tag {
		p.armed, wakeUp = false, provider.EventPending
		e.joinTimer() // which a tick may have left, since the queue seemed to be armed
	}
	if err != nil || p.overdue && !woken { // An error of the device's will reach the worker too.
		wakeUp = provider.Expired
	}
	e.Drop()
	return wakeUp
}

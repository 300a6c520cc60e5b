package endpoint

import (
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/spin"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Block is Wait for a reader that sleeps on the completion channel itself, and so needs no worker to
// wake it. It releases the lock meanwhile. It reports false if the caller should go on with Wait.
// With a limit of 0 it does all but sleep.
//
// The channel stays muted after it returns, since muting it for each message would cost more than
// it saves. That leaves the endpoint as a spinning reader does: on the worker's timer, and handed back
// by the next call of arm. Other endpoints' events can't wait for that, so this is only for an endpoint
// that has its worker to itself.
func (e *Endpoint) Block(limit time.Duration) bool {
	p := &e.polling
	p.polled, p.read, p.woken = true, true, false
	for end := realtime.Now() + limit; !e.ready(transport.In); limit = end - realtime.Now() {
		if !e.takeChannel() {
			return false
		}
		var taken int
		var err error
		wakeUp := provider.EventPending
		if !p.armed {
			taken, err = e.drain(true)
		}
		if taken == 0 && err == nil {
			if limit <= 0 {
				return false
			}
			wakeUp = e.sleep(limit)
			if p.eventPending = wakeUp == provider.EventPending; e.state < down {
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
		if wakeUp != provider.EventPending || limit <= 0 {
			return wakeUp == provider.Interrupted || e.ready(transport.In)
		}
	}
	return true
}

// Woken reports whether there may have been a call of Wake for the reader since it last waited, or during Block.
func (e *Endpoint) Woken() bool { return e.polling.woken || len(e.wake[transport.In]) > 0 }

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

// takeChannel mutes the channel for the worker, and reports whether it could. It also takes the event
// that ended the last sleep. That was left until now so as not to hold up the program's answer.
func (e *Endpoint) takeChannel() bool {
	p := &e.polling
	if e.needsWorker() {
		return false
	}
	ok, taken := e.worker.lend(e, p.eventPending)
	if p.eventPending = false; taken {
		p.armed = false
	}
	if ok {
		e.joinTimer()
	}
	return ok
}

// sleep releases the lock while it blocks.
func (e *Endpoint) sleep(limit time.Duration) provider.WakeUp {
	e.polling.waiting[transport.In] = true
	e.blocked.Store(true)
	e.Hold() // which keeps the channel open
	e.Unlock()

	wakeUp, woken := provider.Interrupted, len(e.wake[transport.In]) > 0
	if woken { // by a Wake that may not have seen blocked
		<-e.wake[transport.In]
	} else {
		wakeUp = e.worker.channel.Block(limit)
	}
	e.blocked.Store(false)

	e.Lock()
	e.polling.waiting[transport.In], e.polling.woken = false, woken
	e.Drop()
	return wakeUp
}

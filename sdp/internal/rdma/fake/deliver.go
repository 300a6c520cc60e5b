package fake

import (
	"runtime"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

// This file is the device's side of a queue pair. Every method but runSender
// is called with connMu held.

// advance carries out the sends that can go now. With Options.Deferred it starts a
// goroutine to do so.
func (q *qp) advance() {
	switch link := q.host.net.link.Load(); {
	case q.state == failed:
		q.flush()
	case link != nil:
		link.transmit(q)
	case !q.host.opts.Deferred:
		for q.sq.pending() && q.step() {
		}
	case !q.senderRunning && q.unsent():
		q.senderRunning = true
		q.host.net.onNetworkClock(q.startSender)
	}
}

func (q *qp) unsent() bool { return q.state == ready && (q.staged || q.sq.pending()) }

func (q *qp) runSender() {
	for more := true; more; {
		runtime.Gosched() // let the owner act while a send is in flight
		q.connMu.Lock()
		more = q.unsent() && q.step() && q.unsent()
		q.senderRunning = more
		q.connMu.Unlock()
	}
}

// step works on the oldest send, and reports false if that has to wait.
func (q *qp) step() bool {
	if q.staged && q.host.opts.MissesFirst && q.peer != nil && q.peer.awaitingFirst && !q.sq.pending() {
		return false
	}
	if q.staged {
		status, ok := q.deliver(&q.stage)
		if ok {
			q.finishSend(status)
		}
		return ok
	}
	s := q.sq.at(q.sq.done)
	switch {
	case s.mr.deregistered():
		q.finishSend(verbs.StatusLocalProtection)
	case q.host.opts.IWARP && q.host.opts.Deferred && !q.peerUnreachable():
		q.stopRetryTimer()
		data := q.stage.Data[:0]
		data = append(data, s.Data...)
		q.finishSend(verbs.StatusSuccess)
		q.stage, q.staged = s.SendRequest, true
		q.stage.Data = data
	default:
		status, ok := q.deliver(&s.SendRequest)
		if !ok {
			return false
		}
		q.finishSend(status)
	}
	return true
}

// finishSend ends the oldest send with the given status.
func (q *qp) finishSend(status verbs.Status) {
	if q.staged {
		q.staged = false
		if status != verbs.StatusSuccess { // too late for its completion to say so
			q.pd.dev.raise(verbs.AsyncQPFatal, q.cq.tag)
		}
	} else {
		q.completeSend(status)
	}
	if status != verbs.StatusSuccess {
		q.fail()
	}
}

func (q *qp) peerUnreachable() bool {
	return q.peer == nil || q.peer.state == failed || q.host.linkDown.Load() || q.peer.host.linkDown.Load()
}

// deliver takes r to the peer and returns the sender's status, or false if r has to wait.
func (q *qp) deliver(r *verbs.SendRequest) (verbs.Status, bool) {
	if q.peerUnreachable() || q.tooLarge(r) {
		q.startRetryTimer()
		return 0, false
	}
	q.stopRetryTimer()
	p := q.peer
	if p.state == unconnected { // the dialler has yet to fetch Established
		return 0, false
	}
	if p.awaitingRTU {
		p.awaitingRTU = false
		p.pd.dev.raise(verbs.AsyncCommEstablished, p.cq.tag)
	}
	if r.Op != verbs.OpWrite && p.host.notReady.Load() > 0 && p.host.notReady.Swap(0) > int64(p.rnrRetry) {
		return verbs.StatusRNRRetryExceeded, true
	}
	if r.Op != verbs.OpWrite && !p.rq.pending() {
		if p.rnrRetryForever {
			return 0, false
		}
		_ = q.host.violate(syscall.ENOBUFS, "send %#x found no posted receive", r.ID)
		if q.host.opts.IWARP {
			p.failAsync(verbs.AsyncQPFatal)
		}
		return verbs.StatusRNRRetryExceeded, true
	}
	if r.Op == verbs.OpSend {
		return q.fill(p, r), true
	}
	if !p.pd.write(r) {
		_ = q.host.violate(syscall.EACCES, "a write of %d bytes at %#x with rkey %#x is outside the RemoteWrite MRs of the peer's PD",
			len(r.Data), r.RemoteAddr, r.RKey)
		p.failAsync(verbs.AsyncQPAccessError)
		return verbs.StatusRemoteAccess, true
	}
	if r.Op == verbs.OpWriteImm {
		p.completeRecv(verbs.Completion{Len: length(r.Data), Imm: r.Imm, HasImm: true})
	} else {
		p.awaitingFirst = false
	}
	return verbs.StatusSuccess, true
}

// fill puts a SEND in p's next receive.
func (q *qp) fill(p *qp, r *verbs.SendRequest) verbs.Status {
	into := p.rq.at(p.rq.done)
	theirs, ours := verbs.StatusLocalProtection, verbs.StatusRemoteOperation
	switch {
	case len(r.Data) > len(into.Data):
		_ = q.host.violate(syscall.EMSGSIZE, "a message of %d bytes is longer than its receive of %d", len(r.Data), len(into.Data))
		theirs, ours = verbs.StatusLocalLength, verbs.StatusRemoteInvalid
	case !into.mr.deregistered():
		copy(into.Data, r.Data)
		p.completeRecv(verbs.Completion{Len: length(r.Data)})
		return verbs.StatusSuccess
	}
	p.completeRecv(verbs.Completion{Status: theirs})
	p.fail()
	return ours
}

func length(b []byte) uint32 { return uint32(len(b)) }

func (q *qp) completeSend(status verbs.Status) {
	s := q.sq.at(q.sq.done)
	q.sq.done++
	if !q.checked {
		q.sq.freed = q.sq.done
	}
	if s.Signal || status != verbs.StatusSuccess {
		q.cq.add(entry{Completion: verbs.Completion{ID: s.ID, Status: status}, qp: q, upTo: q.sq.done, send: true})
	}
}

func (q *qp) completeRecv(c verbs.Completion) {
	c.ID = q.rq.at(q.rq.done).ID
	q.rq.done++
	if !q.checked {
		q.rq.freed = q.rq.done
	}
	q.cq.add(entry{Completion: c, qp: q, upTo: q.rq.done})
}

func (q *qp) startRetryTimer() {
	if q.retryTimer == nil {
		q.host.net.onNetworkClock(q.newRetryTimer)
	}
}

func (q *qp) newRetryTimer() {
	var t *time.Timer
	t = time.AfterFunc(q.host.timing.Load().Send, func() {
		q.connMu.Lock()
		defer q.connMu.Unlock()
		if q.retryTimer == t {
			q.retryTimer = nil
			// Otherwise the fault has ended, and runSender will send.
			if q.peerUnreachable() || q.sq.pending() && q.tooLarge(&q.sq.at(q.sq.done).SendRequest) {
				q.finishSend(verbs.StatusRetryExceeded)
			}
		}
	})
	q.retryTimer = t
}

func (q *qp) stopRetryTimer() {
	if q.retryTimer != nil {
		q.retryTimer.Stop()
		q.retryTimer = nil
	}
}

// enterErrorState moves the queue pair to the error state without completing any
// request.
func (q *qp) enterErrorState() {
	q.state, q.staged = failed, false
	q.stopRetryTimer()
	if q.peer != nil && q.peer.unsent() {
		q.peer.startRetryTimer()
	}
}

// fail moves the queue pair to the error state and flushes its requests.
func (q *qp) fail() {
	q.enterErrorState()
	q.advance()
}

// failAsync is fail for an error that belongs to none of the owner's requests, and so
// is reported as an asynchronous event.
func (q *qp) failAsync(why verbs.AsyncType) {
	q.pd.dev.raise(why, q.cq.tag)
	q.fail()
}

func (q *qp) flush() {
	if q.host.opts.WithholdFlush || q.closed.Load() || q.pd.dev.gone.Load() {
		return
	}
	for q.sq.pending() {
		q.completeSend(verbs.StatusFlushed)
	}
	for q.rq.pending() {
		q.completeRecv(verbs.Completion{Status: verbs.StatusFlushed})
	}
}

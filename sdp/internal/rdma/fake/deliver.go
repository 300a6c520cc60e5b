package fake

import (
	"runtime"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

// This file is the card's side of a queue pair. The caller holds the wire.

// advance carries out the sends that can go now, or sees that they will be.
func (q *qp) advance() {
	switch {
	case q.state == failed:
		q.flush()
	case !q.host.opts.Deferred:
		for q.sq.pending() && q.step() {
		}
	case !q.pumping && q.unsent():
		q.pumping = true
		q.host.net.onOwnClock(q.startPump)
	}
}

func (q *qp) unsent() bool { return q.state == ready && (q.staged || q.sq.pending()) }

func (q *qp) runPump() {
	for more := true; more; {
		runtime.Gosched() // let the owner act while a send is in flight
		q.wire.Lock()
		more = q.unsent() && q.step() && q.unsent()
		q.pumping = more
		q.wire.Unlock()
	}
}

// step works on the oldest send, and reports false if that has to wait.
func (q *qp) step() bool {
	if q.staged {
		status, ok := q.deliver(&q.stage)
		if ok {
			q.settle(status)
		}
		return ok
	}
	s := q.sq.at(q.sq.done)
	switch {
	case s.mr.lost():
		q.settle(verbs.StatusLocalProtection)
	case q.host.opts.IWARP && q.host.opts.Deferred && !q.silence():
		q.endStall()
		data := q.stage.Data[:0]
		data = append(data, s.Data...)
		q.settle(verbs.StatusSuccess)
		q.stage, q.staged = s.SendRequest, true
		q.stage.Data = data
	default:
		status, ok := q.deliver(&s.SendRequest)
		if !ok {
			return false
		}
		q.settle(status)
	}
	return true
}

// settle ends the oldest send.
func (q *qp) settle(status verbs.Status) {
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

func (q *qp) silence() bool {
	return q.peer == nil || q.peer.state == failed || q.host.cut.Load() || q.peer.host.cut.Load()
}

// deliver takes r to the peer and returns the sender's status, or false if r has to wait.
func (q *qp) deliver(r *verbs.SendRequest) (verbs.Status, bool) {
	if q.silence() {
		q.startStall()
		return 0, false
	}
	q.endStall()
	p := q.peer
	if p.state == unconnected { // the dialler has yet to fetch Established
		return 0, false
	}
	if p.early {
		p.early = false
		p.pd.dev.raise(verbs.AsyncCommEstablished, p.cq.tag)
	}
	if r.Op != verbs.OpWrite && !p.rq.pending() {
		if p.patient {
			return 0, false
		}
		_ = q.host.violate(syscall.ENOBUFS, "send %#x found no posted receive", r.ID)
		if q.host.opts.IWARP {
			p.breakDown(verbs.AsyncQPFatal)
		}
		return verbs.StatusRNRRetryExceeded, true
	}
	if r.Op == verbs.OpSend {
		return q.fill(p, r), true
	}
	if !p.pd.write(r) {
		_ = q.host.violate(syscall.EACCES, "a write of %d bytes at %#x with rkey %#x is outside the RemoteWrite MRs of the peer's PD",
			len(r.Data), r.RemoteAddr, r.RKey)
		p.breakDown(verbs.AsyncQPAccessError)
		return verbs.StatusRemoteAccess, true
	}
	if r.Op == verbs.OpWriteImm {
		p.completeRecv(verbs.Completion{Len: length(r.Data), Imm: r.Imm, HasImm: true})
	} else {
		p.mustListen = false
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
	case !into.mr.lost():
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

func (q *qp) startStall() {
	if q.stall == nil {
		q.host.net.onOwnClock(q.timeStall)
	}
}

func (q *qp) timeStall() {
	var t *time.Timer
	t = time.AfterFunc(q.host.timing.Load().Send, func() {
		q.wire.Lock()
		defer q.wire.Unlock()
		if q.stall == t {
			q.stall = nil
			if q.silence() { // or else it was mended, and the pump is on its way
				q.settle(verbs.StatusRetryExceeded)
			}
		}
	})
	q.stall = t
}

func (q *qp) endStall() {
	if q.stall != nil {
		q.stall.Stop()
		q.stall = nil
	}
}

// halt stops the queue pair without completing anything.
func (q *qp) halt() {
	q.state, q.staged = failed, false
	q.endStall()
	if q.peer != nil && q.peer.unsent() {
		q.peer.startStall()
	}
}

// fail moves the queue pair to the error state.
func (q *qp) fail() {
	q.halt()
	q.advance()
}

// breakDown is a failure that no request of the owner's can report.
func (q *qp) breakDown(why verbs.AsyncType) {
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

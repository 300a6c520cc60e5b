package fake

import (
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

// The room for private data on InfiniBand and RoCE. iWARP has more, which a
// portable program cannot use.
const (
	connectRoom = 56
	acceptRoom  = 196
	rejectRoom  = 148
)

// A reason for a rejection, as each kind of card reports it.
type reason struct {
	roce  int
	iwarp syscall.Errno
}

var (
	noListener = reason{8, syscall.ECONNREFUSED}
	refused    = reason{28, syscall.ECONNREFUSED}
	dropped    = reason{28, syscall.ECONNRESET}
	gaveUp     = reason{4, syscall.ECONNRESET}
)

const rnrForEver = 7

// pack returns private data as the peer will see it.
func (h *Host) pack(op string, data []byte, room int) ([]byte, error) {
	if len(data) > room {
		return nil, h.violate(syscall.EINVAL, "%s with %d bytes of private data, where %d fit", op, len(data), room)
	}
	if h.opts.IWARP {
		room = len(data)
	}
	packed := make([]byte, room)
	copy(packed, data)
	return packed, nil
}

func (h *Host) reaches(other *Host) bool {
	return !h.cut.Load() && !other.cut.Load() && h.opts.IWARP == other.opts.IWARP
}

// enter changes state, which ends the repeating of the last state's message.
func (i *id) enter(s idState) {
	i.state = s
	if i.timer != nil {
		i.timer.Stop()
		i.timer = nil
	}
}

// persist enters s and calls send until the state changes or time runs out.
func (i *id) persist(s idState, send, giveUp func()) {
	i.enter(s)
	if send(); i.state == s {
		i.host.net.onOwnClock(func() { i.resend(s, send, giveUp) })
	}
}

func (i *id) resend(s idState, send, giveUp func()) {
	timing := i.host.timing.Load()
	deadline := time.Now().Add(timing.Connect)
	i.timer = time.AfterFunc(min(timing.Resend, timing.Connect), func() {
		i.host.net.mu.Lock()
		defer i.host.net.mu.Unlock()
		if i.state != s {
			return
		}
		if left := time.Until(deadline); left > 0 {
			i.timer.Reset(min(timing.Resend, left))
			send()
		} else {
			giveUp()
		}
	})
}

func (i *id) unreachable() {
	i.takeLeave()
	i.enter(spent)
	i.report(verbs.EventUnreachable, -int(syscall.ETIMEDOUT), nil)
}

// prepare takes the terms of Connect or Accept.
func (i *id) prepare(op string, params verbs.ConnParams, room int) (err error) {
	if i.qp == nil {
		return i.host.violate(syscall.EINVAL, "%s without a QP", op)
	}
	if i.private, err = i.host.pack(op, params.PrivateData, room); err != nil {
		return err
	}
	i.terms.Retry, i.terms.RNRRetry = params.Retry, params.RNRRetry
	i.withQP(func(q *qp) { q.patient = params.RNRRetry == rnrForEver && !i.host.opts.IWARP })
	return nil
}

func (i *id) Connect(params verbs.ConnParams) error {
	return i.do("Connect", func() error {
		if err := i.prepare("Connect", params, connectRoom); err != nil {
			return err
		}
		i.host.lastDial = i.terms
		i.persist(connecting, i.sendRequest, i.unreachable)
		return nil
	}, routeResolved)
}

func (i *id) sendRequest() {
	to := i.host.net.owners[bare(i.remote.Addr())]
	if i.peer != nil || to == nil || to.dev == nil || !i.host.reaches(to.host) {
		return
	}
	switch l := to.host.listenerAt(i.remote); {
	case l == nil:
		i.rejected(noListener, nil)
	case len(l.unfetched) < l.backlog:
		r := newID(l.manager)
		r.state, r.listener, r.dev, r.wire = requested, l, to.dev, i.wire
		r.local, r.remote = i.remote, i.local
		r.peer, i.peer = i, r
		l.unfetched.add(r)
		r.report(verbs.EventConnectRequest, 0, append([]byte(nil), i.private...))
	case i.host.opts.IWARP: // RoCE drops what the backlog has no room for
		i.rejected(refused, nil)
	}
}

func (i *id) rejected(why reason, data []byte) {
	status := why.roce
	if i.host.opts.IWARP {
		status = -int(why.iwarp)
	} else if data == nil {
		data = make([]byte, rejectRoom)
	}
	i.enter(spent)
	i.report(verbs.EventRejected, status, data)
}

func (i *id) Accept(params verbs.ConnParams) error {
	return i.do("Accept", func() error {
		if err := i.prepare("Accept", params, acceptRoom); err != nil {
			return err
		}
		if i.state == withdrawn {
			return failure("Accept: the dialler has gone", syscall.EINVAL)
		}
		i.withQP(func(q *qp) {
			q.mustListen, q.early = i.host.opts.IWARP, !i.host.opts.IWARP
			if i.peer != nil && i.peer.qp != nil {
				q.peer, i.peer.qp.peer = i.peer.qp, q
			}
			q.start()
		})
		i.persist(accepting, i.sendReply, i.unreachable)
		return nil
	}, requested, withdrawn)
}

func (q *qp) start() {
	if q.state == unconnected {
		q.state = ready
		if q.peer != nil {
			q.peer.advance()
		}
	}
}

// reachablePeer returns nil if a message would be lost.
func (i *id) reachablePeer() *id {
	if i.peer != nil && i.host.reaches(i.peer.host) {
		return i.peer
	}
	return nil
}

func (i *id) sendReply() {
	switch p := i.reachablePeer(); {
	case p == nil:
	case p.state == connecting:
		p.enter(replied)
		p.report(verbs.EventEstablished, 0, i.private)
	case p.state == established:
		i.establish()
	}
}

// finishDial sends the handshake's last packet.
func (i *id) finishDial() {
	i.withQP((*qp).start)
	if i.state != replied {
		return
	}
	i.enter(established)
	if p := i.reachablePeer(); p != nil && (!p.host.opts.LateEstablished || p.host.opts.IWARP) {
		p.establish()
	}
}

func (i *id) establish() {
	if i.state == accepting {
		i.enter(established)
		i.withQP(func(q *qp) { q.early = false })
		i.report(verbs.EventEstablished, 0, nil)
	}
}

func (i *id) Notify() error {
	return i.do("Notify", func() error {
		i.host.retired.Notify++
		if !i.host.opts.IWARP {
			i.establish()
		}
		return nil
	})
}

func (i *id) Reject(privateData []byte) error {
	return i.do("Reject", func() error {
		data, err := i.host.pack("Reject", privateData, rejectRoom)
		if err != nil {
			return err
		}
		if i.state == withdrawn {
			return failure("Reject: the dialler has gone", syscall.EINVAL)
		}
		if p := i.part(); p != nil {
			p.rejected(refused, data)
		}
		i.enter(spent)
		return nil
	}, requested, withdrawn)
}

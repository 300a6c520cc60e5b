package fake

import (
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/verbs"
)

// These are the limits on private data on InfiniBand and RoCE. iWARP allows more,
// which a portable program cannot use.
const (
	maxConnectData = 56
	maxAcceptData  = 196
	maxRejectData  = 148
)

// A reason says why a request was rejected. RoCE reports an InfiniBand reject code,
// and iWARP an errno.
type reason struct {
	roce  int
	iwarp syscall.Errno
}

var (
	noListener = reason{8, syscall.ECONNREFUSED}
	refused    = reason{28, syscall.ECONNREFUSED}
	dropped    = reason{28, syscall.ECONNRESET}
	timedOut   = reason{4, syscall.ECONNRESET}
)

// infiniteRNRRetry is the receiver-not-ready retry count that means no limit.
const infiniteRNRRetry = 7

// padPrivateData returns private data as the peer will see it. RoCE pads it with zeros
// to the limit.
func (h *Host) padPrivateData(op string, data []byte, limit int) ([]byte, error) {
	if len(data) > limit {
		return nil, h.violate(syscall.EINVAL, "%s with %d bytes of private data, where %d fit", op, len(data), limit)
	}
	if h.opts.IWARP {
		limit = len(data)
	}
	packed := make([]byte, limit)
	copy(packed, data)
	return packed, nil
}

func (h *Host) reaches(other *Host) bool {
	return !h.linkDown.Load() && !other.linkDown.Load() && h.opts.IWARP == other.opts.IWARP
}

// enter changes the state, and stops retransmitting the previous state's message.
func (i *id) enter(s idState) {
	i.state = s
	if i.timer != nil {
		i.timer.Stop()
		i.timer = nil
	}
}

// sendWithRetries enters s and calls send repeatedly until the state changes. If
// Timing.Connect passes first, it calls giveUp.
func (i *id) sendWithRetries(s idState, send, giveUp func()) {
	i.enter(s)
	if send(); i.state == s {
		i.host.net.onNetworkClock(func() { i.startRetryTimer(s, send, giveUp) })
	}
}

func (i *id) startRetryTimer(s idState, send, giveUp func()) {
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
	i.notifyPeerOfClose()
	i.enter(attemptFailed)
	i.report(verbs.EventUnreachable, -int(syscall.ETIMEDOUT), nil)
}

// prepare checks and stores the parameters of Connect or Accept.
func (i *id) prepare(op string, params verbs.ConnParams, limit int) (err error) {
	if i.qp == nil {
		return i.host.violate(syscall.EINVAL, "%s without a QP", op)
	}
	if i.private, err = i.host.padPrivateData(op, params.PrivateData, limit); err != nil {
		return err
	}
	i.params.Retry, i.params.RNRRetry = params.Retry, params.RNRRetry
	i.withQP(func(q *qp) {
		q.rnrRetry = params.RNRRetry
		q.pathMTU, q.rnrRetryForever = i.pathMTU, params.RNRRetry == infiniteRNRRetry && !i.host.opts.IWARP
	})
	return nil
}

func (i *id) Connect(params verbs.ConnParams) error {
	return i.do("Connect", func() error {
		if err := i.prepare("Connect", params, maxConnectData); err != nil {
			return err
		}
		i.host.lastDial = i.params
		i.sendWithRetries(connecting, i.sendRequest, i.unreachable)
		return nil
	}, routeResolved)
}

func (i *id) sendRequest() {
	to := i.host.net.owners[canonical(i.remote.Addr())]
	if i.peer != nil || to == nil || to.dev == nil || !i.host.reaches(to.host) {
		return
	}
	switch l := to.host.listenerAt(i.remote); {
	case l == nil:
		i.rejected(noListener, nil)
	case len(l.unfetched) < l.backlog:
		r := newID(l.manager)
		r.state, r.listener, r.dev, r.connMu = requested, l, to.dev, i.connMu
		r.local, r.remote, r.pathMTU = i.remote, i.local, i.pathMTU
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
		data = make([]byte, maxRejectData)
	}
	i.enter(attemptFailed)
	i.report(verbs.EventRejected, status, data)
}

func (i *id) Accept(params verbs.ConnParams) error {
	i.host.command("Accept")
	return i.do("Accept", func() error {
		if err := i.prepare("Accept", params, maxAcceptData); err != nil {
			return err
		}
		i.host.lastAccept = i.params
		if i.state == withdrawn {
			return failure("Accept: the dialler has gone", syscall.EINVAL)
		}
		i.withQP(func(q *qp) {
			q.awaitingFirst, q.awaitingRTU = i.host.opts.IWARP, !i.host.opts.IWARP
			if i.peer != nil && i.peer.qp != nil {
				q.peer, i.peer.qp.peer = i.peer.qp, q
			}
			q.start()
		})
		i.sendWithRetries(accepting, i.sendReply, i.unreachable)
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

// reachablePeer returns the peer's id, or nil if a message to it would be lost.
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

// finishDial sends the handshake's last packet, which InfiniBand calls ready to use
// (RTU).
func (i *id) finishDial() {
	i.dialled = true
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
		i.withQP(func(q *qp) { q.awaitingRTU = false })
		i.report(verbs.EventEstablished, 0, nil)
	}
}

func (i *id) Notify() error {
	return i.do("Notify", func() error {
		i.host.closedCalls.Notify++
		if !i.host.opts.IWARP {
			i.establish()
		}
		return nil
	})
}

func (i *id) Reject(privateData []byte) error {
	return i.do("Reject", func() error {
		data, err := i.host.padPrivateData("Reject", privateData, maxRejectData)
		if err != nil {
			return err
		}
		if i.state == withdrawn {
			return failure("Reject: the dialler has gone", syscall.EINVAL)
		}
		if p := i.unlinkPeer(); p != nil {
			p.rejected(refused, data)
		}
		i.enter(attemptFailed)
		return nil
	}, requested, withdrawn)
}

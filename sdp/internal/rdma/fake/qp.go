package fake

import (
	"hash/maphash"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

type qpState uint8

const (
	unconnected qpState = iota // only receives may be posted
	ready
	failed
)

type sendSlot struct {
	verbs.SendRequest
	mr  *mr    // nil if inline, empty or unchecked
	sum uint64 // of Data when it was posted, if mr is set
}

type recvSlot struct {
	verbs.RecvRequest
	mr *mr
}

type qp struct {
	guard
	id          *id
	pd          *pd
	cq          *cq
	seed        maphash.Seed
	startSender func() // made once, so that starting the goroutine allocates nothing

	// connMu is shared by both ends of the connection and guards the rest of both.
	connMu  *sync.Mutex
	peer    *qp
	state   qpState
	pathMTU int // 0 on iWARP, whose TCP finds the size that fits
	sq      workQueue[sendSlot]
	rq      workQueue[recvSlot]
	inlined []byte // room for each slot's inline data
	calls   Calls

	knownFailed     string // how the owner learnt of the error state, after which it must not post
	awaitingFirst   bool   // an iWARP acceptor that has received nothing from the dialler
	awaitingRTU     bool   // a RoCE acceptor that is not yet established
	rnrRetryForever bool   // the peer retries for ever when we have no receive posted
	rnrRetry        uint8  // how often it does otherwise

	transmitted   int // the sends below this are on a Link
	senderRunning bool
	retryTimer    *time.Timer       // runs while the next send gets no answer
	stage         verbs.SendRequest // an iWARP send that has completed, in our own memory
	staged        bool              // stage has yet to arrive
}

func (i *id) NewQP(domain provider.PD, queue provider.CQ, config verbs.QPConfig) (provider.QP, error) {
	i.host.command("NewQP")
	h := i.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	p, _ := domain.(*pd)
	c, _ := queue.(*cq)
	slots := config.SendDepth + config.RecvDepth
	switch {
	case i.state == closed:
		return nil, os.ErrClosed
	case i.state == removed:
		return nil, errGone
	case i.qp != nil:
		return nil, h.violate(syscall.EINVAL, "NewQP on an id that has one")
	case p == nil || c == nil || p.dev != i.dev || c.channel.dev != i.dev:
		return nil, h.violate(syscall.EINVAL, "NewQP with a PD or CQ that is not on the id's device")
	case p.closed || c.closed.Load():
		return nil, h.violate(os.ErrClosed, "NewQP with a PD or CQ after Close")
	case config.SendDepth <= 0 || config.RecvDepth <= 0:
		return nil, h.violate(syscall.EINVAL, "NewQP with depths %+v", config)
	case exceeds(max(config.SendDepth, config.RecvDepth), h.opts.QPDepth):
		return nil, h.violate(syscall.EINVAL, "NewQP with depths %+v, where the device allows %d", config, h.opts.QPDepth)
	case c.checked && c.attached+slots > c.size:
		return nil, h.violate(syscall.EINVAL, "CQ of %d entries is smaller than its %d attached slots", c.size, c.attached+slots)
	}
	if err := h.pin(h.opts.QPPinned); err != nil {
		return nil, err
	}
	h.made.QPs++
	q := &qp{
		guard: guard{host: h, checked: c.checked}, id: i, pd: p, cq: c, seed: maphash.MakeSeed(), connMu: i.connMu,
		sq: newWorkQueue[sendSlot](config.SendDepth), rq: newWorkQueue[recvSlot](config.RecvDepth),
	}
	sender := q.runSender
	q.startSender = func() { go sender() }
	i.qp = q
	p.qps++
	c.attached += slots
	h.qps.add(q)
	return q, nil
}

func (q *qp) Inline() int { return q.host.opts.Inline }

func (q *qp) usable(op string) error {
	switch {
	case q.checked && q.knownFailed != "":
		return q.host.violate(syscall.EINVAL, "%s after %s", op, q.knownFailed)
	case q.pd.dev.gone.Load():
		return errGone
	case q.state == failed && q.host.opts.PostAfterError != 0:
		return failure(op+" in the error state", q.host.opts.PostAfterError)
	}
	return nil
}

// PostSend stops at the first request that it refuses; those before it stand.
func (q *qp) PostSend(requests []verbs.SendRequest) error {
	if err := q.enter("QP.PostSend"); err != nil {
		return err
	}
	q.connMu.Lock()
	q.calls.PostSend++
	err := q.usable("PostSend")
	for i := 0; err == nil && i < len(requests); i++ {
		err = q.send(&requests[i])
	}
	q.connMu.Unlock()
	q.leave()
	return err
}

func (q *qp) send(r *verbs.SendRequest) error {
	switch {
	case q.state == unconnected:
		return q.host.violate(syscall.EINVAL, "PostSend before the connection is made")
	case q.sq.full():
		return q.host.violate(syscall.ENOMEM, "send queue overflow: none of its %d slots has been freed by a polled completion", q.sq.depth)
	case r.Inline && len(r.Data) > q.Inline():
		return q.host.violate(syscall.EINVAL, "%d inline bytes exceed the grant of %d", len(r.Data), q.Inline())
	}
	seq := q.sq.posted
	s := q.sq.at(seq)
	s.SendRequest = *r
	if q.checked {
		if err := q.checkSend(s); err != nil {
			return err
		}
	}
	q.sq.posted++
	q.calls.Sent++
	if r.Signal {
		q.calls.Signalled++
	}
	q.advance()
	if r.Inline {
		q.calls.Inline++
		s.Data = nil
		if q.sq.pending() {
			if q.inlined == nil {
				q.inlined = make([]byte, len(q.sq.slots)*q.Inline())
			}
			room := q.inlined[q.sq.index(seq)*q.Inline():]
			s.Data = room[:copy(room, r.Data)]
		}
	}
	return nil
}

func (q *qp) checkSend(s *sendSlot) (err error) {
	switch {
	case s.Op > verbs.OpWriteImm:
		return q.host.violate(syscall.EINVAL, "unknown opcode %d", s.Op)
	case s.Op == verbs.OpWriteImm && q.host.opts.IWARP:
		return q.host.violate(syscall.EINVAL, "iWARP has no OpWriteImm")
	case q.awaitingFirst:
		return q.host.violate(syscall.EINVAL, "the acceptor sent first on iWARP")
	case s.Inline:
		return nil
	}
	if s.mr, err = q.pd.claim(s.Data, s.LKey); s.mr != nil {
		s.sum = maphash.Bytes(q.seed, s.Data)
	}
	return err
}

// PostRecv stops at the first request that it refuses; those before it stand.
func (q *qp) PostRecv(requests []verbs.RecvRequest) error {
	if err := q.enter("QP.PostRecv"); err != nil {
		return err
	}
	q.connMu.Lock()
	q.calls.PostRecv++
	err := q.usable("PostRecv")
	for i := 0; err == nil && i < len(requests); i++ {
		err = q.receive(&requests[i])
	}
	if q.state == failed {
		q.advance()
	} else if q.rnrRetryForever && q.peer != nil {
		q.peer.advance()
	}
	q.connMu.Unlock()
	q.leave()
	return err
}

func (q *qp) receive(r *verbs.RecvRequest) (err error) {
	if q.rq.full() {
		return q.host.violate(syscall.ENOMEM, "receive queue overflow: none of its %d slots has been freed by a polled completion", q.rq.depth)
	}
	s := q.rq.at(q.rq.posted)
	s.RecvRequest = *r
	if q.checked {
		if s.mr, err = q.pd.claim(r.Data, r.LKey); err != nil {
			return err
		}
	}
	q.rq.posted++
	return nil
}

// polled frees the slots that e completes, now that the owner has seen it.
func (q *qp) polled(e entry) error {
	q.connMu.Lock()
	defer q.connMu.Unlock()
	if e.Status != verbs.StatusSuccess && q.knownFailed == "" {
		q.knownFailed = "an error completion was polled"
	}
	if e.send {
		return q.freeSends(e.upTo)
	}
	q.awaitingFirst = false
	q.freeReceives(e.upTo)
	return nil
}

func (q *qp) freeSends(upTo int) (err error) {
	for ; q.sq.freed < upTo; q.sq.freed++ {
		s := q.sq.at(q.sq.freed)
		if s.mr != nil && !s.mr.deregistered() && maphash.Bytes(q.seed, s.Data) != s.sum {
			err = q.host.violate(syscall.EINVAL, "the buffer of send %#x was modified before its completion was polled", s.ID)
		}
		s.mr.release()
		s.mr = nil
	}
	return err
}

func (q *qp) freeReceives(upTo int) {
	for ; q.rq.freed < upTo; q.rq.freed++ {
		q.rq.at(q.rq.freed).mr.release()
	}
}

func (q *qp) Close() error {
	q.host.command("QP.Close")
	if err := q.check("QP.Close"); err != nil {
		return err
	}
	h := q.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	q.closed.Store(true)
	q.id.qp = nil
	q.pd.qps--
	q.cq.attached -= q.sq.depth + q.rq.depth
	h.pinned -= h.opts.QPPinned
	delete(h.qps, q)

	q.connMu.Lock()
	defer q.connMu.Unlock()
	h.closedCalls.add(q.calls)
	q.enterErrorState()
	if h.opts.PurgeOnClose {
		q.cq.mu.Lock()
		q.cq.entries.drop(func(e entry) bool { return e.qp == q })
		q.cq.mu.Unlock()
	}
	q.freeReceives(q.rq.posted)
	return q.freeSends(q.sq.posted)
}

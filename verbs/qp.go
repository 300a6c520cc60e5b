package verbs

import (
	"fmt"
	"os"
	"syscall"
)

// A QP is a reliable-connected queue pair. Its owner serialises the calls on it.
type QP struct {
	object
	id     *ID
	inline int
}

// NewQP makes the id's queue pair, with both its queues reporting to cq. The
// id must have a device, which is that of pd and cq.
func (id *ID) NewQP(pd *PD, cq *CQ, config QPConfig) (*QP, error) {
	const op = "make a reliable-connected queue pair"
	id.mu.Lock()
	defer id.mu.Unlock()
	d := id.Device()
	switch {
	case id.handle == 0:
		return nil, os.ErrClosed
	case id.hasQP:
		return nil, fmt.Errorf("%s: the id has one: %w", op, syscall.EINVAL)
	case d == nil || pd == nil || cq == nil || pd.device != d || cq.device != d:
		return nil, fmt.Errorf("%s: the id, domain and queue must be on one device: %w", op, syscall.EINVAL)
	}
	// Checked here, as the device's EINVAL would be blamed on the inline size.
	if most := d.attr.limits.QPDepth; min(config.SendDepth, config.RecvDepth) < 1 || max(config.SendDepth, config.RecvDepth) > most {
		return nil, fmt.Errorf("%s: depths %d and %d must be 1 to %d: %w", op, config.SendDepth, config.RecvDepth, most, syscall.EINVAL)
	}
	pd.mu.RLock()
	defer pd.mu.RUnlock()
	if pd.handle == 0 || cq.handle == 0 {
		return nil, os.ErrClosed
	}
	qp := &QP{id: id}
	err := qp.create(d, func() (made handle, err error) {
		qp.inline, err = d.inline.negotiate(func(request int) (grant int, err error) {
			made, grant, err = sysCreateQP(id.handle, pd.handle, cq.handle, cq.tag, config, request)
			return grant, err
		})
		return made, err
	})
	if err != nil {
		return nil, pinError(op+" on "+d.Name(), err)
	}
	id.hasQP = true
	return qp, nil
}

// Inline is the most bytes that a request may carry inline. It is 0 on a device
// whose provider is not known to honour the flag.
func (qp *QP) Inline() int { return qp.inline }

// PostSend posts the requests in order, without allocating. A slot in the queue
// is free only once its completion, or a later one, has been polled. After an
// error, some of the first requests may have been posted.
func (qp *QP) PostSend(requests []SendRequest) error {
	if qp.handle == 0 {
		return os.ErrClosed
	}
	return opError("post send", sysPostSend(qp.handle, requests))
}

// PostRecv posts receives as PostSend does sends. A buffer's bytes may be read
// only after its completion has been polled.
func (qp *QP) PostRecv(requests []RecvRequest) error {
	if qp.handle == 0 {
		return os.ErrClosed
	}
	return opError("post receive", sysPostRecv(qp.handle, requests))
}

// Close destroys the queue pair, after which the device no longer touches its
// buffers. Completions for its unfinished requests may or may not appear.
func (qp *QP) Close() error {
	return qp.destroy("close queue pair", func(made handle) error {
		id := qp.id
		id.mu.Lock()
		defer id.mu.Unlock()
		// Fetching an event can modify the id's queue pair. Taking it from the id
		// under the fetcher's lock lets the slow part run outside.
		id.manager.mu.Lock()
		sysClearQP(id.handle)
		id.manager.mu.Unlock()
		id.hasQP = false
		return sysDestroyQP(made)
	})
}

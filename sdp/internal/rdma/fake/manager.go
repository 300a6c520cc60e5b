package fake

import (
	"os"
	"slices"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

var errKilled = failure("the process was killed", syscall.ESRCH)

// A manager is guarded by net.mu.
type manager struct {
	host   *Host
	ids    int
	events mailbox[event]
}

type event struct {
	id     *id
	kind   verbs.EventType
	status int
	data   []byte
}

func (h *Host) refusal() error {
	if h.killed {
		return errKilled
	}
	return h.openErr
}

// Open implements [provider.Host]. With every device removed it wraps [verbs.ErrNoDevice].
func (h *Host) Open() (provider.Manager, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if err := h.refusal(); err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(h.nics, func(c *nic) bool { return c.dev != nil }) {
		return nil, failure(h.name, verbs.ErrNoDevice)
	}
	m := &manager{host: h}
	m.events.init(h, &h.net.mu)
	h.managers.add(m)
	return m, nil
}

func (m *manager) NewID() (provider.ID, error) {
	m.host.net.mu.Lock()
	defer m.host.net.mu.Unlock()
	if m.events.closed {
		return nil, os.ErrClosed
	}
	if err := m.host.refusal(); err != nil {
		return nil, err
	}
	i := newID(m)
	m.handOut(i)
	return i, nil
}

// handOut makes i the program's to close.
func (m *manager) handOut(i *id) {
	m.ids++
	m.host.ids.add(i)
}

func (m *manager) Next() (provider.Event, error) {
	m.host.net.mu.Lock()
	defer m.host.net.mu.Unlock()
	if err := m.events.wait(); err != nil {
		return provider.Event{}, err
	}
	e := m.events.pop()
	i := e.id
	out := provider.Event{Type: e.kind, ID: i, Code: e.status, PrivateData: e.data}
	// As in librdmacm, it is fetching an event that acts on it.
	switch {
	case e.kind == verbs.EventConnectRequest:
		out.Listener = i.listener
		delete(i.listener.unfetched, i)
		m.handOut(i)
		i.dev.ids++
	case e.kind == verbs.EventEstablished && i.listener == nil:
		i.finishDial()
	case e.kind == verbs.EventRejected:
		i.withQP((*qp).fail)
	}
	return out, nil
}

func (m *manager) Close() error {
	m.host.net.mu.Lock()
	defer m.host.net.mu.Unlock()
	if m.ids > 0 {
		return m.host.violate(syscall.EBUSY, "manager closed before its %d ids", m.ids)
	}
	delete(m.host.managers, m)
	return m.events.shut()
}

package fake

import (
	"context"
	"os"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

var errKilled = failure("the process was killed", syscall.ESRCH)

// A manager is guarded by net.mu.
type manager struct {
	host   *Host
	ids    int
	events eventQueue[event]
}

type event struct {
	id     *id
	kind   verbs.EventType
	status int
	data   []byte
}

// changesQP reports whether librdmacm modifies the queue pair when it fetches the event. It also
// does for a reject that overtakes the end of the dialler's handshake, which nobody can foresee.
func (e event) changesQP() bool {
	reply := e.kind == verbs.EventEstablished && e.id.listener == nil && !e.id.host.opts.IWARP
	return e.id.qp != nil && !e.id.dialled && (reply || e.kind == verbs.EventRejected)
}

func (h *Host) openError() error {
	if h.killed {
		return errKilled
	}
	return h.openErr
}

// HasDevice implements [provider.Host].
func (h *Host) HasDevice() bool {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	names, _ := h.devices()
	return len(names) > 0
}

// Devices implements [provider.Host].
func (h *Host) Devices() ([]string, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.devices()
}

func (h *Host) devices() (names []string, err error) {
	for _, c := range h.nics {
		if c.dev != nil {
			names = append(names, c.name)
		}
	}
	if err = h.openError(); err == nil && len(names) == 0 {
		err = failure(h.name, verbs.ErrNoDevice)
	}
	return names, err
}

// AwaitDevice implements [provider.Host], for a host that gets no uevents.
func (*Host) AwaitDevice(context.Context) bool { return false }

// Open implements [provider.Host]. With every device removed it wraps [verbs.ErrNoDevice].
func (h *Host) Open() (provider.Manager, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if _, err := h.devices(); err != nil {
		return nil, err
	}
	h.made.Managers++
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
	if err := m.host.openError(); err != nil {
		return nil, err
	}
	m.host.made.IDs++
	i := newID(m)
	m.register(i)
	return i, nil
}

// register records that the program now holds i and must close it.
func (m *manager) register(i *id) {
	m.ids++
	m.host.ids.add(i)
}

func (m *manager) Next() (provider.Event, error) {
	m.host.net.mu.Lock()
	defer m.host.net.mu.Unlock()
	for paid := (*id)(nil); ; {
		if err := m.events.wait(); err != nil {
			return provider.Event{}, err
		}
		e := m.events.first()
		if e.id == paid || !e.changesQP() {
			break
		}
		m.host.net.mu.Unlock()
		m.host.command("fetching an event that changes a QP")
		m.host.net.mu.Lock()
		paid = e.id
	}
	e := m.events.pop()
	i := e.id
	out := provider.Event{Type: e.kind, ID: i, Code: e.status, PrivateData: e.data}
	// As in librdmacm, an event takes effect when the program fetches it.
	switch {
	case e.kind == verbs.EventConnectRequest:
		out.Listener = i.listener
		delete(i.listener.unfetched, i)
		m.register(i)
		i.dev.ids++
	case e.kind == verbs.EventEstablished && i.listener == nil:
		i.finishDial()
	case e.kind == verbs.EventRejected:
		i.withQP((*qp).fail)
	}
	return out, nil
}

// Migrate takes along the events that have not been fetched.
func (i *id) Migrate(to provider.Manager) error {
	return i.do("Migrate", func() error {
		from := i.manager
		m, ok := to.(*manager)
		if !ok || m.host != i.host {
			return i.host.violate(syscall.EINVAL, "Migrate to a manager that is not the host's")
		} else if m.events.closed {
			return os.ErrClosed
		}
		from.ids--
		m.ids++
		i.manager = m
		from.events.drop(func(e event) bool {
			if e.id == i {
				m.events.post(e)
			}
			return e.id == i
		})
		return nil
	})
}

func (m *manager) Close() error {
	m.host.net.mu.Lock()
	defer m.host.net.mu.Unlock()
	if m.ids > 0 {
		return m.host.violate(syscall.EBUSY, "manager closed before its %d ids", m.ids)
	}
	delete(m.host.managers, m)
	return m.events.close()
}

package verbs

import (
	"errors"
	"os"
	"sync"
	"syscall"
)

// A Manager is a connection manager channel: it makes ids and reports their
// events.
type Manager struct {
	handle handle
	events *eventSource[Event]
	refs   refCount

	mu  sync.Mutex // held while an event is fetched; never over a slow call
	ids map[handle]*ID
}

// An Event is a connection manager event, already copied and acknowledged.
type Event struct {
	Type EventType
	// ID is the id concerned. In an EventConnectRequest it is new, and the receiver must
	// close it.
	ID       *ID
	Listener *ID // in an EventConnectRequest
	// Code is a negated errno or, if positive, an InfiniBand reject reason.
	Code        int
	PrivateData []byte // may be padded with zeros
}

// Open makes a Manager. The error wraps EMFILE or one of this package's reasons
// for having no RDMA, and is not remembered. On a host with no device, Open
// costs one look at sysfs.
func Open() (*Manager, error) {
	manager, fd, err := thisHost.openManager()
	if err != nil {
		return nil, err
	}
	m := &Manager{handle: manager, ids: make(map[handle]*ID)}
	if m.events, err = newEventSource(fd, m.fetch); err != nil {
		m.drop()
		return nil, failed("open the connection manager", err)
	}
	return m, nil
}

// NewID makes an id, good for one listener or one attempt to connect.
func (m *Manager) NewID() (*ID, error) {
	if m.events.closed.Load() || !m.refs.hold() {
		return nil, os.ErrClosed
	}
	made, err := sysCreateID(m.handle)
	if err != nil {
		m.drop()
		return nil, failed("make a connection id", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.add(made, wantReads), nil
}

func (m *Manager) add(made handle, reads readDepths) *ID {
	id := &ID{manager: m, handle: made, reads: reads}
	m.ids[made] = id
	return id
}

// Next parks until there is an event. Those of ids that were closed before it
// came to them are dropped, and requests to a closed listener are rejected.
// After Close it returns [os.ErrClosed].
func (m *Manager) Next() (Event, error) { return m.events.next("read connection events") }

func (m *Manager) fetch() (Event, error) {
	for {
		event, err := m.fetchOne()
		switch {
		case err != nil:
			return Event{}, err
		case event.Type == EventConnectRequest && event.Listener == nil:
			// Nobody is left to tell of a failure, and Close alone rejects too.
			_ = event.ID.Reject(nil)
			_ = event.ID.Close()
		case event.ID != nil:
			return event, nil
		}
	}
}

// fetchOne leaves nil in the event for an id that is closed.
func (m *Manager) fetchOne() (Event, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	contexts.closing.RLock()
	defer contexts.closing.RUnlock()
	raw, err := sysCMEvent(m.handle)
	if err != nil {
		return Event{}, err
	}
	// Until this, destroying the event's ids waits, so their handles are good.
	defer sysAckCMEvent(raw.event)

	event := Event{Type: raw.kind, ID: m.ids[raw.id], Code: raw.status, PrivateData: raw.privateData}
	if raw.kind == EventConnectRequest {
		m.refs.hold() // cannot fail: Close waits for the fetch before it drops its own
		event.ID, event.Listener = m.add(raw.id, wantReads.within(raw.reads)), m.ids[raw.listener]
	}
	info := sysID(raw.id)
	if info.context != 0 {
		// Even the event of a closed id may have opened the device, or be the news
		// of its removal.
		d := adopt(info.context)
		defer d.release()
		if raw.kind == EventDeviceRemoval {
			d.removed.Store(true)
		}
	}
	if event.ID != nil {
		event.ID.update(info)
	}
	// The library opens a device on its first id, and calls any failure ENODEV.
	if raw.kind == EventAddrError && raw.status == -int(syscall.ENODEV) {
		if cause := syscall.Errno(0); errors.As(spareDescriptors(deviceDescriptors), &cause) {
			event.Code = -int(cause)
		}
	}
	return event, nil
}

// Close wakes Next. The channel is freed along with its last id.
func (m *Manager) Close() error {
	if err := m.events.close(); err != nil {
		return err
	}
	m.drop()
	return nil
}

func (m *Manager) drop() {
	if m.refs.drop() {
		sysDestroyManager(m.handle)
	}
}

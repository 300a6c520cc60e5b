package verbs

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
)

// A Manager is a connection manager channel: it makes ids and reports their
// events.
type Manager struct {
	handle  handle
	fd      int // the library's
	events  *eventSource[Event]
	refs    refCount
	refused atomic.Bool // Next has abandoned the channel

	mu  sync.Mutex // held while an event is fetched, and over no other slow call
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
	m := &Manager{handle: manager, fd: fd, ids: make(map[handle]*ID)}
	if m.events, err = newEventSource(fd, m.fetch); err != nil {
		m.unref()
		return nil, opError("open the connection manager", err)
	}
	return m, nil
}

// NewID makes an id, good for one listener or one attempt to connect.
func (m *Manager) NewID() (*ID, error) {
	if m.events.closed.Load() || !m.refs.ref() {
		return nil, os.ErrClosed
	}
	made, err := sysCreateID(m.handle)
	if err != nil {
		err = cmp.Or(checkIdentity(), err)
		m.unref()
		return nil, opError("make a connection id", err)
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

// Next parks until there is an event. It drops the events of ids that have been
// closed, and rejects requests to a closed listener. After Close it returns
// [os.ErrClosed]. An error that wraps [ErrPermission] is final: the program has changed
// its user, so every connection has been ended and every port freed.
func (m *Manager) Next() (Event, error) {
	if m.refused.Load() && !m.events.closed.Load() {
		return Event{}, errIdentity
	}
	event, err := m.events.next("read connection events")
	if errors.Is(err, syscall.EACCES) {
		m.refused.Store(true)
		channelRefused.Store(true)
		m.abandon()
	}
	return event, err
}

// abandon closes the channel's file behind the library's back. The kernel takes no more commands
// from us, not even to destroy an id, and peers would otherwise wait for answers that never come.
func (m *Manager) abandon() {
	// Close waits for Control, so neither descriptor can have been closed and reused.
	// If there is no descriptor for /dev/null, the file closes with the last id.
	_ = m.events.conn.Control(func(polled uintptr) { _ = sysReplaceWithNull(m.fd, int(polled)) })
}

func (m *Manager) fetch() (Event, error) {
	for {
		event, err := m.fetchOne()
		switch {
		case errors.Is(err, syscall.EACCES):
			return Event{}, errIdentity
		case err != nil:
			return Event{}, err
		case event.Type == EventConnectRequest && event.Listener == nil:
			// There is no caller to report a failure to, and Close rejects in any case.
			_ = event.ID.Reject(nil)
			_ = event.ID.Close()
		case event.ID != nil:
			return event, nil
		}
	}
}

// fetchOne reads one event. Its ID or Listener is nil if that id has been closed.
func (m *Manager) fetchOne() (Event, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	contexts.closing.RLock()
	defer contexts.closing.RUnlock()
	raw, err := sysCMEvent(m.handle)
	if err != nil {
		return Event{}, err
	}
	// Destroying an id waits until its events are acknowledged, so the handles stay
	// valid until this function returns.
	defer sysAckCMEvent(raw.event)

	event := Event{Type: raw.kind, ID: m.ids[raw.id], Code: raw.status, PrivateData: raw.privateData}
	if raw.kind == EventConnectRequest {
		m.refs.ref() // cannot fail: Close waits for the fetch before it drops its own
		event.ID, event.Listener = m.add(raw.id, wantReads.within(raw.reads)), m.ids[raw.listener]
	}
	info := sysID(raw.id)
	if info.context != 0 {
		// Even the event of a closed id may have opened the device, or be the news
		// of its removal.
		d := acquireDevice(info.context)
		defer d.release()
		if raw.kind == EventDeviceRemoval {
			d.removed.Store(true)
		}
	}
	if event.ID != nil {
		event.ID.update(info, event.Listener)
	}
	// The library opens a device on its first id, and reports any failure as ENODEV.
	if raw.kind == EventAddrError && raw.status == -int(syscall.ENODEV) {
		if cause := syscall.Errno(0); errors.As(checkFreeDescriptors(deviceDescriptors), &cause) {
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
	m.unref()
	return nil
}

func (m *Manager) unref() {
	if m.refs.unref() {
		sysDestroyManager(m.handle)
	}
}

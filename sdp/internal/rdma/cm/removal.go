package cm

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// A removalWatch is an id whose only use is to hear of its device's removal.
//
// librdmacm keeps a device open once it has been used, which holds up its removal, and
// only an id on the device is told of that. With no such id, package verbs has to check
// every second. So while a listener keeps the channel open anyway, each device that has
// been used and has no listener of its own gets a watch. An idle server then never wakes.
type removalWatch struct {
	addr netip.Addr  // one of the device's
	id   provider.ID // nil while none is needed
}

// noteDevice remembers the device of an id, if it has one.
func (m *Manager) noteDevice(id provider.ID) {
	d, addr := id.Device(), id.LocalAddr().Addr()
	if d == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.watches[d.Name()] == nil {
		m.watches[d.Name()] = &removalWatch{}
	}
	m.watches[d.Name()].addr = addr
}

// addListener records an id that is listening, until closeID.
func (m *Manager) addListener(id provider.ID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listeners[id] = deviceName(id)
	m.updateWatches()
}

func deviceName(id provider.ID) string {
	if d := id.Device(); d != nil {
		return d.Name()
	}
	return ""
}

// updateWatches opens the ids that are needed, and closes the rest. m.mu is held.
func (m *Manager) updateWatches() {
	listening := slices.Collect(maps.Values(m.listeners))
	for name, w := range m.watches {
		if len(listening) == 0 || slices.Contains(listening, name) {
			m.stopWatch(w)
		} else if w.id == nil && !m.startWatch(name, w) {
			m.stopWatch(w)
			delete(m.watches, name) // the device or its address has gone
		}
	}
}

func (m *Manager) startWatch(device string, w *removalWatch) bool {
	id, err := m.channel.NewID()
	if err != nil {
		return false
	}
	w.id = id
	m.handlers[id] = func(event provider.Event) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if event.Type == verbs.EventDeviceRemoval && w.id == id {
			m.stopWatch(w)
			delete(m.watches, device)
		}
	}
	return id.Bind(netip.AddrPortFrom(w.addr, 0), true) == nil && deviceName(id) == device
}

func (m *Manager) stopWatch(w *removalWatch) {
	if w.id != nil {
		_ = w.id.Close() // as in closeID
		delete(m.handlers, w.id)
		w.id = nil
	}
}

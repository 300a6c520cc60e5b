package fabric

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// librdmacm keeps a device open once it has been used, which holds up its removal,
// and only an id on the device hears of that. With none, package verbs has to
// look every second. So while a listener keeps the manager open anyway, each used
// device that has no listener of its own gets an id that does nothing but hear.
// An idle server then never wakes.
type removalWatch struct {
	addr netip.Addr  // one of the device's
	id   provider.ID // nil while none is needed
}

// noteDevice remembers the device of an id, if it has one.
func (f *Fabric) noteDevice(id provider.ID) {
	d, addr := id.Device(), id.LocalAddr().Addr().Unmap()
	if d == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.watches[d.Name()] == nil {
		f.watches[d.Name()] = &removalWatch{}
	}
	f.watches[d.Name()].addr = addr
}

// addListener records an id that is listening, until closeID.
func (f *Fabric) addListener(id provider.ID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.listeners[id] = ""
	if d := id.Device(); d != nil {
		f.listeners[id] = d.Name()
	}
	f.updateWatches()
}

// updateWatches opens the ids that are needed, and closes the rest. f.mu is held.
func (f *Fabric) updateWatches() {
	for name, w := range f.watches {
		switch needed := len(f.listeners) > 0 && !f.hasListenerOn(name); {
		case needed && w.id == nil:
			if !f.startWatch(name, w) {
				delete(f.watches, name) // the device or its address has gone
			}
		case !needed:
			f.stopWatch(w)
		}
	}
}

func (f *Fabric) hasListenerOn(device string) bool {
	for _, name := range f.listeners {
		if name == device {
			return true
		}
	}
	return false
}

func (f *Fabric) startWatch(device string, w *removalWatch) bool {
	id, err := f.manager.NewID()
	if err != nil {
		return false
	}
	w.id = id
	f.handlers[id] = func(event provider.Event) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if event.Type == verbs.EventDeviceRemoval && w.id == id {
			f.stopWatch(w)
			delete(f.watches, device)
		}
	}
	if id.Bind(netip.AddrPortFrom(w.addr, 0), true) != nil || id.Device() == nil || id.Device().Name() != device {
		f.stopWatch(w)
	}
	return w.id != nil
}

func (f *Fabric) stopWatch(w *removalWatch) {
	if w.id != nil {
		_ = w.id.Close() // as in closeID
		delete(f.handlers, w.id)
		w.id = nil
	}
}

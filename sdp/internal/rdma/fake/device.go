package fake

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

var errGone = failure("the device is gone", syscall.EIO)

// A nic is a network interface. It keeps its addresses when its device goes.
type nic struct {
	host  *Host
	name  string
	addrs []netip.Addr
	dev   *device // nil while removed
}

type device struct {
	host    *Host
	name    string
	gone    atomic.Bool
	watcher atomic.Pointer[watcher]

	// Guarded by net.mu.
	ids     int // those that the program holds
	objects int // PDs, channels and watchers
}

// AddDevice adds a device that owns addrs. It panics if the name or an address is taken.
func (h *Host) AddDevice(name string, addrs ...netip.Addr) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if slices.ContainsFunc(h.nics, func(c *nic) bool { return c.name == name }) {
		panic(fmt.Sprintf("fake device: %s already has a device %s", h.name, name))
	}
	c := &nic{host: h, name: name, dev: &device{host: h, name: name}}
	for _, a := range addrs {
		if h.net.owners[canonical(a)] != nil {
			panic(fmt.Sprintf("fake device: address %s is taken", a))
		}
		h.net.owners[canonical(a)] = c
		c.addrs = append(c.addrs, a.Unmap())
	}
	h.nics = append(h.nics, c)
	h.announceChange()
}

// RemoveDevice takes a device away. Its ids get DeviceRemoval, its watcher gets
// DeviceFatal, its queue pairs stop without a flush, and their peers see
// Disconnected. Wildcard listeners stay. It panics on an unknown name.
func (h *Host) RemoveDevice(name string) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if c := h.nic(name); c.dev != nil {
		c.dev.remove()
		c.dev = nil
		h.announceChange()
	}
}

// RestoreDevice brings a removed device back, as a new [provider.Device].
func (h *Host) RestoreDevice(name string) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if c := h.nic(name); c.dev == nil {
		c.dev = &device{host: h, name: name}
		h.announceChange()
	}
}

func (h *Host) nic(name string) *nic {
	for _, c := range h.nics {
		if c.name == name {
			return c
		}
	}
	panic(fmt.Sprintf("fake device: %s has no device %s", h.name, name))
}

func (d *device) remove() {
	if d.gone.Swap(true) {
		return
	}
	h := d.host
	for q := range h.qps {
		if q.pd.dev == d {
			q.connMu.Lock()
			q.enterErrorState()
			q.connMu.Unlock()
		}
	}
	for i := range h.ids {
		if i.dev == d {
			i.destroy(removed)
			i.report(verbs.EventDeviceRemoval, 0, nil)
		}
	}
	for i := range h.ids {
		for r := range i.unfetched {
			if r.dev == d {
				r.discard()
			}
		}
	}
	d.raise(verbs.AsyncDeviceFatal, 0)
	if w := d.watcher.Load(); w != nil {
		w.events.fail(errGone)
	}
	for c := range h.channels {
		if c.dev == d {
			c.events.fail(errGone)
		}
	}
}

func (d *device) Name() string   { return d.name }
func (d *device) Software() bool { return d.host.opts.Software }
func (d *device) IWARP() bool    { return d.host.isIWARP(d.name) }
func (d *device) Vectors() int   { return d.host.opts.Vectors }

// addObject counts one more PD, channel or watcher on the device.
func (d *device) addObject(op string) error {
	switch {
	case d.gone.Load():
		return errGone
	case d.ids == 0:
		return d.host.violate(syscall.EINVAL, "%s on %s after its last id was closed", op, d.name)
	}
	d.objects++
	return nil
}

// raise reports an asynchronous event, if the device has a watcher.
func (d *device) raise(t verbs.AsyncType, tag uint64) {
	if w := d.watcher.Load(); w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.events.post(verbs.AsyncEvent{Type: t, Tag: tag})
	}
}

type watcher struct {
	dev    *device
	mu     sync.Mutex
	events eventQueue[verbs.AsyncEvent]
}

func (d *device) Watch() (provider.Watcher, error) {
	h := d.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if d.watcher.Load() != nil {
		return nil, h.violate(syscall.EBUSY, "a second watcher on %s", d.name)
	}
	if err := d.addObject("Watch"); err != nil {
		return nil, err
	}
	w := &watcher{dev: d}
	w.events.init(h, &w.mu)
	d.watcher.Store(w)
	h.watchers.add(w)
	return w, nil
}

func (w *watcher) Next() (verbs.AsyncEvent, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.events.wait(); err != nil {
		return verbs.AsyncEvent{}, err
	}
	return w.events.pop(), nil
}

func (w *watcher) Close() error {
	h := w.dev.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.events.close(); err != nil {
		return err
	}
	w.dev.watcher.Store(nil)
	w.dev.objects--
	delete(h.watchers, w)
	return nil
}

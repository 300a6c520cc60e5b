package fabric

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// deviceLinger keeps a device open between one connection and the next. It is
// short enough for a program's goroutine leak check to outwait.
const deviceLinger = 100 * time.Millisecond

const maxDefaultWorkers = 8

// A device is what the connections on one card share.
type device struct {
	f       *Fabric
	card    provider.Device
	name    string
	pd      provider.PD
	watcher provider.Watcher
	tags    atomic.Uint64

	// Under f.devicesMu. The library closes a card along with its last id, so
	// while we linger, the id of the last connection is kept as an anchor.
	users  int
	anchor provider.ID

	mu      sync.Mutex
	workers []*worker
	pools   map[PoolSpec]*bufpool.Pool
	gone    error
}

// useDevice returns the device of an id, which must go to releaseDevice.
func (f *Fabric) useDevice(c provider.Device) (*device, error) {
	f.devicesMu.Lock()
	defer f.devicesMu.Unlock()
	d := f.devices[c]
	if d == nil {
		pd, err := c.NewPD()
		if err != nil {
			return nil, err
		}
		watcher, err := c.Watch()
		if err != nil {
			_ = pd.Close()
			return nil, err
		}
		d = &device{f: f, card: c, name: c.Name(), pd: pd, watcher: watcher, pools: map[PoolSpec]*bufpool.Pool{}}
		f.devices[c] = d
		go d.watch()
	}
	d.users++
	return d, nil
}

// releaseDevice closes id, now or when the device has lingered.
func (f *Fabric) releaseDevice(d *device, id provider.ID) {
	f.devicesMu.Lock()
	if d.users--; d.users == 0 {
		anchor := id
		id, d.anchor = d.anchor, anchor
		time.AfterFunc(deviceLinger, func() { f.dropAnchor(d, anchor) })
	}
	f.devicesMu.Unlock()
	if id != nil {
		f.closeID(id)
	}
}

func (f *Fabric) dropAnchor(d *device, anchor provider.ID) {
	f.devicesMu.Lock()
	if d.anchor != anchor {
		f.devicesMu.Unlock()
		return
	}
	d.anchor = nil
	if d.users == 0 {
		delete(f.devices, d.card)
		d.close()
	}
	f.devicesMu.Unlock()
	f.closeID(anchor)
}

func (f *Fabric) openDevices() []*device {
	f.devicesMu.Lock()
	defer f.devicesMu.Unlock()
	return slices.Collect(maps.Values(f.devices))
}

// close ignores errors, which only a device that is gone gives.
func (d *device) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, w := range d.workers {
		_ = w.channel.Close()
	}
	for _, p := range d.pools {
		_ = p.Close()
	}
	d.workers, d.pools = nil, nil
	_ = d.watcher.Close()
	_ = d.pd.Close()
}

func (d *device) allWorkers() []*worker {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.workers)
}

// enlist gives l to the worker with the fewest connections, starting another
// if all have some.
func (d *device) enlist(l *Link) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gone != nil {
		return d.gone
	}
	var best *worker
	for _, w := range d.workers {
		if best == nil || w.load() < best.load() {
			best = w
		}
	}
	limit := d.f.config.Workers
	if limit == 0 {
		limit = min(runtime.GOMAXPROCS(0), d.card.Vectors(), maxDefaultWorkers)
	}
	if best == nil || best.load() > 0 && len(d.workers) < limit {
		channel, err := d.card.NewChannel()
		if err == nil {
			best = startWorker(d, channel, len(d.workers)%d.card.Vectors())
			d.workers = append(d.workers, best)
		} else if best == nil {
			return err
		}
	}
	l.worker, l.tag = best, d.tags.Add(1)
	best.add(l)
	return nil
}

func (d *device) pool(spec PoolSpec) *bufpool.Pool {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := d.pools[spec]
	if p == nil {
		register := func(mem []byte) (bufpool.Registration, error) { return d.pd.Register(mem, verbs.AccessLocal) }
		if spec.Share != Base {
			register = d.f.memory.charging(register)
		}
		p = bufpool.NewPool(d.f.memory.shares[spec.Share], register, spec.Size, spec.PerSlab)
		d.pools[spec] = p
	}
	return p
}

func (d *device) trim() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range d.pools {
		p.Trim()
	}
}

// watch acts on the events that come outside any completion queue.
func (d *device) watch() {
	for {
		event, err := d.watcher.Next()
		if err != nil || event.Type == verbs.AsyncDeviceFatal {
			d.lose(err)
			return
		}
		for _, w := range d.allWorkers() {
			if l := w.find(event.Tag); l != nil {
				l.onAsync(event.Type)
			}
		}
	}
}

// lose fails every connection, unless cause says that we closed the device.
func (d *device) lose(cause error) {
	if errors.Is(cause, os.ErrClosed) {
		return
	}
	err := removedError(d.name)
	d.mu.Lock()
	d.gone = err
	d.mu.Unlock()
	for _, w := range d.allWorkers() {
		for _, l := range w.all() {
			l.failLocking(err)
		}
	}
}

func removedError(device string) error {
	return fmt.Errorf("%w: RDMA device %s was removed or has failed", syscall.ECONNABORTED, device)
}

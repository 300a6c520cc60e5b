package endpoint

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// maxDefaultWorkers bounds a device's workers on a large machine. Each costs three
// descriptors and a goroutine, and busy connections are polled by their own callers.
const maxDefaultWorkers = 8

// A device is what the endpoints on one RDMA device share.
type device struct {
	provider.Device
	group   *Group
	pd      provider.PD
	watcher provider.Watcher
	// firstVector is random, or every process on the host would interrupt the same few processors.
	firstVector int

	// The group's lock guards these.
	users  int
	anchor provider.ID // see releaseID

	mu      sync.Mutex
	workers []*worker
	lastTag uint64
	gone    error
}

func openDevice(g *Group, dev provider.Device) (*device, error) {
	pd, err := dev.NewPD()
	if err != nil {
		return nil, err
	}
	watcher, err := dev.Watch()
	if err != nil {
		_ = pd.Close()
		return nil, err
	}
	d := &device{Device: dev, group: g, pd: pd, watcher: watcher, firstVector: rand.IntN(dev.Vectors())}
	go func() { d.failAll(d.watch()) }()
	return d, nil
}

// close ignores errors, which only a device that is gone gives.
func (d *device) close() {
	for _, w := range d.allWorkers() {
		_ = w.channel.Close()
	}
	d.group.Memory.ClosePools(d.pd)
	_ = d.watcher.Close()
	_ = d.pd.Close()
}

func (d *device) allWorkers() []*worker {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.workers)
}

// assignWorker gives e to the worker with the fewest endpoints. If none is idle, it
// starts another, on the next completion vector.
func (d *device) assignWorker(e *Endpoint) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gone != nil {
		return d.gone
	}
	limit := cmp.Or(d.group.Workers, min(runtime.GOMAXPROCS(0), d.Vectors(), maxDefaultWorkers))
	if len(d.workers) < limit && !slices.ContainsFunc(d.workers, func(w *worker) bool { return w.load() == 0 }) {
		channel, err := d.NewChannel()
		if err == nil {
			d.workers = append(d.workers, startWorker(d, channel, (d.firstVector+len(d.workers))%d.Vectors()))
		} else if len(d.workers) == 0 {
			return err
		}
	}
	d.lastTag++
	e.tag = d.lastTag
	e.worker = slices.MinFunc(d.workers, func(a, b *worker) int { return a.load() - b.load() })
	e.worker.add(e)
	return nil
}

// watch hands out the device's asynchronous events until it is closed or fails.
func (d *device) watch() error {
	for {
		event, err := d.watcher.Next()
		if err != nil || event.Type == verbs.AsyncDeviceFatal {
			return err
		}
		for _, w := range d.allWorkers() {
			if e := w.find(event.Tag); e != nil {
				e.Do(func() { e.onAsyncEvent(event.Type) })
			}
		}
	}
}

// failAll fails every endpoint when a source of the device's events has ended, unless
// cause says that it was we who closed it.
func (d *device) failAll(cause error) {
	if errors.Is(cause, os.ErrClosed) {
		return
	}
	d.mu.Lock()
	d.gone = removedError(d.Name())
	d.mu.Unlock()
	for _, w := range d.allWorkers() {
		for _, e := range w.all() {
			e.DeviceRemoved()
		}
	}
}

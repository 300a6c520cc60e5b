// Package fabric runs reliable connections for the protocols above it. It
// dials, listens, polls, parks, probes and tears down, and leaves the meaning
// of messages to a Protocol.
//
// Locks are taken in this order: a Link's, then any one of the others.
//
// Dialling, listening and closing must happen outside any synctest bubble. A
// stream's other methods may be called in one, so the timers and goroutines that
// they can start come from package realtime.
package fabric

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// Config holds the settings of a whole process.
type Config struct {
	MaxPinned int64
	Workers   int   // for each device; 0 derives it
	TOS       uint8 // if HasTOS
	HasTOS    bool
	// Fault, if set, hears of connections that fail. It must not block.
	Fault func(remote netip.AddrPort, err error)
	// HandshakeTimeout is how long a listener waits for a dialler; 0 means 10 s.
	HandshakeTimeout time.Duration
	// MemoryTick is how often idle memory is given back; 0 means 2 s.
	MemoryTick time.Duration
	// Account is nil, for the process's, except in tests.
	Account Account
}

// A Fabric is a process's use of one host's RDMA stack. While it has no
// listener or connection it holds no goroutine, descriptor or memory.
type Fabric struct {
	host   provider.Host
	config Config
	memory memory
	ports  sourcePorts
	// slow bounds the goroutines that are making or destroying queues, since
	// each holds a thread meanwhile.
	slow chan struct{}
	// retiring does the same for ids, apart, so that one which the kernel is slow
	// to destroy holds up no new connection.
	retiring chan struct{}

	mu        sync.Mutex
	manager   provider.Manager
	handlers  map[provider.ID]func(provider.Event) // has every open id
	listeners map[provider.ID]string               // the name of each one's device, or none for a wildcard
	watches   map[string]*removalWatch             // by the name of each device that has been used

	devicesMu sync.Mutex
	devices   map[provider.Device]*device
}

// New returns a fabric on host. It opens nothing.
func New(host provider.Host, config Config) *Fabric {
	if config.HandshakeTimeout == 0 {
		config.HandshakeTimeout = 10 * time.Second
	}
	if config.MemoryTick == 0 {
		config.MemoryTick = 2 * time.Second
	}
	if config.Account == nil {
		config.Account = processAccount{}
	}
	f := &Fabric{
		host:      host,
		config:    config,
		slow:      make(chan struct{}, 2),
		retiring:  make(chan struct{}, 2),
		handlers:  map[provider.ID]func(provider.Event){},
		listeners: map[provider.ID]string{},
		watches:   map[string]*removalWatch{},
		devices:   map[provider.Device]*device{},
	}
	f.memory.init(f)
	return f
}

// newID makes an id whose events go to handle, which must not block.
func (f *Fabric) newID(handle func(provider.Event)) (provider.ID, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.manager == nil {
		manager, err := f.host.Open()
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
		}
		f.manager = manager
		go f.dispatch(manager)
	}
	id, err := f.manager.NewID()
	if err != nil {
		f.closeIfIdle()
		return nil, err
	}
	f.handlers[id] = handle
	return id, nil
}

func (f *Fabric) setHandler(id provider.ID, handle func(provider.Event)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.handlers[id] = handle
}

func (f *Fabric) closeID(id provider.ID) {
	f.noteDevice(id)
	_ = id.Close() // fails only on a device that is gone, and frees the id even so
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.handlers, id)
	delete(f.listeners, id)
	f.updateWatches()
	f.closeIfIdle()
}

func (f *Fabric) closeIfIdle() {
	if len(f.handlers) == 0 && f.manager != nil {
		_ = f.manager.Close()
		f.manager = nil
	}
}

func ignore(provider.Event) {}

// dispatch hands out the manager's events until it is closed.
func (f *Fabric) dispatch(manager provider.Manager) {
	for {
		event, err := manager.Next()
		if errors.Is(err, os.ErrClosed) {
			return
		}
		if err != nil {
			f.fault(netip.AddrPort{}, err)
			time.Sleep(50 * time.Millisecond) // the cause, such as lack of memory, may pass
			continue
		}
		f.mu.Lock()
		handle := f.handlers[event.ID]
		if event.Type == verbs.EventConnectRequest {
			handle = f.handlers[event.Listener]
			f.handlers[event.ID] = ignore
		}
		f.mu.Unlock()
		switch {
		case handle != nil:
			handle(event)
		case event.Type == verbs.EventConnectRequest:
			f.closeID(event.ID) // the listener has just closed
		}
	}
}

func (f *Fabric) fault(remote netip.AddrPort, err error) {
	if f.config.Fault != nil {
		f.config.Fault(remote, err)
	}
}

// Pinned returns the registered memory in use, and its budget.
func (f *Fabric) Pinned() (used, budget int64) { return f.memory.all.Used(), f.memory.all.Limit() }

// Workers returns how many connections each worker of each open device serves.
func (f *Fabric) Workers() map[string][]int {
	loads := map[string][]int{}
	for _, d := range f.openDevices() {
		for _, w := range d.allWorkers() {
			loads[d.name] = append(loads[d.name], w.load())
		}
	}
	return loads
}

// Freeze takes every lock that the whole fabric or a device shares, until thaw is
// called. Tests use it to show that the data path needs none of them.
func (f *Fabric) Freeze() (thaw func()) {
	f.devicesMu.Lock()
	locks := []*sync.Mutex{&f.mu, &f.memory.mu}
	for _, d := range f.devices {
		locks = append(locks, &d.mu)
	}
	for _, mu := range locks {
		mu.Lock()
	}
	return func() {
		for _, mu := range append(locks, &f.devicesMu) {
			mu.Unlock()
		}
	}
}

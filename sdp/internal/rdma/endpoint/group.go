package endpoint

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// deviceLinger keeps a device open between one connection and the next. It is
// short enough for a program's goroutine leak check to outwait.
const deviceLinger = 100 * time.Millisecond

// These say how many goroutines may be in slow device commands at once. Each holds a thread
// meanwhile, and Go never ends a thread, so a burst of dials must not start one each. Teardown
// has its own, so that a wave of closes holds up no new connection, and so has Endpoint.Stop, for
// which a move to TCP waits.
const (
	setupCalls   = 8
	stopCalls    = 8
	closingCalls = 4
	closingIDs   = 2
)

// Config holds what the endpoints of a group have in common. Its functions are
// called with no lock held.
type Config struct {
	Memory *mem.Manager
	// Workers is the most workers for each device. 0 derives it.
	Workers int
	// HandshakeTimeout is how long an acceptor waits for the dialler to confirm, and either end
	// for the answer to its disconnect. It must outlast the kernel's first resending.
	HandshakeTimeout time.Duration
	// Fault hears of connections that fail, other than by a close or a reset. It must not block.
	Fault func(remote netip.AddrPort, err error)
	// CloseID takes back the id of an endpoint that has been torn down.
	CloseID func(provider.ID)
}

// A Group is the endpoints of one process, and the devices that they have open.
// Soon after its last endpoint is gone, it holds no goroutine or descriptor.
type Group struct {
	mu      sync.Mutex
	devices map[provider.Device]*device

	Config
	// These are semaphores. Destroying ids has its own, so that one which the kernel
	// is slow to destroy holds up no disconnect.
	setup, stopping, closing, closingIDs chan struct{}
}

// NewGroup returns an empty group.
func NewGroup(config Config) *Group {
	return &Group{
		Config: config, devices: map[provider.Device]*device{},
		setup: make(chan struct{}, setupCalls), stopping: make(chan struct{}, stopCalls),
		closing: make(chan struct{}, closingCalls), closingIDs: make(chan struct{}, closingIDs),
	}
}

// Throttle runs a slow device command, such as making a queue, when its turn comes.
func (g *Group) Throttle(ctx context.Context, command func() error) error {
	select {
	case g.setup <- struct{}{}:
		defer func() { <-g.setup }()
		return command()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// inTurn runs commands that can't be cancelled, when the semaphore has room.
func inTurn(semaphore chan struct{}, commands func()) {
	semaphore <- struct{}{}
	defer func() { <-semaphore }()
	commands()
}

// Loads returns how many endpoints each worker serves, by the name of its device.
func (g *Group) Loads() map[string][]int {
	g.mu.Lock()
	defer g.mu.Unlock()
	loads := map[string][]int{}
	for _, d := range g.devices {
		for _, w := range d.allWorkers() {
			loads[d.Name()] = append(loads[d.Name()], w.load())
		}
	}
	return loads
}

// useDevice returns the shared state of a device, which must be given to releaseID in the end.
func (g *Group) useDevice(dev provider.Device) (*device, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.devices[dev] == nil {
		d, err := openDevice(g, dev)
		if err != nil {
			return nil, err
		}
		g.devices[dev] = d
	}
	g.devices[dev].users++
	return g.devices[dev], nil
}

// releaseID ends an endpoint's use of d, which may be nil, and closes its id.
// librdmacm closes a device along with its last id, so that one is kept as an anchor
// while the device lingers.
func (g *Group) releaseID(d *device, id provider.ID) {
	if d != nil {
		g.mu.Lock()
		if d.users--; d.users == 0 {
			anchor := id
			id, d.anchor = d.anchor, anchor
			time.AfterFunc(deviceLinger, func() { g.dropAnchor(d, anchor) })
		}
		g.mu.Unlock()
	}
	if id != nil {
		g.CloseID(id)
	}
}

func (g *Group) dropAnchor(d *device, anchor provider.ID) {
	g.mu.Lock()
	if d.anchor != anchor {
		g.mu.Unlock()
		return // a later id has replaced it, and it was closed then
	}
	d.anchor = nil
	if d.users == 0 {
		delete(g.devices, d.Device)
		d.close()
	}
	g.mu.Unlock()
	g.CloseID(anchor)
}

package rdma

import (
	"cmp"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/rsocket"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

const (
	// defaultBacklog is Linux's default for TCP (net.core.somaxconn).
	defaultBacklog = 4096
	// maxDefaultPinned is the budget where the locked-memory limit allows more.
	maxDefaultPinned = 1 << 30
)

// Config holds what a driver needs from the rest of the process.
type Config struct {
	// Host is the RDMA stack to use. Nil means this machine's.
	Host  provider.Host
	Peers *peers.Table
	// Fault hears of connections that fail. It must not block.
	Fault func(remote netip.AddrPort, err error)
	// Fabric's budget, workers and traffic class come from the environment if they are zero.
	Fabric fabric.Config
}

// A Driver implements the rdma and rsocket transports, which share a listener's port.
type Driver struct {
	config Config
	once   sync.Once
	fabric atomic.Pointer[fabric.Fabric]
}

// NewDriver opens nothing. The settings that apply are those in force at the first Dial or Listen.
func NewDriver(config Config) *Driver {
	config.Host = cmp.Or(config.Host, provider.System())
	return &Driver{config: config}
}

// Transports implements transport.Driver.
func (*Driver) Transports() settings.TransportSet {
	return settings.RDMA.Only() | settings.Rsocket.Only()
}

func (d *Driver) use() *fabric.Fabric {
	d.once.Do(func() { d.fabric.Store(fabric.New(d.config.Host, d.fabricConfig())) })
	return d.fabric.Load()
}

func (d *Driver) fabricConfig() fabric.Config {
	c := d.config.Fabric
	if c.Fault == nil {
		c.Fault = d.config.Fault
	}
	if env, err := settings.Read(); err == nil { // Dial and Listen have reported a bad value
		c.Workers, c.TOS, c.HasTOS = cmp.Or(c.Workers, env.Workers), env.TOS, env.HasTOS
		// A quarter of the limit is left for the queues that devices pin, and for the program.
		c.MaxPinned = cmp.Or(c.MaxPinned, env.MaxPinned, int64(min(limits.LockedMemory()/4*3, maxDefaultPinned)))
	}
	return c
}

// AddUsage implements transport.UsageReporter.
func (d *Driver) AddUsage(u *transport.Usage) {
	if f := d.fabric.Load(); f != nil {
		u.PinnedBytes, u.PinnedBudget = f.Pinned()
		u.Workers = f.Workers()
	} else {
		u.PinnedBudget = d.fabricConfig().MaxPinned
	}
}

// Listen implements transport.Driver.
func (d *Driver) Listen(config transport.ListenConfig) (transport.Listener, error) {
	ln, err := d.use().Listen(fabric.ListenConfig{
		Addr: config.Addr, V6Only: config.V6Only, Devices: config.Devices, Backlog: cmp.Or(config.Backlog, defaultBacklog), Gate: config.Limit,
		Greet: func(hello []byte) (fabric.Factory, sdpwire.Reason) {
			switch {
			case rsocket.IsHello(hello) && config.Allowed.Has(settings.Rsocket):
				return rsocket.Greet(hello) // on iWARP it then declines, and the log says why
			case rsocket.IsHello(hello):
				return nil, sdpwire.NotOffered
			case !config.Allowed.Has(settings.RDMA):
				return nil, 0 // a reject that isn't ours makes the dialler try rsockets
			}
			return Greet(hello)
		},
	})
	if err != nil {
		return nil, err
	}
	return ln, nil
}

func rejection(err error) *fabric.RejectError {
	reject, _ := errors.AsType[*fabric.RejectError](err)
	return reject
}

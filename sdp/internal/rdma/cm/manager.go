// Package cm makes RDMA connections through the connection manager, librdmacm. It
// resolves addresses and routes, listens, rejects, and hands out the events of one
// event channel. Each connection runs on an endpoint of package endpoint, and what
// the two ends say in the handshake is left to a [Conn].
//
// Endpoints call this package only after they have unlocked, and this package holds
// none of its locks while it calls them. Everything here must be called outside any
// synctest bubble.
package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A Conn is a stream that has yet to be connected.
type Conn interface {
	transport.Stream
	// Open attaches the stream to ep, whose id is bound to a device. It makes the queue
	// pair, posts receives, and returns our side of the handshake.
	Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error)
}

// An Unproven is an acceptor's Conn whose dialler has more to show after the handshake. It has
// a place in the backlog meanwhile. It has none under the limit on connections, since its
// dialler may end up needing that for TCP.
type Unproven interface {
	// Prove waits for that, or for the context of Open to end, and returns the stream for
	// Accept. If it fails, the caller closes the Conn.
	Prove() (transport.Stream, error)
}

// ErrDeclined is for an acceptor's Open to turn a request down, where that is no fault.
var ErrDeclined = errors.New("the request was declined")

// Config holds the settings of a whole process.
type Config struct {
	MaxPinned int64
	Workers   int   // for each device; 0 derives it
	TOS       uint8 // if HasTOS
	HasTOS    bool
	// BudgetAdvice tells the user how to get a larger MaxPinned.
	BudgetAdvice string
	// RelaxedOrdering is for the buffers that connections share.
	RelaxedOrdering bool
	// Fault hears of connections that fail, and with no address of other faults. It must not block.
	Fault func(remote netip.AddrPort, err error)
	// HandshakeTimeout is how long a listener waits for a dialler to confirm. 0 means
	// 10 s, which outlasts the kernel's first resending of a lost packet.
	HandshakeTimeout time.Duration
	// MemoryTick is how often idle memory is given back. 0 means 2 s, so that a short
	// pause does not cost a connection its large buffers.
	MemoryTick time.Duration
	// Account limits buffers under a memory limit. Nil means the process's account.
	Account mem.Account
}

// A Manager is a process's use of one host's RDMA stack. While it has no listener
// or connection, it holds no goroutine, descriptor or registered memory.
type Manager struct {
	mu          sync.Mutex
	channel     provider.Manager                     // open while any id is
	handshaking []*handshakeChannel                  // open only while channel is
	aside       map[provider.ID]*handshakeChannel    // the ids that are on those
	handlers    map[provider.ID]func(provider.Event) // has every open id
	listeners   map[provider.ID]string               // the name of each one's device, or "" for a wildcard
	watches     map[string]*removalWatch             // by the name of each device that has been used

	host      provider.Host
	config    Config
	endpoints *endpoint.Group
	ports     *limits.PortPicker
	routing   chan struct{} // a semaphore; see routeCalls

	deviceOpened atomic.Bool // a dial has resolved an address
	refused      sync.Once   // reports that the channels have failed for good
}

// New returns a manager on host. It opens nothing.
func New(host provider.Host, config Config) *Manager {
	m := &Manager{
		host: host, config: config, ports: sourcePorts(), handlers: map[provider.ID]func(provider.Event){},
		aside:     map[provider.ID]*handshakeChannel{},
		listeners: map[provider.ID]string{}, watches: map[string]*removalWatch{}, routing: make(chan struct{}, routeCalls),
	}
	account := cmp.Or[mem.Account](config.Account, limits.Memory)
	memory := mem.NewManager(config.MaxPinned, cmp.Or(config.MemoryTick, 2*time.Second), account)
	memory.Advice = config.BudgetAdvice
	if config.RelaxedOrdering {
		memory.Access = verbs.AccessLocalRelaxed
	}
	m.endpoints = endpoint.NewGroup(endpoint.Config{
		Memory:           memory,
		HandshakeTimeout: cmp.Or(config.HandshakeTimeout, 10*time.Second),
		Workers:          config.Workers, Fault: config.Fault, CloseID: m.closeID,
	})
	return m
}

// AddUsage implements transport.UsageReporter.
func (m *Manager) AddUsage(u *transport.Usage) {
	budget := m.endpoints.Memory.Budget(mem.Base)
	u.PinnedBytes, u.PinnedBudget, u.Workers = budget.Used(), budget.Limit(), m.endpoints.Loads()
}

// newID makes an id whose events are ignored until setHandler.
func (m *Manager) newID() (provider.ID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.channel == nil {
		channel, err := m.host.Open()
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
		}
		m.channel = channel
		go m.dispatch(channel)
	}
	id, err := m.channel.NewID()
	if err != nil {
		m.closeIfIdle()
		return nil, err
	}
	m.handlers[id] = nil
	return id, nil
}

// setHandler sends an id's events to handle, which must not block.
func (m *Manager) setHandler(id provider.ID, handle func(provider.Event)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.handlers[id] = handle
}

func (m *Manager) closeID(id provider.ID) {
	m.noteDevice(id)
	_ = id.Close() // fails only on a device that is gone, and frees the id even so
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.handlers, id)
	delete(m.listeners, id)
	m.leaveChannel(id)
	m.updateWatches()
	m.closeIfIdle()
}

func (m *Manager) closeIfIdle() {
	if len(m.handlers) == 0 && m.channel != nil {
		_ = m.channel.Close()
		for _, c := range m.handshaking {
			_ = c.Close()
		}
		m.channel, m.handshaking = nil, nil
	}
}

// dispatch hands out the main channel's events, one at a time. Nothing that it calls waits for a card's firmware.
func (m *Manager) dispatch(channel provider.Manager) {
	for event := range m.events(channel) {
		m.handle(event)
	}
}

// events yields a channel's events until it is closed or has failed for good.
func (m *Manager) events(channel provider.Manager) iter.Seq[provider.Event] {
	return func(yield func(provider.Event) bool) {
		for failing := false; ; {
			event, err := channel.Next()
			switch {
			case errors.Is(err, os.ErrClosed):
				return
			case errors.Is(err, verbs.ErrPermission):
				m.failAll(channel, err)
				return
			case err != nil && !failing:
				m.config.Fault(netip.AddrPort{}, err)
			}
			if failing = err != nil; failing {
				time.Sleep(50 * time.Millisecond) // the cause, such as lack of memory, may pass, and we must not spin
			} else if !yield(event) {
				return
			}
		}
	}
}

func (m *Manager) handle(event provider.Event) {
	m.mu.Lock()
	handle := m.handlers[event.ID]
	if event.Type == verbs.EventConnectRequest {
		handle = m.handlers[event.Listener]
		m.handlers[event.ID] = nil
	}
	m.mu.Unlock()
	switch {
	case handle != nil:
		handle(event)
	case event.Type == verbs.EventConnectRequest:
		// The listener has just closed. A reject with no reason would pass for another program's.
		_ = event.ID.Reject(NotOffered.Bytes()) // fails if the dialler has given up
		m.closeID(event.ID)
	}
}

// failAll tells each id's handler that the channel has failed for good. An id that has no
// handler yet finds out from its next call.
func (m *Manager) failAll(channel provider.Manager, err error) {
	var handlers []func(provider.Event)
	m.mu.Lock()
	if m.channel == channel || slices.ContainsFunc(m.handshaking, func(c *handshakeChannel) bool { return c.Manager == channel }) {
		handlers = slices.Collect(maps.Values(m.handlers))
	}
	m.mu.Unlock()
	m.refused.Do(func() { m.config.Fault(netip.AddrPort{}, err) })
	for _, handle := range handlers {
		if handle != nil {
			handle(provider.Event{Type: verbs.EventConnectError, Err: err})
		}
	}
}

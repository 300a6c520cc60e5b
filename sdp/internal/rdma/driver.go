// Package rdma implements the two RDMA transports: rdma, which is SDP's buffered copy,
// and rsocket. Both have the same stream, in stream.go, over a protocol: SDP's is in the
// sdp files, and the other in package rsocket. This package also decides which one a
// dial speaks, and what it does when the peer is silent or its backlog is full.
// For package companion it has the channel of the proof (claim), and the streams that can
// fail without losing a byte (path and successors).
//
// The layers below are package cm, which connects; package endpoint, which runs one
// queue pair; package mem, which shares out memory; and package provider, the device.
package rdma

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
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
	// Manager's budget and workers come from the environment if they are zero, and its
	// traffic class and ordering always do.
	Manager cm.Config
}

// A Driver implements the rdma and rsocket transports, which share a listener's port.
type Driver struct {
	config  Config
	manager atomic.Pointer[cm.Manager] // nil until the first Dial or Listen
	turns   turns
}

// NewDriver opens nothing. The settings that apply are those in force at the first Dial or Listen.
func NewDriver(config Config) *Driver {
	config.Host = cmp.Or(config.Host, provider.System())
	return &Driver{config: config, turns: turns{hosts: map[netip.Addr]*hostTurns{}}}
}

// Transports implements transport.Driver.
func (*Driver) Transports() settings.TransportSet {
	return settings.RDMA.Only() | settings.Rsocket.Only()
}

// use returns the manager, which it makes at the first call that finds valid settings.
// Package sdp has checked them, but the environment may have changed since.
func (d *Driver) use() (*cm.Manager, error) {
	if d.manager.Load() == nil {
		config, err := d.managerConfig()
		if err != nil {
			return nil, err
		}
		d.manager.CompareAndSwap(nil, cm.New(d.config.Host, config))
	}
	return d.manager.Load(), nil
}

func (d *Driver) managerConfig() (cm.Config, error) {
	c := d.config.Manager
	env, err := settings.Read()
	c.Workers, c.TOS, c.HasTOS = cmp.Or(c.Workers, env.Workers), env.TOS, env.HasTOS
	c.RelaxedOrdering = env.RelaxedOrdering
	chosen, limit := cmp.Or(c.MaxPinned, env.MaxPinned), limits.LockedMemory()
	c.MaxPinned = cmp.Or(chosen, defaultBudget(limit, os.Getpagesize()))
	c.BudgetAdvice = budgetAdvice(chosen, limit, os.Getpagesize())
	return c, err
}

// budgetAdvice names what keeps the budget from being larger. chosen is the user's budget, or 0.
func budgetAdvice(chosen int64, limit uint64, pageSize int) string {
	switch {
	case chosen == 0 && defaultBudget(limit, pageSize) < maxDefaultPinned:
		return "raise the locked-memory limit (ulimit -l)"
	case uint64(chosen) >= limit:
		return "raise both the locked-memory limit (ulimit -l) and SDP_MAX_PINNED"
	}
	return "raise SDP_MAX_PINNED"
}

// defaultBudget leaves a quarter of the locked-memory limit for the queues that devices pin, and
// for the program. With the usual limit and 4 KiB pages, that is the queues of 128 connections.
// Queues take whole pages, so larger pages call for more, up to three quarters.
func defaultBudget(limit uint64, pageSize int) int64 {
	const conns, usualQueues = 128, 16 << 10
	extra := uint64(conns * max(2*pageSize-usualQueues, 0))
	return int64(min(limit/4*3-min(extra, limit/2), maxDefaultPinned))
}

// AddUsage implements transport.UsageReporter.
func (d *Driver) AddUsage(u *transport.Usage) {
	if m := d.manager.Load(); m != nil {
		m.AddUsage(u)
	} else if config, err := d.managerConfig(); err == nil {
		u.PinnedBudget = config.MaxPinned
	}
}

// Listen implements transport.Driver.
func (d *Driver) Listen(config transport.ListenConfig) (transport.Listener, error) {
	m, err := d.use()
	if err != nil {
		return nil, err
	}
	if config.Verify == settings.VerifyRequire && !config.Allowed.Has(settings.RDMA) {
		return nil, &transport.Error{Reason: transport.NotApplicable, Err: errRsocketUnproven}
	}
	config.Backlog = cmp.Or(config.Backlog, defaultBacklog)
	ln := &listener{config: config, paths: newPathListener(m, config), fault: d.config.Manager.Fault}
	if !config.CanFallBack() && config.Verify != settings.VerifyRequire && m.MayListenOnIWARP(config) {
		ln.config.Prove = nil // Its TCP connection may reach the device, and not us.
	}
	ln.Listener, err = m.Listen(config, ln.answerHello)
	if errors.Is(err, syscall.EADDRINUSE) && config.CloseTCP != nil {
		_ = config.CloseTCP() // software iWARP runs over that very port
		ln.config.Prove, config.CloseTCP = nil, nil
		ln.Listener, err = m.Listen(config, ln.answerHello)
	}
	// A process does not regain the credentials that it has given up, or gain a capability.
	if errors.Is(err, verbs.ErrNotBuilt) || errors.Is(err, syscall.EACCES) {
		err = &transport.Error{Reason: transport.NotApplicable, Err: err}
	}
	if err != nil {
		return nil, err
	}
	return ln, nil
}

// AwaitChange implements transport.Waiter.
func (d *Driver) AwaitChange(ctx context.Context, cause error) bool {
	return errors.Is(cause, verbs.ErrNoDevice) && d.config.Host.AwaitDevice(ctx)
}

// A listener serves both protocols on one port.
type listener struct {
	*cm.Listener
	config transport.ListenConfig
	paths  *pathListener
	fault  func(netip.AddrPort, error)
}

// TransportErr implements transport.PartialListener.
func (ln *listener) TransportErr(t settings.Transport) error {
	if t == settings.Rsocket && ln.config.Verify == settings.VerifyRequire {
		return errRsocketUnproven
	}
	return ln.Err()
}

func (ln *listener) Close() error {
	defer ln.paths.orphan()
	return ln.Listener.Close()
}

func rejection(err error) *cm.RejectError {
	reject, _ := errors.AsType[*cm.RejectError](err)
	return reject
}

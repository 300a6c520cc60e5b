package sdp

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// maxDefaultPinned is the budget where the locked-memory limit allows more.
const maxDefaultPinned = 1 << 30

// A stack is the state that a process's connections share. Tests make their own,
// on fake cards.
type stack struct {
	fabricOnce sync.Once
	fabric     atomic.Pointer[fabric.Fabric]
	hosts      peers.Table
	absence    atomic.Pointer[absence]
	counters   counters
	log        logger
}

var process stack

// A scope is a stack with the settings of one Listen or Dial.
type scope struct {
	*stack
	env     *settings.Settings
	allowed transportSet
	devices []string
}

func newScope(s *stack, transports []Transport, devices []string) (scope, error) {
	env, err := settings.Read()
	if err != nil {
		return scope{}, err
	}
	sc := scope{stack: s, env: env, allowed: transportSet(env.Transports), devices: env.Devices}
	if s == nil {
		sc.stack = &process
	}
	sc.log.env.Store(env)
	if len(devices) > 0 {
		sc.devices = devices
	}
	if len(transports) > 0 {
		sc.allowed = 0
	}
	for _, t := range transports {
		if !t.valid() {
			return scope{}, fmt.Errorf("unknown transport %d in Transports", uint8(t))
		}
		sc.allowed |= t.only()
	}
	return sc, nil
}

// rdma returns the fabric, whose settings are those in force at its first use.
func (sc scope) rdma() *fabric.Fabric {
	sc.fabricOnce.Do(func() {
		sc.fabric.CompareAndSwap(nil, fabric.New(provider.System(), sc.fabricConfig(sc.env)))
	})
	return sc.fabric.Load()
}

func (s *stack) fabricConfig(env *settings.Settings) fabric.Config {
	return fabric.Config{
		MaxPinned: pinnedBudget(env), Workers: env.Workers, TOS: env.TOS, HasTOS: env.HasTOS,
		Fault: s.log.fault,
	}
}

// pinnedBudget leaves a quarter of the locked-memory limit for the queues that
// cards pin, and for the rest of the program.
func pinnedBudget(env *settings.Settings) int64 {
	if env.MaxPinned > 0 {
		return env.MaxPinned
	}
	return int64(min(lockedMemoryLimit()/4*3, maxDefaultPinned))
}

// addrPort returns a's address in the form that transports take.
func addrPort(a *net.TCPAddr) netip.AddrPort {
	ap := a.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

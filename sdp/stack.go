package sdp

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A stack is the state that all the connections of a process share.
type stack struct {
	drivers  []transport.Driver
	peers    peers.Table
	counters counters
	log      logger
	table    conntable.Table
}

// processStack returns the stack that the public API uses. Making it opens nothing.
var processStack = sync.OnceValue(func() *stack {
	s := &stack{}
	s.drivers, s.table.Totals = systemDrivers(s), s.counters.totals
	return s
})

// transports returns TCP and those of the drivers.
func (s *stack) transports() settings.TransportSet {
	all := settings.TCP.Only()
	for _, d := range s.drivers {
		all |= d.Transports()
	}
	return all
}

// A scope is a stack with the settings of one Listen or Dial.
type scope struct {
	*stack
	transport.Config
	env   *settings.Settings
	rules settings.Rules // those that are yet to be applied: see rules.go
	rule  *settings.Rule // the one that has matched, if any
}

// overrides are the fields that a Dialer and a ListenConfig share, each of which wins
// over a variable of the environment unless it is zero.
type overrides struct {
	transports []Transport
	devices    []string
	verify     Verify
	stall      time.Duration
}

// newScope reads the environment, and lets the caller's fields override it. A nil
// stack means the process's.
func newScope(s *stack, o overrides) (scope, error) {
	env, err := settings.Read()
	switch {
	case err != nil:
		return scope{}, err
	case o.verify > VerifyOff:
		return scope{}, fmt.Errorf("%w: unknown value %d in Verify", syscall.EINVAL, o.verify)
	case o.stall != 0 && (o.stall < settings.MinStall || o.stall > settings.MaxStall):
		return scope{}, fmt.Errorf("%w: Stall is %v, and must be from %v to %v", syscall.EINVAL, o.stall, settings.MinStall, settings.MaxStall)
	}
	sc := scope{
		stack: cmp.Or(s, processStack()), env: env, rules: env.Rules,
		Config: transport.Config{Allowed: env.Transports, Devices: env.Devices, Verify: cmp.Or(settings.Verify(o.verify), env.Verify), Stall: cmp.Or(o.stall, env.Stall)},
	}
	sc.log.env.Store(env)
	if len(o.devices) > 0 {
		sc.Devices = o.devices
	}
	if len(o.transports) > 0 {
		sc.Allowed, sc.rules = 0, nil
	}
	for _, t := range o.transports {
		if !sc.transports().Has(settings.Transport(t)) {
			return scope{}, fmt.Errorf("unknown transport %d in Transports", uint8(t))
		}
		sc.Allowed |= settings.Transport(t).Only()
	}
	return sc, nil
}

func (sc scope) companionConfig() *companion.Config {
	return &companion.Config{Stall: sc.Stall, NoTCP: !sc.CanFallBack(), Account: limits.Memory, Moved: sc.moved, ProofFailed: sc.proofFailed}
}

// addrPort returns a's address in the form that transports take.
func addrPort(a *net.TCPAddr) netip.AddrPort {
	ap := a.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

package sdp

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A stack is the state that all the connections of a process share.
type stack struct {
	drivers  []transport.Driver
	peers    peers.Table
	counters counters
	log      logger
}

// processStack returns the stack that the public API uses. Making it opens nothing.
var processStack = sync.OnceValue(func() *stack {
	s := &stack{}
	s.drivers = systemDrivers(s)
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
	env *settings.Settings
}

// newScope reads the environment, and lets the caller's fields override it. A nil
// stack means the process's.
func newScope(s *stack, transports []Transport, devices []string) (scope, error) {
	env, err := settings.Read()
	if err != nil {
		return scope{}, err
	}
	sc := scope{stack: cmp.Or(s, processStack()), env: env, Config: transport.Config{Allowed: env.Transports, Devices: env.Devices}}
	sc.log.env.Store(env)
	if len(devices) > 0 {
		sc.Devices = devices
	}
	if len(transports) > 0 {
		sc.Allowed = 0
	}
	for _, t := range transports {
		if !sc.transports().Has(settings.Transport(t)) {
			return scope{}, fmt.Errorf("unknown transport %d in Transports", uint8(t))
		}
		sc.Allowed |= settings.Transport(t).Only()
	}
	return sc, nil
}

// addrPort returns a's address in the form that transports take.
func addrPort(a *net.TCPAddr) netip.AddrPort {
	ap := a.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

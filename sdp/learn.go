package sdp

import (
	"errors"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file has what an attempt leaves behind for later ones. A refusal or a failed proof may
// mean only that the server is restarting, so nothing is recorded until TCP has had its say.

// A setback is a driver's failure at one listener's address.
type setback struct {
	key   peers.Key
	start time.Time // of the driver's dial
	err   error     // nil if there has been none
}

func (a *attempt) listenerKey(driver transport.Driver) peers.Key {
	return peers.Key{Transport: driver.Transports().First(), Host: a.remote.Addr(), Port: a.remote.Port()}
}

// noteFailure takes the result of a driver's dial that began at start.
func (a *attempt) noteFailure(key peers.Key, start time.Time, err error) {
	if wait, ok := errors.AsType[*transport.WaitError](err); ok {
		a.waited += wait.Waited
	}
	// Only a refusal that came over the network costs enough to be worth remembering.
	if transport.ReasonOf(err) == transport.NoListener && errors.Is(err, syscall.ECONNREFUSED) {
		a.refusal = setback{key, start, err}
	}
}

// learn takes the result of the attempt's last TCP dial.
func (a *attempt) learn(tcpErr error) {
	if a.waited > 0 {
		a.counters.dialWaits.Add(1)
		a.counters.dialWaitTime.Add(uint64(a.waited))
		a.table.Sync()
	}
	if tcpErr != nil && !errors.Is(tcpErr, errDriversDecided) {
		for _, driver := range a.drivers {
			a.peers.Gone(a.listenerKey(driver))
		}
		return
	}
	table := &a.peers
	if s := a.refusal; s.err != nil && tcpErr == nil {
		realtime.Do(func() { table.Refused(s.key, s.start, s.err) })
	}
	if s := a.failedProof; s.err != nil {
		realtime.Do(func() { table.BackOff(s.key, s.start, s.err) })
	}
}

package endpoint

import (
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// keepalive finds a dead host, which an idle queue pair would never notice. The
// peer's device answers the probes, as its kernel does for TCP.
type keepalive struct {
	idle, limit time.Duration
	timer       *realtime.Timer
	probed      time.Duration // when the last probe was sent, on the real clock
	unanswered  bool          // nothing has completed since then

	persist    *realtime.Timer
	persisting bool // that timer is running
}

// persistInterval is the time between probes while a write is blocked. With nothing
// in flight, that is how the write learns of a cut link, as with TCP's persist timer.
// It is half of the time that the device then takes to give up.
const persistInterval = 2 * time.Second

// roundUp lengthens a wait to end on a whole second, so that many connections share
// one wake-up. It leaves alone a wait that this could lengthen by more than an eighth.
func roundUp(d time.Duration) time.Duration {
	if d < 8*time.Second {
		return d
	}
	return d + time.Second - (realtime.Now()+d)%time.Second
}

// Probe makes sure that the device has something to send, so that a dead path is noticed.
func (e *Endpoint) Probe() {
	if e.state >= open {
		e.Check(e.handler.Probe())
	}
}

func (e *Endpoint) startPersist() {
	k := &e.keepalive
	if k.persist == nil {
		k.persist = e.after(persistInterval, e.onPersist)
	} else if !k.persisting {
		k.persist.Reset(persistInterval)
	}
	k.persisting = true
}

func (e *Endpoint) onPersist() {
	e.keepalive.persisting = false
	if e.polling.waiting[transport.Out] {
		e.startPersist()
		e.Probe()
	}
}

// SetKeepAlive probes the peer after each idle period, and fails the endpoint if a
// probe has no answer within limit. An idle period of 0 turns that off.
func (e *Endpoint) SetKeepAlive(idle, limit time.Duration) {
	k := &e.keepalive
	if e.state >= down || idle == k.idle && limit == k.limit {
		return
	}
	k.idle, k.limit, k.probed, k.unanswered = idle, limit, realtime.Now(), false
	k.timer.Stop()
	if idle != 0 {
		k.timer = e.after(roundUp(idle), e.onKeepAlive)
	}
}

func (e *Endpoint) onKeepAlive() {
	k := &e.keepalive
	if k.unanswered {
		e.Poll()
	}
	if e.state >= down || k.idle == 0 {
		return
	}
	switch since := realtime.Now() - k.probed; {
	case k.unanswered && since >= k.limit:
		e.Fail(fmt.Errorf("%w: no answer to a keepalive probe", syscall.ETIMEDOUT))
	case k.unanswered:
		k.timer.Reset(roundUp(min(k.idle, k.limit-since)))
	case since < k.idle:
		k.timer.Reset(roundUp(k.idle - since))
	default:
		k.probed, k.unanswered = realtime.Now(), true
		k.timer.Reset(roundUp(min(k.idle, k.limit)))
		e.Probe()
	}
}

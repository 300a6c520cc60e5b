package fabric

import (
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// keepalive finds a dead host, which an idle queue pair never would. The
// peer's card answers the probes, as its kernel does for TCP.
type keepalive struct {
	idle, limit time.Duration
	timer       *realtime.Timer
	probed      time.Duration // on the real clock
	unanswered  bool          // nothing has completed since the probe

	persist    *realtime.Timer
	persisting bool
}

// persistInterval is the time between probes while a write is blocked. With
// nothing in flight, that is how it learns of a cut link, as in TCP.
const persistInterval = 2 * time.Second

// onBeat lengthens a wait, by at most an eighth, so that it ends along with those
// of other connections and they share a wake-up.
func onBeat(d time.Duration) time.Duration {
	const beat = time.Second
	if d < 8*beat {
		return d
	}
	return d + beat - (realtime.Now()+d)%beat
}

func stop(timers ...*realtime.Timer) {
	for _, t := range timers {
		t.Stop()
	}
}

func (l *Link) persist() {
	switch k := &l.keepalive; {
	case k.persisting:
	case k.persist == nil:
		k.persisting, k.persist = true, realtime.AfterFunc(persistInterval, l.onPersist)
	default:
		k.persisting = true
		k.persist.Reset(persistInterval)
	}
}

func (l *Link) onPersist() {
	l.Lock()
	defer l.Unlock()
	l.keepalive.persisting = false
	if l.err == nil && l.waiting[transport.Out] {
		l.persist()
		l.Check(l.protocol.Probe())
	}
}

// SetKeepAlive probes the peer after each idle period, and fails the link if a
// probe has no answer within limit. An idle period of 0 turns that off.
func (l *Link) SetKeepAlive(idle, limit time.Duration) {
	k := &l.keepalive
	if l.err != nil || idle == k.idle && limit == k.limit {
		return
	}
	k.idle, k.limit, k.probed, k.unanswered = idle, limit, realtime.Now(), false
	switch {
	case idle == 0:
		stop(k.timer)
	case k.timer == nil:
		k.timer = realtime.AfterFunc(onBeat(idle), l.onKeepAlive)
	default:
		k.timer.Reset(onBeat(idle))
	}
}

func (l *Link) onKeepAlive() {
	l.Lock()
	defer l.Unlock()
	k := &l.keepalive
	if k.unanswered {
		l.Poll()
	}
	if l.err != nil || k.idle == 0 {
		return
	}
	since := realtime.Now() - k.probed
	switch {
	case k.unanswered && since >= k.limit:
		l.Fail(fmt.Errorf("%w: no answer to a keepalive probe", syscall.ETIMEDOUT))
		return
	case !k.unanswered && since >= k.idle:
		k.probed, k.unanswered, since = realtime.Now(), true, 0
		if err := l.protocol.Probe(); err != nil {
			l.Check(err)
			return
		}
	}
	if k.unanswered {
		k.timer.Reset(onBeat(min(k.idle, k.limit-since)))
	} else {
		k.timer.Reset(onBeat(k.idle - since))
	}
}

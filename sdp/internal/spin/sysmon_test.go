package spin

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// setSysmon stands in for the history of the timer, and returns when it now expires.
func setSysmon(t *testing.T, expires, lastWakeUp time.Duration) (expiry func() time.Duration) {
	set := func(expires, lastWakeUp time.Duration) {
		sysmon.mu.Lock()
		defer sysmon.mu.Unlock()
		sysmon.timer.Stop()
		sysmon.expires, sysmon.lastWakeUp = expires, lastWakeUp
		sysmon.renewAt.Store(0)
		sysmon.callUntil.Store(0)
	}
	set(expires, lastWakeUp)
	t.Cleanup(func() { set(0, 0) })
	return func() time.Duration {
		sysmon.mu.Lock()
		defer sysmon.mu.Unlock()
		return sysmon.expires
	}
}

func TestSpinnersExtendTheTimerOnlySoonAfterAWakeUp(t *testing.T) {
	now := realtime.Now()
	for name, c := range map[string]struct{ expires, lastWakeUp, want time.Duration }{
		"pending":             {now + 1, now - sysmonBridge/2, now + sysmonLead},
		"no wake-up for long": {now + 1, now - sysmonBridge, now + 1},
		"sysmon may sleep":    {now, now, now},
	} {
		expiry := setSysmon(t, c.expires, c.lastWakeUp)
		extendSysmonTimer(now)
		assert.Equal(t, c.want, expiry(), name)
	}
}

func TestALateTimerMakesLightTrafficUseTheSystemCall(t *testing.T) {
	pending := realtime.Now() + time.Hour
	expiry := setSysmon(t, pending, 0)
	onSysmonTimer()
	new(Sleeper).Woke()
	assert.Less(t, expiry(), pending, "the wake-up should have renewed the timer")

	late := realtime.Now() - 2*sysmonLead
	expiry = setSysmon(t, late, pending)
	onSysmonTimer()
	(&Sleeper{wakeUps: shortConnWakeUps}).Woke()
	assert.Equal(t, late, expiry(), "the wake-up should have left the timer alone")
}

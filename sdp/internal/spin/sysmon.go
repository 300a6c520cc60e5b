package spin

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// The runtime's monitor thread, sysmon, preempts goroutines that compute for long
// and polls the network meanwhile. While the process is idle it sleeps, until the
// next timer or the next system call that goes through the scheduler. With package
// net that call is the read which follows each wake-up. Shared memory needs no read,
// so one slow handler would freeze the rest of the process.
//
// A system call is enough to prevent that. But each time sysmon is woken by one, it
// runs every 20 µs for a while. For steady, light traffic that would be a fifth of all
// the processor time, and beside spinners each run preempts one. There we instead keep
// a timer just ahead of the clock, and sysmon never sleeps for longer than that.
const (
	// sysmonLead is how far ahead the timer is, and is sysmon's own longest sleep. It then acts within
	// 10 to 30 ms of a handler's start, as it does whenever it is already awake. After a call it takes 11 ms.
	sysmonLead = 10 * time.Millisecond
	// That difference matters only to a program whose handlers compute for long. A timer
	// that goes off late shows one, and light traffic then makes the call for this long.
	afterLateTimer = 10 * time.Second
	lateTimer      = 2 * time.Millisecond // twice what an idle process's may be
	// A pending timer adds to the cost of every sleep. So in a process that does not spin,
	// wake-ups that are less than rapidWakeUps apart just make the call, as package net does.
	rapidWakeUps = 500 * time.Microsecond
	// Starting the timer wakes a thread, which a short connection would never earn back.
	// So a connection starts it only after this many wake-ups.
	shortConnWakeUps = 8
	// Spinners keep the timer pending for this long after a wake-up. That spans the
	// gaps between garbage collections, which are when spinners park.
	sysmonBridge = 50 * time.Millisecond
)

// The times are on realtime's clock.
var sysmon struct {
	renewAt   atomic.Int64 // until then, a wake-up has nothing to do
	callUntil atomic.Int64 // see afterLateTimer

	mu         sync.Mutex
	timer      *realtime.Timer
	expires    time.Duration
	lastWakeUp time.Duration // of those that had something to do
}

// A Sleeper keeps sysmon awake for a connection whose wake-ups are followed by no
// system call. One goroutine at a time may use it.
type Sleeper struct {
	lastWakeUp time.Duration
	wakeUps    int
}

// Woke is for a goroutine that the poller may just have woken.
func (s *Sleeper) Woke() {
	now := realtime.Now()
	call := int64(now) < sysmon.callUntil.Load()
	if now-s.lastWakeUp < rapidWakeUps {
		call = int64(now-asleepAfter) > host.lastAllowed.Load()
	}
	if s.lastWakeUp, s.wakeUps = now, s.wakeUps+1; call {
		WakeSysmon()
		return
	}
	if int64(now) < sysmon.renewAt.Load() {
		return
	}
	sysmon.mu.Lock()
	defer sysmon.mu.Unlock()
	pending := now < sysmon.expires
	if pending || now-sysmon.lastWakeUp < sysmonLead/2 && s.wakeUps > shortConnWakeUps {
		renewSysmonTimer(now)
	}
	if sysmon.lastWakeUp = now; !pending {
		WakeSysmon() // after the timer is set, since sysmon looks at timers only as it goes to sleep
	}
}

// extendSysmonTimer is called every checkInterval while goroutines spin.
func extendSysmonTimer(now time.Duration) {
	sysmon.mu.Lock()
	defer sysmon.mu.Unlock()
	if now < sysmon.expires && now-sysmon.lastWakeUp < sysmonBridge {
		renewSysmonTimer(now)
		sysmon.renewAt.Store(0) // so that the next wake-up is recorded
	}
}

// renewSysmonTimer needs the lock.
func renewSysmonTimer(now time.Duration) {
	if sysmon.timer == nil {
		sysmon.timer = realtime.AfterFunc(sysmonLead, onSysmonTimer)
	} else {
		sysmon.timer.Reset(sysmonLead)
	}
	sysmon.expires = now + sysmonLead
	sysmon.renewAt.Store(int64(now + sysmonLead/2))
}

func onSysmonTimer() {
	sysmon.mu.Lock()
	defer sysmon.mu.Unlock()
	if now := realtime.Now(); now-sysmon.expires > lateTimer {
		sysmon.callUntil.Store(int64(now + afterLateTimer))
	}
}

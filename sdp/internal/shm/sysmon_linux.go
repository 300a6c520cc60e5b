package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/spin"
)

// The runtime's monitor thread, sysmon, preempts goroutines that compute for long
// and polls the network meanwhile. While the process is idle it sleeps, until the
// next timer or the next system call that goes through the scheduler. With package
// net that call is the read which follows each wake-up. Shared memory needs no read,
// so one slow handler would freeze the rest of the process.
//
// A system call is enough, but each time sysmon is woken by one it runs again after
// 20 µs, and so two more threads' wake-ups are added to ours. For steady, light
// traffic that would be a fifth of all the processor time. There we instead keep a
// timer just ahead of the clock, and sysmon never sleeps for longer than that.

// A connection whose wake-ups are less than rapidWakeUps apart just makes the call, as
// package net does, since a pending timer would add to the cost of each of its many
// sleeps. But it keeps the timer while the process spins: every processor is then in
// use, and each run of sysmon would preempt a spinner.
const rapidWakeUps = 500 * time.Microsecond

// sysmonLead is how far ahead the timer is. Sysmon then polls within 10 to 20 ms of a
// handler's start, as it does whenever it is already awake.
const sysmonLead = 4 * time.Millisecond

// Starting the timer wakes a thread, and closing its socket stops it. So a connection
// starts it only once this many wake-ups show that it is not a short one.
const ownerWakeUps = 8

// The times are on realtime's clock.
var sysmonTimer struct {
	renewAt atomic.Int64 // until then, there is nothing to do

	mu       sync.Mutex
	owner    atomic.Pointer[conn] // the timer is this socket's write deadline, which nothing else uses
	expires  time.Duration
	lastCall time.Duration
}

// keepSysmonAwake is for a goroutine that the poller may just have woken.
func (c *conn) keepSysmonAwake() {
	t, now := &sysmonTimer, realtime.Now()
	rapid := now-c.sleep.lastWakeUp < rapidWakeUps
	if c.sleep.lastWakeUp = now; rapid && !spin.Active(now) {
		wakeSysmon()
		return
	}
	if int64(now) < t.renewAt.Load() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	pending := now < t.expires
	if c.sleep.wakeUps++; pending || now-t.lastCall < sysmonLead/2 && c.sleep.wakeUps > ownerWakeUps {
		t.owner.CompareAndSwap(nil, c)
		_ = t.owner.Load().sleep.file.SetWriteDeadline(time.Now().Add(sysmonLead)) // the owner is open
		t.expires = now + sysmonLead
		t.renewAt.Store(int64(now + sysmonLead/2))
	}
	if !pending {
		t.lastCall = now
		wakeSysmon()
	}
}

func wakeSysmon() { _, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0) }

// dropSysmonTimer must come before the socket is closed, which stops its timers.
func (c *conn) dropSysmonTimer() {
	if t := &sysmonTimer; t.owner.Load() == c {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.owner.Store(nil)
		t.renewAt.Store(0)
		t.expires = 0
	}
}

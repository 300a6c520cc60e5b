package main

import (
	"fmt"
	"math"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp"
)

const (
	noLimit = math.MaxUint64
	// A busy connection needs a few hundred KiB to grow its buffers at all, so less
	// than minMemlock is a failure. At full size it takes about 2 MiB, so under
	// recommendedMemlock a dozen or so compete for memory.
	minMemlock         = 512 << 10
	recommendedMemlock = 32 << 20
)

// A memlock is RLIMIT_MEMLOCK, in bytes.
type memlock struct {
	soft, hard uint64
	lifted     bool // the process may lock any amount, whatever the limit
}

var unlimitedMemlock = memlock{soft: noLimit, hard: noLimit}

// limit returns how much the process may lock.
func (m memlock) limit() uint64 {
	if m.lifted {
		return noLimit
	}
	return m.soft
}

func (m memlock) String() string {
	switch {
	case m.soft == noLimit:
		return "no locked-memory limit"
	case m.lifted:
		return "CAP_IPC_LOCK lifts the locked-memory limit"
	}
	hard := "none"
	if m.hard != noLimit {
		hard = formatSize(m.hard)
	}
	return fmt.Sprintf("the locked-memory limit is %s (hard limit: %s)", formatSize(m.soft), hard)
}

// raiseLimit returns the cure for a low limit.
func (m memlock) raiseLimit() (fix []string) {
	if m.soft < m.hard {
		fix = append(fix, `ulimit -S -l "$(ulimit -H -l)"  # this shell, as far as the hard limit`)
	}
	return append(fix,
		"sudo prlimit --memlock=unlimited --pid $$  # this shell; only root can raise a hard limit",
		"# a login: USER - memlock unlimited, in /etc/security/limits.conf",
		"# a systemd service: LimitMEMLOCK=infinity; docker: --ulimit memlock=-1")
}

// raiseBudget returns the cure for a small budget, which large pages can also cause.
func (m memlock) raiseBudget() []string {
	if env, _ := settings.Read(); env.MaxPinned != 0 && uint64(env.MaxPinned) < m.limit() {
		return []string{"unset SDP_MAX_PINNED"}
	}
	return m.raiseLimit()
}

func pinnedBudget() uint64 { return uint64(sdp.ReadStats().PinnedBudget) }

// checkMemlock checks the locked-memory limit, and the budget for registered memory
// that package sdp derives from it. The smaller of the two is what a program gets.
func checkMemlock(m memlock, budget uint64) check {
	detail, limit := m.String(), m.limit()
	if budget > limit {
		detail += ", whatever SDP_MAX_PINNED allows"
	} else if budget > 0 {
		detail += ", and the budget for buffers is " + formatSize(budget)
	}
	switch {
	case limit < minMemlock:
		return fail(detail+": too little", m.raiseLimit()...)
	case budget > 0 && budget < minMemlock/2:
		return fail(detail+": too little", m.raiseBudget()...)
	case budget > limit:
		return warn(detail+": less than the budget of "+formatSize(budget), m.raiseLimit()...)
	case limit < recommendedMemlock:
		return warn(detail+": little for many busy connections", m.raiseLimit()...)
	}
	return pass(detail)
}

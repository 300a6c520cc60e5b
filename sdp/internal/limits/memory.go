package limits

import (
	"cmp"
	"math"
	"sync/atomic"
)

// Every connection owns a few KiB of buffers, which are enough to make progress. Buffers
// beyond those are taken from one account, whose limit is set here.
const (
	// With no other limit the account may have a sixteenth of the host's memory,
	// which is where Linux starts to shrink TCP's buffers, and at most maxLimit.
	hostShare = 16
	maxLimit  = 1 << 30

	// minLimit is the account's limit under cgroup v1 and under strict overcommit. There TCP's
	// buffers cost a process nothing but ours count against its limit, so a program that was
	// sized for TCP has little to spare. It holds one full connection, and keeps two processes
	// under 16 MiB together.
	minLimit = 6 << 20

	// cgroup v2 charges TCP's buffers too. There the account may have an eighth
	// of the cgroup's limit, for as long as half of that limit is free.
	cgroupShare = 8

	// reserve is what we leave free under any limit. The Go heap grows by this much at a time.
	reserve = 4 << 20
)

// memory is what the limits allow the account.
type memory struct {
	limit    int64
	confined bool
}

// An Account counts the bytes of buffers that have been taken.
type Account struct{ taken atomic.Int64 }

// Memory is the account that all of the process's transports share.
var Memory = &Account{}

var allowed = cached[memory]{read: func(root *rootFS) (memory, bool) {
	m := root.memory(Memory.Taken())
	return m, m.confined
}}

// Take charges n bytes of buffers to the account, if they fit.
func (a *Account) Take(n int64) bool {
	for limit := a.Limit(); ; {
		was := a.taken.Load()
		if was+n > limit {
			return false
		}
		if a.taken.CompareAndSwap(was, was+n) {
			return true
		}
	}
}

// Return gives back bytes that Take granted.
func (a *Account) Return(n int64) { a.taken.Add(-n) }

// Taken returns how much of the account is in use.
func (a *Account) Taken() int64 { return a.taken.Load() }

// Limit returns how much the account may hold at present.
func (*Account) Limit() int64 { return allowed.get().limit }

// Confined reports whether a cgroup's limit or strict overcommit is in force.
func (*Account) Confined() bool { return allowed.get().confined }

// StrictOvercommit reports whether the kernel refuses memory that it can't back.
func StrictOvercommit() bool { return host.strictOvercommit() }

func (root *rootFS) strictOvercommit() bool {
	return root.number("/proc/sys/vm/overcommit_memory", 0) == 2
}

// memory works out the limit of an account that already holds held bytes.
func (root *rootFS) memory(held int64) memory {
	meminfo := root.text("/proc/meminfo")
	total := field(meminfo, "MemTotal:") << 10
	if total <= 0 {
		total = maxLimit * hostShare
	}
	m := memory{limit: min(max(total/hostShare, minLimit), maxLimit)}
	// confine lowers the limit to share, though not below minLimit, and to what is free.
	confine := func(share, free int64) {
		m = memory{limit: min(m.limit, max(share, minLimit), max(held+free-reserve, 0)), confined: true}
	}
	if root.strictOvercommit() {
		confine(0, (field(meminfo, "CommitLimit:")-field(meminfo, "Committed_AS:"))<<10)
	}
	dirs, v2 := root.cgroups("memory")
	for _, dir := range dirs {
		limit := root.memoryLimit(dir, v2)
		if limit >= total {
			continue
		}
		var share int64
		free := limit - root.memoryUsed(dir, v2)
		if v2 && free >= limit/2 {
			share = limit / cgroupShare
		}
		confine(share, free)
	}
	return m
}

func (root *rootFS) memoryLimit(dir string, v2 bool) int64 {
	// A file that is missing, or that holds no positive number, sets no limit.
	limit := func(file string) int64 { return cmp.Or(max(root.number(dir+file, 0), 0), math.MaxInt64) }
	if v2 {
		return min(limit("/memory.max"), limit("/memory.high"))
	}
	return limit("/memory.limit_in_bytes")
}

// memoryUsed leaves out the page cache, which the kernel drops before it kills.
func (root *rootFS) memoryUsed(dir string, v2 bool) int64 {
	stat := root.text(dir + "/memory.stat")
	if v2 {
		return root.number(dir+"/memory.current", 0) - field(stat, "active_file") - field(stat, "inactive_file")
	}
	return root.number(dir+"/memory.usage_in_bytes", 0) - field(stat, "total_active_file") - field(stat, "total_inactive_file")
}

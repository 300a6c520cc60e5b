package limits

import (
	"strings"
	"time"
)

// A Quota is the processor time that a cgroup may use in each period. The zero
// value is no quota.
type Quota struct {
	Time, Period time.Duration
	// Throttled counts the periods in which the cgroup has run out.
	Throttled int64
}

// Processors returns how many processors the quota can keep busy.
func (q Quota) Processors() float64 { return float64(q.Time) / float64(q.Period) }

var quota = cached[Quota]{read: (*rootFS).quota}

// CPUQuota returns the tightest quota that applies to the process.
func CPUQuota() Quota { return quota.get() }

func (root *rootFS) quota() (tightest Quota, confined bool) {
	dirs, v2 := root.cgroups("cpu")
	for _, dir := range dirs {
		var us []int64
		if v2 {
			us = parseNumbers(root.text(dir + "/cpu.max")) // There are none if it starts with "max".
		} else if n := root.number(dir+"/cpu.cfs_quota_us", 0); n > 0 {
			us = []int64{n, root.number(dir+"/cpu.cfs_period_us", 0)}
		}
		if len(us) != 2 || us[0] <= 0 || us[1] <= 0 {
			continue
		}
		q := Quota{Time: time.Duration(us[0]) * time.Microsecond, Period: time.Duration(us[1]) * time.Microsecond}
		if !confined || q.Processors() < tightest.Processors() {
			q.Throttled = field(root.text(dir+"/cpu.stat"), "nr_throttled")
			tightest, confined = q, true
		}
	}
	return tightest, confined
}

// clockTick is the unit of /proc/stat, on every architecture that Go runs on.
const clockTick = 10 * time.Millisecond

// Usage is how some processors have spent their time since the host started.
type Usage struct {
	User, Idle time.Duration
}

// HostUsage sums the usage of the processors that allowed accepts.
func HostUsage(allowed func(cpu int) bool) Usage { return host.usage(allowed) }

func (root *rootFS) usage(allowed func(cpu int) bool) (u Usage) {
	// A line is "cpuN user nice system idle iowait ...". The first has no N, and is the total.
	for line := range strings.Lines(root.text("/proc/stat")) {
		rest, ok := strings.CutPrefix(line, "cpu")
		if !ok {
			break
		}
		if n := parseNumbers(rest); len(n) > 5 && rest[0] != ' ' && allowed(int(n[0])) {
			u.User += time.Duration(n[1]+n[2]) * clockTick
			u.Idle += time.Duration(n[4]+n[5]) * clockTick
		}
	}
	return u
}

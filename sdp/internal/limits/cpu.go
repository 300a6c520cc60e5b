package limits

import "time"

// A Quota is the processor time that a cgroup may use in each period. The zero
// value is no quota.
type Quota struct {
	Time, Period time.Duration
	// Throttled counts the periods in which the cgroup has run out.
	Throttled int64
}

// Processors returns how many processors the quota can keep busy.
func (q Quota) Processors() float64 { return float64(q.Time) / float64(q.Period) }

var quota = reading[Quota]{read: tree.quota}

// CPUQuota returns the tightest quota that applies to the process.
func CPUQuota() Quota { return quota.get() }

func (t tree) quota() (tightest Quota, confined bool) {
	dirs, v2 := t.cgroups("cpu")
	for _, dir := range dirs {
		var us []int64
		if v2 {
			us = t.numbers(dir + "/cpu.max") // none if it starts with "max"
		} else if n := t.number(dir + "/cpu.cfs_quota_us"); n > 0 {
			us = []int64{n, t.number(dir + "/cpu.cfs_period_us")}
		}
		if len(us) != 2 || us[0] <= 0 || us[1] <= 0 {
			continue
		}
		q := Quota{Time: time.Duration(us[0]) * time.Microsecond, Period: time.Duration(us[1]) * time.Microsecond}
		if !confined || q.Processors() < tightest.Processors() {
			q.Throttled = field(t.text(dir+"/cpu.stat"), "nr_throttled")
			tightest, confined = q, true
		}
	}
	return tightest, confined
}

package limits

import (
	"strconv"
	"strings"
	"time"
)

// userHz is the unit of /proc/stat, on every architecture that Go runs on.
const userHz = 10 * time.Millisecond

// Usage is how some processors have spent their time since the host started.
type Usage struct {
	User, Idle time.Duration
}

// HostUsage sums the usage of the processors that allowed accepts.
func HostUsage(allowed func(cpu int) bool) Usage { return host.usage(allowed) }

func (t tree) usage(allowed func(cpu int) bool) (u Usage) {
	// A line is "cpuN user nice system idle iowait irq softirq steal ...".
	for line := range strings.Lines(t.text("/proc/stat")) {
		rest, ok := strings.CutPrefix(line, "cpu")
		if !ok {
			break
		}
		name, rest, _ := strings.Cut(rest, " ")
		if cpu, err := strconv.Atoi(name); err != nil || !allowed(cpu) {
			continue
		}
		column := 0
		for field := range strings.FieldsSeq(rest) {
			ticks, _ := strconv.ParseInt(field, 10, 64)
			if column++; column == 4 || column == 5 {
				u.Idle += time.Duration(ticks) * userHz
			} else if column <= 2 {
				u.User += time.Duration(ticks) * userHz
			}
		}
	}
	return u
}

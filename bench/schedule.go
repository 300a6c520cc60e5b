package main

import (
	"cmp"
	"fmt"
	"time"
)

// A schedule says how long a row is measured, and how finely its programs alternate.
type schedule struct {
	name   string        // the kind of row that has it
	rounds int           // each has fresh processes
	time   time.Duration // that a program is measured for in a round
	turn   time.Duration // that it is measured for before the next has its turn
}

// quotaPeriod is the period of a CPU quota, as Linux and container runtimes set it.
const quotaPeriod = 100 * time.Millisecond

// The numbers of rounds are ones at which the 95% interval has little coverage to spare.
var (
	// The host's speed changes within a second, so short turns pay. But when a Go process
	// wakes, its monitor thread runs every 20 µs for the first 5 ms, and a turn must outlast that.
	plainSchedule = schedule{"one connection", 44, 80 * time.Millisecond, 40 * time.Millisecond}
	sweepSchedule = schedule{"size sweeps", 6, 40 * time.Millisecond, 40 * time.Millisecond}

	// Many goroutines take longer to settle after a pause, and then vary by themselves.
	threadedSchedule = schedule{"many goroutines", 138, 100 * time.Millisecond, 50 * time.Millisecond}
	roughSchedule    = schedule{"many goroutines, far from a target", 12, 100 * time.Millisecond, 50 * time.Millisecond}
	pacedSchedule    = schedule{"paced", 9, 300 * time.Millisecond, 300 * time.Millisecond}

	// A round has a thousand requests or more, so that it has a p99.9.
	openSchedule = schedule{"open loop", 9, 500 * time.Millisecond, 250 * time.Millisecond}
	idleSchedule = schedule{"mostly idle", 6, 300 * time.Millisecond, 150 * time.Millisecond}

	// These servers are slow to start, and their rows have no target.
	serviceSchedule = schedule{"NATS and etcd", 6, 200 * time.Millisecond, 100 * time.Millisecond}

	// Turns are long beside the kernel's time slices, a quota's period, or a long request.
	busySchedule      = schedule{"busy host", 17, 200 * time.Millisecond, 100 * time.Millisecond}
	quotaSchedule     = schedule{"quota", 6, 6 * quotaPeriod, 6 * quotaPeriod}
	bystanderSchedule = schedule{"bystanders", 9, 225 * time.Millisecond, 225 * time.Millisecond}
	backlogSchedule   = schedule{"backlog", 6, time.Second, whole}

	fakeDeviceSchedule = schedule{"fake card", 17, 50 * time.Millisecond, whole}
	stormSchedule      = schedule{"storm", 6, 50 * time.Millisecond, whole}

	// The C tools can't pause, so ours has turns before and after theirs.
	rdmaSchedule        = schedule{"RDMA", 30, 150 * time.Millisecond, 50 * time.Millisecond}
	rdmaConnectSchedule = schedule{"RDMA connects", 6, 200 * time.Millisecond, 100 * time.Millisecond}
	rdmaSweepSchedule   = schedule{"RDMA size sweeps", 3, 100 * time.Millisecond, 100 * time.Millisecond}
)

// rdmaWarmUp is the shortest in an RDMA row. Under emulation, the monitor thread of a
// Go process that wakes is busy for about 50 ms, which takes a third off its round trips.
const rdmaWarmUp = 60 * time.Millisecond

// patchedRounds are enough for two builds of one program, which suffer alike.
const patchedRounds = 30

// whole is the turn of a row whose runs can't be divided.
const whole = 0

// plan is the row's own schedule, less what the flags overrule.
func (r row) plan(s settings) schedule {
	p := r.schedule
	p.rounds, p.time, p.turn = cmp.Or(s.Rounds, p.rounds), cmp.Or(s.Time, p.time), cmp.Or(s.Turn, p.turn)
	if s.Time != 0 && r.section == sweepSection {
		p.time /= 3
	}
	if r.schedule.turn == whole {
		p.turn = p.time
	}
	return p
}

// turns is how many each program has in a round.
func (p schedule) turns() int { return max(int((p.time+p.turn/2)/p.turn), 1) }

// roundIn returns the round, from 1, that falls in one of several passes over
// all the rows, or 0 if none does. The rounds are spread evenly over the passes.
func (p schedule) roundIn(pass, passes int) int {
	before, after := (pass*p.rounds+passes-1)/passes, ((pass+1)*p.rounds+passes-1)/passes
	if after == before {
		return 0
	}
	return after
}

func (p schedule) String() string {
	return fmt.Sprintf("%d of %s (%s)", p.rounds, formatTime(float64(p.time)), p.name)
}

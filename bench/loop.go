package main

import (
	"cmp"
	"math"
	"os"
	"sync"
	"time"
)

// A loop is one client's work.
type loop struct {
	begin   func() error          // if set, precedes the steps of each turn
	due     func() time.Time      // if set, says when the step should have begun, and it is timed from then
	wait    func() error          // if set, precedes each step and is no part of its latency
	step    func() error          // one operation
	finish  func(steps int) error // if set, confirms the steps; the clock is still running
	untimed bool                  // a step has no latency worth knowing
}

// warmUpShare is the length of a run or a turn, divided by that of its warm-up.
const warmUpShare = 4

// A tally is what one loop got done.
type tally struct {
	steps     int
	latencies []float64
}

// A loopMeter runs loops together, a turn at a time.
type loopMeter struct {
	loops    []loop
	releases []func()
	trial
	serverPID int

	stride       int // one step in so many reads the clock
	tallies      []tally
	elapsed, cpu time.Duration
}

// warmUp prepares for the turns.
func (m *loopMeter) warmUp() error {
	m.stride = 1
	// Under emulation, the first step alone can outlast the warm-up.
	if _, err := m.runUnmeasured(0); err != nil {
		return err
	}
	stepTime, err := m.runUnmeasured(max(m.Time/warmUpShare, m.WarmUp))
	if err != nil {
		return err
	}
	m.stride, m.tallies = strideFor(stepTime, clockCost()), make([]tally, len(m.loops))
	if !m.loops[0].untimed {
		for i := range m.tallies {
			m.tallies[i].latencies = make([]float64, 0, 2*int(m.Time/stepTime)/m.stride)
		}
	}
	return nil
}

// runUnmeasured runs the loops for d without counting, and returns the mean time of a step.
func (m *loopMeter) runUnmeasured(d time.Duration) (time.Duration, error) {
	tallies := make([]tally, len(m.loops))
	elapsed, err := runLoops(m.loops, d, m.stride, tallies)
	if err != nil {
		return 0, err
	}
	return elapsed * time.Duration(len(m.loops)) / time.Duration(total(tallies).steps), nil
}

func (m *loopMeter) takeTurn() error {
	// The server is asleep, and the caches hold another program.
	if _, err := m.runUnmeasured(m.WarmUp); err != nil {
		return err
	}
	before, err := m.cpuSoFar()
	if err != nil {
		return err
	}
	elapsed, err := runLoops(m.loops, m.turnTime(), m.stride, m.tallies)
	if err != nil {
		return err
	}
	after, err := m.cpuSoFar()
	m.elapsed, m.cpu = m.elapsed+elapsed, m.cpu+after-before
	return err
}

// cpuSoFar is that of both ends, or 0, for unknown, if the server is in another guest.
func (m *loopMeter) cpuSoFar() (time.Duration, error) {
	if m.serverPID == 0 {
		return 0, nil
	}
	return cpuOf(os.Getpid(), m.serverPID)
}

// finish gives the mean over all the turns, so that a stall counts however rare it is.
func (m *loopMeter) finish() (outcome, error) {
	for _, release := range m.releases {
		release()
	}
	t := total(m.tallies)
	steps := float64(t.steps)
	return outcome{Sample: sample{
		Rate: per(steps, m.elapsed.Seconds()), CPU: per(float64(m.cpu), steps),
		P50: median(t.latencies), P99: p99(t.latencies), P999: p999(t.latencies),
	}}, nil
}

func total(tallies []tally) (sum tally) {
	for _, t := range tallies {
		sum.steps += t.steps
		sum.latencies = append(sum.latencies, t.latencies...)
	}
	return sum
}

// strideFor says one in how many steps can be timed for half a percent of the
// run. It is odd, so as not to keep step with anything that a transport does
// every 2^n messages.
func strideFor(step, clock time.Duration) int { return int(200*2*clock/step) | 1 }

func clockCost() time.Duration {
	const reads = 100
	best := time.Duration(math.MaxInt64)
	for range 5 {
		start := time.Now()
		var took time.Duration
		for range reads {
			took = time.Since(start)
		}
		best = min(best, took/reads)
	}
	return best
}

// cpuOf returns the processor time that some processes have used so far.
func cpuOf(pids ...int) (sum time.Duration, err error) {
	for _, pid := range pids {
		used, err := cpuTime(pid)
		if err != nil {
			return 0, err
		}
		sum += used
	}
	return sum, nil
}

// runLoops adds to each loop's tally, and returns how long they took.
func runLoops(loops []loop, d time.Duration, stride int, tallies []tally) (time.Duration, error) {
	errs := make([]error, len(loops))
	var others sync.WaitGroup
	start := time.Now()
	for i := 1; i < len(loops); i++ {
		others.Go(func() { errs[i] = loops[i].run(start, d, stride, &tallies[i]) })
	}
	errs[0] = loops[0].run(start, d, stride, &tallies[0])
	others.Wait()
	return time.Since(start), cmp.Or(errs...)
}

// run times the last step of each stride, and stops after the first that ends
// d or more from the start. A timer would be late while a goroutine spins, and
// would wake another thread.
func (l loop) run(start time.Time, d time.Duration, stride int, t *tally) error {
	if l.begin != nil {
		if err := l.begin(); err != nil {
			return err
		}
	}
	if l.due != nil {
		start, stride = l.due(), 1 // so that the number of steps is exact
	}
	var steps int
	for began, done := time.Duration(0), false; !done; steps += stride {
		for left := stride; left > 0; left-- {
			if l.wait != nil {
				if err := l.wait(); err != nil {
					return err
				}
			}
			if left == 1 {
				began = time.Since(start) // one clock, where time.Now reads two
			}
			if err := l.step(); err != nil {
				return err
			}
		}
		ended := time.Since(start)
		if done = ended >= d; l.due != nil {
			began = l.due().Sub(start)
			done = began >= d // the steps that a stall held back count too
		}
		if !l.untimed {
			t.latencies = append(t.latencies, float64(ended-began))
		}
	}
	t.steps += steps
	if l.finish != nil {
		return l.finish(steps)
	}
	return nil
}

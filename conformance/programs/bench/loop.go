package main

import (
	"errors"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A loop is one client's work.
type loop struct {
	wait    func() error          // if set, precedes each step and is no part of its latency
	step    func() error          // one operation
	finish  func(steps int) error // if set, confirms the steps; the clock is still running
	untimed bool                  // a step has no latency worth knowing
}

// warmUpShare is a run's length divided by that of its warm-up.
const warmUpShare = 4

// A stopFlag has cache lines to itself, so that looking at it costs nothing.
type stopFlag struct {
	_ [linePair]byte
	atomic.Bool
	_ [linePair]byte
}

// A tally is what loops got done.
type tally struct {
	steps     int
	latencies []float64
	elapsed   time.Duration
}

// measureLoops warms the loops up, and then runs them together for d.
func measureLoops(loops []loop, d time.Duration, serverPID int) (sample, error) {
	// Under emulation, the first step alone can outlast the warm-up.
	if _, err := runLoops(loops, 0, 0, 0); err != nil {
		return sample{}, err
	}
	warm, err := runLoops(loops, d/warmUpShare, 0, 0)
	if err != nil {
		return sample{}, err
	}
	stepTime := warm.elapsed * time.Duration(len(loops)) / time.Duration(warm.steps)
	stride, room := 0, 0
	if !loops[0].untimed {
		stride = strideFor(stepTime, clockCost())
		room = 2 * int(d/stepTime) / stride
	}

	before, err := cpuOfBoth(serverPID)
	if err != nil {
		return sample{}, err
	}
	t, err := runLoops(loops, d, stride, room)
	if err != nil {
		return sample{}, err
	}
	after, err := cpuOfBoth(serverPID)
	steps := float64(t.steps)
	return sample{Rate: steps / t.elapsed.Seconds(), P99: p99(t.latencies), CPU: float64(after-before) / steps}, err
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

func cpuOfBoth(serverPID int) (time.Duration, error) {
	client, clientErr := cpuTime(os.Getpid())
	server, serverErr := cpuTime(serverPID)
	return client + server, errors.Join(clientErr, serverErr)
}

// runLoops times one step in stride, or none if that is 0. Each loop starts with
// room for that many latencies.
func runLoops(loops []loop, d time.Duration, stride, room int) (tally, error) {
	tallies, errs := make([]tally, len(loops)), make([]error, len(loops))
	for i := range tallies {
		tallies[i].latencies = make([]float64, 0, room)
	}
	var stop stopFlag
	var running sync.WaitGroup
	start := time.Now()
	defer time.AfterFunc(d, func() { stop.Store(true) }).Stop()
	for i, l := range loops {
		running.Go(func() { errs[i] = l.run(&stop, stride, &tallies[i]) })
	}
	running.Wait()
	total := tally{elapsed: time.Since(start)}
	for i, t := range tallies {
		if errs[i] != nil {
			return total, errs[i]
		}
		total.steps += t.steps
		total.latencies = append(total.latencies, t.latencies...)
	}
	return total, nil
}

// run takes at least one step.
func (l loop) run(stop *stopFlag, stride int, t *tally) (err error) {
	steps, nextTimed, epoch := 0, stride-1, time.Now()
	for ; steps == 0 || !stop.Load(); steps++ {
		if l.wait != nil {
			if err := l.wait(); err != nil {
				return err
			}
		}
		if steps != nextTimed {
			err = l.step()
		} else {
			start := time.Since(epoch) // one clock, where time.Now reads two
			err = l.step()
			t.latencies = append(t.latencies, float64(time.Since(epoch)-start))
			nextTimed += stride
		}
		if err != nil {
			return err
		}
	}
	t.steps = steps
	if l.finish != nil {
		return l.finish(steps)
	}
	return nil
}

package main

import (
	"context"
	"errors"
	"time"
)

// A busyHost is a session beside processes that never sleep. They run only in
// its turns, and so it can tell how much processor the program left them.
type busyHost struct {
	session
	neighbours   []*worker
	elapsed, cpu time.Duration
}

// beside returns the program with n busy processes on the same processors.
func (p program) beside(n int) program {
	start := p.start
	p.start = func(ctx context.Context, t trial) (session, error) {
		s, err := start(ctx, t)
		if err != nil {
			return nil, err
		}
		b := &busyHost{session: s}
		for range n {
			if err := b.addNeighbour(ctx, t); err != nil {
				_, finishErr := b.finish()
				return nil, errors.Join(err, finishErr)
			}
		}
		return b, nil
	}
	return p
}

func (b *busyHost) addNeighbour(ctx context.Context, t trial) error {
	t.Pin, t.Profile = together, ""
	w, err := startWorker(ctx, neighbourRole, job{trial: t}, func() {})
	if err != nil {
		return err
	}
	b.neighbours = append(b.neighbours, w)
	if _, err := answerOf[ready](w); err != nil {
		return err
	}
	return suspend(w.process)
}

func (b *busyHost) takeTurn() error {
	var pids []int
	for _, w := range b.neighbours {
		pids = append(pids, w.process.Pid)
	}
	before, err := cpuOf(pids...)
	start := time.Now()
	for _, w := range b.neighbours {
		err = errors.Join(err, resume(w.process))
	}
	err = errors.Join(err, b.session.takeTurn())
	for _, w := range b.neighbours {
		err = errors.Join(err, suspend(w.process))
	}
	after, afterErr := cpuOf(pids...)
	b.elapsed, b.cpu = b.elapsed+time.Since(start), b.cpu+after-before
	return errors.Join(err, afterErr)
}

func (b *busyHost) finish() (outcome, error) {
	got, err := b.session.finish()
	got.Sample.Neighbours = per(float64(b.cpu), float64(b.elapsed))
	for _, w := range b.neighbours {
		w.cues.Close()
		_ = resume(w.process) // if it has died, end says why
		err = errors.Join(err, w.end())
	}
	return got, err
}

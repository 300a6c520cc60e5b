package main

import (
	"context"
	"errors"
	"time"
)

// neighbours are processes that never sleep. They last for a whole round, so
// that the kernel has spread them over the processors before the turns begin.
type neighbours []*worker

// startNeighbours returns those that did start, even after a failure.
func startNeighbours(ctx context.Context, n int, t trial) (started neighbours, err error) {
	t.Pin, t.Profile = together, ""
	for range n {
		w, err := startWorker(ctx, neighbourRole, job{trial: t}, func() {})
		if err != nil {
			return started, err
		}
		started = append(started, w)
		if _, err := answerOf[ready](w); err != nil {
			return started, err
		}
	}
	return started, nil
}

func (n neighbours) cpu() (time.Duration, error) {
	var pids []int
	for _, w := range n {
		pids = append(pids, w.process.Pid)
	}
	return cpuOf(pids...)
}

func (n neighbours) end() (err error) {
	for _, w := range n {
		w.stdin.Close()
	}
	for _, w := range n {
		err = errors.Join(err, w.end())
	}
	return err
}

// A besideNeighbours is a session that also notes how much processor its turns leave them.
type besideNeighbours struct {
	session
	neighbours   neighbours
	elapsed, cpu time.Duration
}

func (b *besideNeighbours) takeTurn() error {
	before, beforeErr := b.neighbours.cpu()
	start := time.Now()
	err := b.session.takeTurn()
	after, afterErr := b.neighbours.cpu()
	b.elapsed, b.cpu = b.elapsed+time.Since(start), b.cpu+after-before
	return errors.Join(err, beforeErr, afterErr)
}

func (b *besideNeighbours) finish() (outcome, error) {
	got, err := b.session.finish()
	got.Sample.Neighbours = per(float64(b.cpu), float64(b.elapsed))
	return got, err
}

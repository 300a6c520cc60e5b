package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"
)

// shortBacklog is that of a server that never accepts. Kernels let a few more in.
const (
	shortBacklog = 1
	mostAdmitted = 16
)

// A stallMeter takes the processor time that this process spends on dials that
// wait, from when they start. Once started, TCP's cost it next to nothing.
type stallMeter struct {
	job
	cpu time.Duration
}

func (m *stallMeter) takeTurn() error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	before, err := cpuOf(os.Getpid())
	if err != nil {
		return err
	}
	conns, errs := make([]net.Conn, m.Conns), make([]error, m.Conns)
	var dials sync.WaitGroup
	for i := range conns {
		dials.Go(func() { conns[i], errs[i] = m.Via.dialContext(ctx, m.Addresses[0]) })
	}
	time.Sleep(m.turnTime())
	after, err := cpuOf(os.Getpid())
	m.cpu += after - before
	cancel()
	dials.Wait()

	var admitted int
	for i, c := range conns {
		if errs[i] == nil {
			admitted++
			c.Close()
		} else if err == nil && !errors.Is(errs[i], context.Canceled) {
			err = fmt.Errorf("a dial failed instead of waiting: %w", errs[i])
		}
	}
	if admitted > mostAdmitted {
		return fmt.Errorf("%d dials got into a backlog of %d", admitted, shortBacklog)
	}
	return err
}

func (m *stallMeter) finish() (outcome, error) {
	return outcome{Sample: sample{CPU: float64(m.cpu) / float64(m.Conns)}}, nil
}

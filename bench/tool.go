package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"strconv"
	"time"
)

// A tool is somebody else's benchmark: a server and a client that run for a
// number of steps, not for a time.
type tool struct {
	commands func(host, port string, steps int) (server, client []string)
	env      []string
	onRDMA   bool // its server listens there, not on TCP
	parse    func(out string) (sample, error)
	steps    int // for the next run

	// The first run is short, so its CPU time is mostly that of starting up.
	firstSteps int
	firstCPU   time.Duration

	// Rows that have the same tool share its run in each round.
	lastRound int
	last      sample
}

const minSteps = 10

func (t *tool) program(name string) program {
	return undivided(name, func(ctx context.Context, tr trial) (outcome, error) {
		if tr.Round != t.lastRound {
			s, err := t.run(ctx, tr)
			if err != nil {
				return outcome{}, err
			}
			t.lastRound, t.last = tr.Round, s
		}
		return outcome{Sample: t.last}, nil
	})
}

// run repeats the tool with more steps until it lasts long enough.
func (t *tool) run(ctx context.Context, tr trial) (sample, error) {
	for {
		steps := t.steps
		s, cpu, err := t.runOnce(ctx, tr, steps)
		if err != nil {
			return sample{}, err
		}
		t.steps = max(int(s.Rate*tr.Time.Seconds()), minSteps) &^ 1 // rstream splits them in two
		if t.firstSteps == 0 {
			t.firstSteps, t.firstCPU = steps, cpu
		} else if 2*steps >= t.steps {
			// Under emulation, starting up varies by more than the steps cost.
			if steps >= 2*t.firstSteps && !isGuest() {
				s.CPU = max(float64(cpu-t.firstCPU), 0) / float64(steps-t.firstSteps)
			}
			return s, nil
		}
	}
}

func (t *tool) runOnce(ctx context.Context, tr trial, steps int) (sample, time.Duration, error) {
	port, err := freePort()
	if err != nil {
		return sample{}, 0, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	serverArgs, clientArgs := t.commands(tr.Host.String(), strconv.Itoa(port), steps)
	server := toolServer{Args: serverArgs, Env: t.env, CPUs: tr.cpusOf(serverRole), Port: port, OnRDMA: t.onRDMA}
	wait, err := server.startAt(ctx, tr.Agent, cancel)
	if err != nil {
		return sample{}, 0, err
	}
	client := command(ctx, clientArgs...)
	client.Env = append(os.Environ(), t.env...)
	out, err := outputOn(tr.cpusOf(clientRole), "client", client)
	if err != nil {
		cancel()
	}
	serverCPU, serverErr := wait()
	if err := errors.Join(err, serverErr); err != nil {
		return sample{}, 0, err
	}
	s, err := t.parse(out)
	if err == nil && (!(s.Rate > 0) || math.IsInf(s.Rate, 0)) {
		err = fmt.Errorf("%q reported no usable rate: %s", clientArgs, out)
	}
	return s, serverCPU + cpuUsed(client), err
}

func cpuUsed(cmd *exec.Cmd) time.Duration {
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

func freePort() (int, error) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()})
	if err != nil {
		return 0, err
	}
	defer ln.Close()
	return ln.Addr().(*net.TCPAddr).Port, nil
}

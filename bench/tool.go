package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// A tool is somebody else's benchmark: a server and a client that run for a
// number of steps, not for a time.
type tool struct {
	commands  func(host, port string, steps int) (server, client []string)
	env       []string
	listening listenCheck
	parse     func(out string) (sample, error)
	steps     int // for the next run

	// The first run is short, so its CPU time is mostly that of starting up.
	firstSteps int
	firstCPU   time.Duration
}

// A listenCheck reports whether a process listens on a port.
type listenCheck func(ctx context.Context, pid, port int) (bool, error)

const minSteps = 10

func (t *tool) program(name string) program { return undivided(name, t.run) }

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
			if steps >= 2*t.firstSteps {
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
	server, client := command(ctx, serverArgs...), command(ctx, clientArgs...)
	server.Env = append(os.Environ(), t.env...)
	client.Env = server.Env
	var printed bytes.Buffer
	server.Stdout, server.Stderr = &printed, &printed
	if err := startOn(tr.cpusOf(serverRole), server); err != nil {
		return sample{}, 0, err
	}
	ended := make(chan error)
	go func() {
		err := explain("server", server.Wait(), printed.Bytes())
		if err != nil {
			cancel()
		}
		ended <- err
	}()

	var out string
	if err = awaitServer(ctx, t.listening, server.Process.Pid, port); err == nil {
		out, err = outputOn(tr.cpusOf(clientRole), "client", client)
	}
	if err != nil {
		cancel()
	}
	if err := errors.Join(err, <-ended); err != nil {
		return sample{}, 0, err
	}
	s, err := t.parse(out)
	if err == nil && (!(s.Rate > 0) || math.IsInf(s.Rate, 0)) {
		err = fmt.Errorf("%q reported no usable rate: %s", clientArgs, out)
	}
	return s, cpuUsed(server) + cpuUsed(client), err
}

func cpuUsed(cmd *exec.Cmd) time.Duration {
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

// awaitServer asks the kernel, because some servers accept only one connection.
func awaitServer(ctx context.Context, listening listenCheck, pid, port int) error {
	for {
		select {
		case <-ctx.Done():
			return errors.New("the server never listened")
		case <-time.After(10 * time.Millisecond):
		}
		if ok, err := listening(ctx, pid, port); ok || err != nil {
			return err
		}
	}
}

func freePort() (int, error) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()})
	if err != nil {
		return 0, err
	}
	defer ln.Close()
	return ln.Addr().(*net.TCPAddr).Port, nil
}

func listensOnTCP(_ context.Context, _, port int) (bool, error) {
	table, err := os.ReadFile("/proc/net/tcp")
	return bytes.Contains(table, fmt.Appendf(nil, ":%04X 00000000:0000 0A ", port)), err
}

func listensOnRDMA(ctx context.Context, pid, _ int) (bool, error) {
	out, err := output("rdma", command(ctx, "rdma", "resource", "show", "cm_id"))
	for line := range strings.Lines(out) {
		if strings.Contains(line, " LISTEN ") && strings.Contains(line, fmt.Sprintf(" pid %d ", pid)) {
			return true, nil
		}
	}
	return false, err
}

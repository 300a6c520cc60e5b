package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

// A toolServer is the server of one run of a tool. It exits when its client is done.
type toolServer struct {
	Args, Env []string
	CPUs      []int
	Port      int
	OnRDMA    bool
}

// A serverWait waits for a server to exit, and returns its CPU time, or 0 if that is unknown.
type serverWait func() (time.Duration, error)

// startAt has an agent start the server, if there is one.
func (s toolServer) startAt(ctx context.Context, a agent, failed func()) (serverWait, error) {
	if !a.IsValid() {
		return s.start(ctx, failed)
	}
	remote, err := a.start(ctx, agentRequest{Tool: &s}, failed)
	return func() (time.Duration, error) { return 0, remote.end() }, err
}

// start returns once the server listens. It calls failed, which must cancel ctx, if the server ends badly.
func (s toolServer) start(ctx context.Context, failed func()) (serverWait, error) {
	server := command(ctx, s.Args...)
	server.Env = append(os.Environ(), s.Env...)
	var printed bytes.Buffer
	server.Stdout, server.Stderr = &printed, &printed
	if err := startOn(s.CPUs, server); err != nil {
		return nil, err
	}
	ended := make(chan error)
	go func() {
		err := explain("server", server.Wait(), printed.Bytes())
		if err != nil {
			failed()
		}
		ended <- err
	}()
	listening := listensOnTCP
	if s.OnRDMA {
		listening = listensOnRDMA
	}
	if err := awaitServer(ctx, listening, server.Process.Pid, s.Port); err != nil {
		failed()
		return nil, errors.Join(err, <-ended)
	}
	return func() (time.Duration, error) {
		err := <-ended
		return cpuUsed(server), err
	}, nil
}

// A listenCheck reports whether a process listens on a port.
type listenCheck func(ctx context.Context, pid, port int) (bool, error)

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

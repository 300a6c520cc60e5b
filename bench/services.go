package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
)

// The unedited servers, as conformance/clusters/build names them.
const (
	natsServer = "nats-server"
	etcdServer = "etcd"
)

// serviceRows run an unedited server and its own client library, both built by
// "sdpctl go build", on shm and on TCP.
func serviceRows() []row {
	both := func(name, title string, w workload) row {
		return row{
			name: name, title: title, metric: perSecond, size: w.Size, needsSdpctl: true, server: w.server(),
			schedule: serviceSchedule, pin: together, ours: w.over(viaPatchedShm), baselines: []program{w.over(viaPatchedTCP)},
		}
	}
	return []row{
		both("nats-request", "NATS request and reply, 128 B, 1 client", workload{Kind: natsRequests, Size: 128, Conns: 1}),
		both("nats-publish", "NATS flood of 128 B to one subscriber", workload{Kind: natsPublishes, Size: 128, Conns: 1}),
		both("etcd-get", "etcd Get of 256 B, 1 client", workload{Kind: etcdGets, Size: 256, Conns: 1}),
		both("etcd-put", "etcd Put of 256 B, no fsync, 16 clients", workload{Kind: etcdPuts, Size: 256, Conns: 16}),
	}
}

func serversOf(rows []row) (servers []string) {
	for _, r := range rows {
		if r.server != "" && !slices.Contains(servers, r.server) {
			servers = append(servers, r.server)
		}
	}
	return servers
}

// server returns the unedited program that serves the workload, or "" if this one does.
func (w workload) server() string {
	switch w.Kind {
	case natsRequests, natsPublishes:
		return natsServer
	case etcdGets, etcdPuts:
		return etcdServer
	}
	return ""
}

// A service is a running copy of such a server.
type service struct {
	cmd     *exec.Cmd
	address netip.AddrPort
	folder  string // for its data
	ended   chan error
}

// startService returns once the server listens. It calls failed if the server ends by itself.
func startService(ctx context.Context, j job, failed func()) (*service, error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	s := &service{address: netip.AddrPortFrom(j.Host, uint16(port)), ended: make(chan error, 1)}
	if s.folder, err = os.MkdirTemp("", "sdpnet-bench"); err != nil {
		return nil, err
	}
	s.cmd = command(ctx, append([]string{filepath.Join(j.Build.Patched, j.server())}, s.arguments(j.server())...)...)
	var printed bytes.Buffer
	s.cmd.Dir, s.cmd.Env, s.cmd.Stdout, s.cmd.Stderr = s.folder, j.Via.environment(), &printed, &printed
	if err := startOn(j.cpusOf(serverRole), s.cmd); err != nil {
		return nil, errors.Join(err, os.RemoveAll(s.folder))
	}
	go func() {
		err := s.cmd.Wait()
		if s.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
			s.ended <- nil
			return
		}
		failed()
		s.ended <- explain(j.server(), errors.Join(errors.New("it ended by itself"), err), printed.Bytes())
	}()
	// A listener opens TCP last, so shm is there by then.
	if err := awaitServer(ctx, listensOnTCP, s.cmd.Process.Pid, port); err != nil {
		return nil, errors.Join(err, s.end())
	}
	return s, nil
}

func (s *service) arguments(server string) []string {
	if server == natsServer {
		return []string{"--addr", s.address.Addr().String(), "--port", fmt.Sprint(s.address.Port())}
	}
	url := "http://" + s.address.String()
	return []string{
		"--listen-client-urls", url, "--advertise-client-urls", url, "--listen-peer-urls", "http://" + netip.AddrPortFrom(s.address.Addr(), 0).String(),
		"--log-level", "error",
		"--unsafe-no-fsync", // or the row would measure the disk
	}
}

// end kills the server, which has nothing worth saving.
func (s *service) end() error {
	_ = s.cmd.Process.Kill() // if it has ended already, the channel says why
	return errors.Join(<-s.ended, os.RemoveAll(s.folder))
}

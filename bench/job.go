package main

import (
	"context"
	"encoding/json"
	"errors"
	"path/filepath"
)

// A job holds the instructions for the processes of one program in one round.
type job struct {
	workload
	trial
	Via    path
	cgroup cgroup

	serverInfo // for the client
}

// A serverInfo is the first line of a client's input. Until it has that, a client starts up beside its server.
type serverInfo struct {
	Addresses []string
	ServerPID int // 0 if the server is in another guest
}

// over returns the program that runs w between copies of this one.
func (w workload) over(via path) program {
	return program{name: string(via), start: func(ctx context.Context, t trial) (session, error) {
		return job{workload: w, trial: t, Via: via}.start(ctx)
	}}
}

// environment returns that of the job's processes.
func (j job) environment() []string {
	if j.Parked {
		return append(j.Via.environment(), "SDP_SPIN=0")
	}
	return j.Via.environment()
}

// plainDials returns two programs that share their processes, for the client
// takes turns between them dial by dial.
func plainDials() (sdpDial, netDial program) {
	netDial = program{name: "net.Dial"}
	sdpDial = workload{Kind: dialsInTurn}.over(viaTCP).renamed("sdp.Dial")
	sdpDial.paired = netDial.name
	return sdpDial, netDial
}

// A processSet is the processes that do a job.
type processSet struct {
	server  *worker
	service *service      // in place of the server
	remote  *remoteServer // likewise
	clients []*worker     // the first is the one that is measured
	spins   bool          // the server never sleeps, so it is stopped between turns
	cgroup  cgroup
	cancel  context.CancelFunc
}

// start starts new processes, so that no round inherits the heap, pages or adaptive
// state of another.
func (j job) start(ctx context.Context) (session, error) {
	if j.Via.patched() {
		if j.Build.Patched == "" {
			return nil, errUnavailable
		}
		j.Build.Bench = filepath.Join(j.Build.Patched, patchedBench)
	}
	c := &processSet{spins: j.Via == viaRing}
	ctx, c.cancel = context.WithCancel(ctx)
	if err := c.startAll(ctx, j); err != nil {
		return nil, errors.Join(err, c.stopAll())
	}
	return c, nil
}

func (c *processSet) startAll(ctx context.Context, j job) (err error) {
	if j.Quota > 0 {
		if c.cgroup, err = newCgroup(j.Quota); err != nil {
			return err
		}
		j.cgroup = c.cgroup
	}
	// One failure ends them all, since a client that spins would never notice.
	if j.ServerPID, j.Addresses, err = c.startServer(ctx, j); err != nil {
		return err
	}
	jobs := []job{j}
	if load := j; j.Load != "" {
		load.Kind, load.Profile = j.Load, ""
		jobs = append(jobs, load)
	}
	for _, j := range jobs {
		client, err := startWorker(ctx, clientRole, j, c.cancel)
		if err != nil {
			return err
		}
		c.clients = append(c.clients, client)
	}
	if c.server != nil {
		if j.Addresses, err = answerOf[[]string](c.server); err != nil {
			return err
		}
	}
	for _, client := range c.clients {
		if err := json.NewEncoder(client.stdin).Encode(j.serverInfo); err != nil {
			return err
		}
	}
	return c.awaitClients()
}

// startServer does not wait for a worker, whose addresses are its first answer.
func (c *processSet) startServer(ctx context.Context, j job) (pid int, addresses []string, err error) {
	if j.server() != "" {
		if c.service, err = startService(ctx, j, c.cancel); err != nil {
			return 0, nil, err
		}
		return c.service.cmd.Process.Pid, []string{c.service.address.String()}, nil
	}
	if j.Agent.IsValid() {
		if c.remote, err = j.Agent.start(ctx, agentRequest{Job: &j}, c.cancel); err != nil {
			return 0, nil, err
		}
		return 0, c.remote.addresses, nil
	}
	if c.server, err = startWorker(ctx, serverRole, j, c.cancel); err != nil {
		return 0, nil, err
	}
	return c.server.process.Pid, nil, nil
}

func (c *processSet) awaitClients() error {
	for _, client := range c.clients {
		if _, err := answerOf[ready](client); err != nil {
			return err
		}
	}
	if c.spins {
		return suspend(c.server.process)
	}
	return nil
}

func (c *processSet) takeTurn() error {
	if c.spins {
		if err := resume(c.server.process); err != nil {
			return err
		}
	}
	for _, client := range c.clients {
		if err := client.startTurn(); err != nil {
			return err
		}
	}
	return c.awaitClients()
}

func (c *processSet) finish() (outcome, error) {
	c.clients[0].stdin.Close()
	got, err := answerOf[outcome](c.clients[0])
	return got, errors.Join(err, c.stopAll())
}

func (c *processSet) stopAll() (err error) {
	defer c.cancel()
	for _, client := range c.clients {
		err = errors.Join(err, client.end())
	}
	if c.server != nil {
		if c.spins {
			_ = resume(c.server.process) // if it has died, end says why
		}
		err = errors.Join(err, c.server.end())
	}
	if c.remote != nil {
		err = errors.Join(err, c.remote.end())
	}
	if c.service != nil {
		err = errors.Join(err, c.service.end())
	}
	return errors.Join(err, c.cgroup.Remove())
}

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp"
)

const qualifyHelp = `Usage: sdpctl qualify --listen HOST:PORT [FLAG]...   on one host
       sdpctl qualify HOST:PORT [FLAG]...            on the other

Tests RDMA between two hosts: connections made and closed, singly and in bursts;
that nothing leaked; checked traffic both ways in many sizes; and the benchmark
beside TCP. A connection that gets TCP, or moves there, fails the test.

  sdpctl qualify --listen 192.0.2.1:7471
  sdpctl qualify 192.0.2.1:7471

The client prints one report on both hosts, and saves it in a file to attach to
a bug. It does so after a failure too. Run both ends as your program runs: the
same user, limits, container and SDP_ variables.

The server runs until interrupted. It tells anyone who can reach it its host's
versions, devices and addresses. Use it with one client at a time.

Exit status: 0 if every part passed; 1 if not.
`

// A qualifier is the client. Tests give it another transport, and less to do.
type qualifier struct {
	address   string
	transport sdp.Transport
	duration  time.Duration // of the churn, of the traffic and of each measurement
	timeout   time.Duration // of each wait for the server
	burst     int
	sizes     []int
	progress  *progress

	report  qualifyReport
	local   net.Addr // from which the server was last reached
	settled hosts    // before the churn

	serverLacksTCP bool // it has answered only over the transport
}

// hosts has a snapshot of each end. The server's is nil if it has never answered.
type hosts struct {
	Client *snapshot `json:"client"`
	Server *snapshot `json:"server"`
}

// each calls visit for each end that is known, with its snapshots here and in earlier.
func (h hosts) each(earlier hosts, visit func(name string, now, before *snapshot)) {
	visit("client", h.Client, earlier.Client)
	if h.Server != nil && earlier.Server != nil {
		visit("server", h.Server, earlier.Server)
	}
}

func defineQualify(flags *flag.FlagSet) action {
	duration := durationFlag{5 * time.Second, maxDuration}
	flags.Var(&duration, "duration", "run the churn, the traffic and each measurement for this `TIME`, at most 60s")
	name := flags.String("report", "", "save the report in this `FILE`, not in a new one named after the time")

	return serverOrClient(flags, serveQualify, func(out *output, address string) error {
		// The file comes first, so that a bad name costs no run.
		file, err := createReport(*name, out.json)
		if err != nil {
			return err
		}
		ctx, stop := untilInterrupted()
		defer stop()
		context.AfterFunc(ctx, stop) // a second interrupt does not wait for the report
		q := qualifier{
			address: address, transport: sdp.RDMA, duration: duration.value, timeout: grace,
			burst: burstSize, sizes: trafficSizes(), progress: newProgress(out.stderr),
		}
		r := q.run(ctx)

		saved := output{stdout: file, json: out.json}
		_ = saved.finish(r, true)
		saveErr := errors.Join(saved.err, file.Close())
		err = out.finish(r, r.OK)
		if saveErr != nil {
			return saveErr
		}
		fmt.Fprintln(out.stderr, "The report is in", file.Name())
		return err
	})
}

func createReport(name string, json bool) (*os.File, error) {
	if name != "" {
		return os.Create(name)
	}
	extension := ".txt"
	if json {
		extension = ".json"
	}
	return os.OpenFile(time.Now().Format("sdpctl-qualify-20060102-150405")+extension, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
}

// run does each part in turn. One that fails stops the rest only if they could show nothing more.
func (q *qualifier) run(ctx context.Context) qualifyReport {
	defer q.progress.clear()
	r := &q.report
	*r = qualifyReport{OK: true, Address: q.address, Transport: q.transport, Start: time.Now().UTC().Truncate(time.Second)}
	q.progress.begin("doctor", 0)
	r.Client = &snapshot{hostFacts: gatherFacts()}
	stopped := q.look()
	first := r.hosts

	for i, part := range []struct {
		name string
		run  func(context.Context) (string, error)
	}{
		{"connect", q.connect}, {"churn", q.churn}, {"leaks", q.leaks}, {"traffic", q.traffic}, {"benchmark", q.benchmark},
	} {
		result := check{Status: statusSkip}
		if stopped == nil {
			q.progress.begin(part.name, 0)
			result, stopped = q.judge(ctx, part.run)
		} else if i == 0 {
			result = fail(explain(stopped))
		}
		if i == 0 && !result.passed() {
			stopped = errReported
		}
		result.Name = part.name
		r.Parts, r.OK = append(r.Parts, result), r.OK && result.passed()
	}
	r.each(first, func(_ string, now, before *snapshot) { now.Counters = now.Counters.since(before.Counters) })
	return *r
}

// judge runs a part, and fails it also if either end counted a move meanwhile. A connection
// that moves to TCP and back shows no other sign of it. The error is a reason to stop.
func (q *qualifier) judge(ctx context.Context, part func(context.Context) (string, error)) (check, error) {
	before := q.report.hosts
	detail, err := part(ctx)
	stop := q.look()
	if ctx.Err() != nil {
		stop = errors.New("interrupted")
	}
	var problems []string
	if err != nil {
		problems = append(problems, explain(err))
	}
	q.report.each(before, func(name string, now, before *snapshot) {
		grown := now.Counters.since(before.Counters)
		if moves := grown.group("moves"); moves != "" {
			problems = append(problems, fmt.Sprintf("connections moved between rdma and TCP at the %s (%s)", name, moves))
		}
		for _, group := range []string{"fallbacks", "failed_proofs"} {
			if reasons := grown.group(group); reasons != "" && err != nil {
				problems = append(problems, fmt.Sprintf("the %s's %s: %s", name, strings.ReplaceAll(group, "_", " "), reasons))
			}
		}
	})
	if stop != nil {
		problems = appendNew(problems, explain(stop))
	}
	if problems != nil {
		return fail(strings.Join(problems, "; ")), stop
	}
	return pass(detail), nil
}

// allowsTCP reports whether the operator lets programs use TCP. Software iWARP works only without.
func allowsTCP() bool {
	env, _ := settings.Read() // settingsErr has reported the error
	return env.Transports.Has(settings.TCP)
}

// look puts new snapshots in the report. If the server does not answer, its last one stays.
func (q *qualifier) look() error {
	server, err := q.askServer()
	if err == nil {
		q.report.Server = &server
	}
	client := thisHost.snapshot(q.report.Client.hostFacts, q.local)
	q.report.Client = &client
	switch {
	case errors.Is(err, errRefused), errors.Is(err, errNotBench):
		return errors.New("the server is not sdpctl qualify --listen")
	case err != nil:
		return fmt.Errorf("no report from the server: %s", explain(err))
	}
	return nil
}

// askServer goes over TCP if it may, so that the report has both hosts when RDMA fails.
func (q *qualifier) askServer() (snapshot, error) {
	if !allowsTCP() || q.serverLacksTCP {
		return q.askServerOver(q.transport)
	}
	server, err := q.askServerOver(sdp.TCP)
	if err != nil && q.report.Server == nil {
		if server, second := q.askServerOver(q.transport); second == nil {
			q.serverLacksTCP = true
			return server, nil
		}
	}
	return server, err
}

func (q *qualifier) askServerOver(over sdp.Transport) (snapshot, error) {
	c, err := dial(q.address, q.timeout, over)
	if err != nil {
		return snapshot{}, err
	}
	defer c.Close()
	q.local = c.LocalAddr()
	if err := sendRequest(c, request{modeSnapshot, 1, 0}, q.timeout); err != nil {
		return snapshot{}, err
	}
	return readSnapshot(c)
}

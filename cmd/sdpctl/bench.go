package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

const benchHelp = `Usage: sdpctl bench --listen HOST:PORT [FLAG]...   the server
       sdpctl bench HOST:PORT [FLAG]...            the client

Over each transport in turn, the client times round trips and then a stream to
the server, on one connection. Progress goes to standard error.

  sdpctl bench --listen 192.0.2.1:7471
  sdpctl bench 192.0.2.1:7471 --transports rdma,tcp --duration 5s

The server runs until interrupted, and serves anyone who can reach it, up to 16
at once. Give it the address of the RDMA interface: RDMA can't use loopback.
Of the flags, it takes only --listen, --transports and --json.

Exit status: 0 if something was measured and nothing broke off; 1 if not, or if
a transport that --transports names can't be had.
`

type benchOptions struct {
	transports transportsFlag
	duration   durationFlag
	size       sizeFlag
	writeSize  sizeFlag
	timeout    *time.Duration
}

type benchReport struct {
	OK        bool          `json:"ok"`
	Address   string        `json:"address"`
	Duration  time.Duration `json:"duration_ns"`
	Size      int           `json:"size_bytes"`
	WriteSize int           `json:"write_size_bytes"`
	Results   []benchResult `json:"transports"`
}

type benchResult struct {
	Transport  sdp.Transport `json:"transport"`
	OK         bool          `json:"ok"`
	Latency    latency       `json:"latency,omitzero"`
	Throughput throughput    `json:"throughput,omitzero"`
	Error      string        `json:"error,omitempty"`

	unavailable bool // the first dial failed
}

func defineBench(flags *flag.FlagSet) action {
	o := benchOptions{duration: durationFlag{2 * time.Second, maxDuration}, size: 64, writeSize: 64 << 10, timeout: timeoutFlag(flags)}
	flags.Var(&o.transports, "transports", "use only this `LIST` of shm, rdma, rsocket and tcp")
	flags.Var(&o.duration, "duration", "run each measurement for this `TIME`, at most 60s")
	flags.Var(&o.size, "size", "the `SIZE` of a round trip's message, at most 1MiB")
	flags.Var(&o.writeSize, "write-size", "the `SIZE` of the stream's writes, at most 1MiB")

	server := func(ctx context.Context, out *output, address string) error {
		return listenAndServe(ctx, out, address, sdp.ListenConfig{Transports: o.transports, MaxConns: maxClients, Backlog: maxClients},
			func(*sdp.Listener) answerFunc { return benchModes.answer })
	}
	client := func(out *output, address string) error {
		r := o.measureAll(context.Background(), address, newProgress(out.stderr))
		return out.finish(r, r.OK)
	}
	return serverOrClient(flags, server, client, "transports")
}

// serverOrClient declares --listen, and returns an action that runs the server until it is
// interrupted if that flag is given, and otherwise the client. The server takes only serverFlags.
func serverOrClient(flags *flag.FlagSet, server func(context.Context, *output, string) error, client func(*output, string) error, serverFlags ...string) action {
	listen := flags.String("listen", "", "be the server, at this `HOST:PORT`")
	return func(out *output, args []string) error {
		var given []string
		flags.Visit(func(f *flag.Flag) { given = append(given, f.Name) })
		if err := settingsErr(); err != nil {
			return err
		}
		if !slices.Contains(given, "listen") {
			if len(args) == 0 {
				return usagef("give the server's HOST:PORT, or be the server with --listen HOST:PORT")
			}
			address, err := peerArgument(args)
			if err != nil {
				return err
			}
			return client(out, address)
		}
		for _, name := range given {
			if name != "listen" && name != "json" && !slices.Contains(serverFlags, name) {
				return usagef("--%s is for the client, not for --listen", name)
			}
		}
		if err := checkAddress(*listen, 0); err != nil {
			return err
		}
		if err := noArguments(args); err != nil {
			return err
		}
		ctx, stop := untilInterrupted()
		defer stop()
		return server(ctx, out, *listen)
	}
}

func untilInterrupted() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
}

func (o benchOptions) measureAll(ctx context.Context, address string, p *progress) benchReport {
	r := benchReport{Address: address, Duration: o.duration.value, Size: int(o.size), WriteSize: int(o.writeSize)}
	transports, named := []sdp.Transport(o.transports), len(o.transports) > 0
	if !named {
		transports = allTransports
	}
	measured, broken := false, false
	for _, t := range transports {
		result := o.measure(ctx, address, t, p)
		r.Results = append(r.Results, result)
		measured = measured || result.OK
		broken = broken || !result.OK && (named || !result.unavailable)
	}
	p.clear()
	r.OK = measured && !broken
	return r
}

func (r benchReport) printText(out *output) {
	var tcp benchResult
	if i := slices.IndexFunc(r.Results, func(b benchResult) bool { return b.OK && b.Transport == sdp.TCP }); i >= 0 {
		tcp = r.Results[i]
	}
	times := func(n, base float64) string {
		if base == 0 {
			return "-"
		}
		return fmt.Sprintf("%.2fx", n/base)
	}
	rows := [][]string{{"TRANSPORT", "P50", "P90", "P99", "P99.9", "MAX", "P50/TCP", "STREAM", "STREAM/TCP"}}
	var failures [][]string
	for _, b := range r.Results {
		if !b.OK {
			failures = append(failures, []string{b.Transport.String(), "not measured: " + b.Error})
			continue
		}
		l, rate := b.Latency, b.Throughput.BytesPerSecond
		rows = append(rows, []string{
			b.Transport.String(), formatTime(l.P50), formatTime(l.P90), formatTime(l.P99), formatTime(l.P999), formatTime(l.Max),
			times(float64(l.P50), float64(tcp.Latency.P50)), formatRate(rate), times(rate, tcp.Throughput.BytesPerSecond),
		})
	}
	if len(rows) > 1 {
		out.printf("Round trips of %s, then a stream of %s writes, for %v each:\n\n", formatSize(uint64(r.Size)), formatSize(uint64(r.WriteSize)), r.Duration)
		out.table(rows)
		if len(failures) > 0 {
			out.printf("\n")
		}
	}
	out.table(failures)
}

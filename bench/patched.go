package main

import (
	"context"
	"errors"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
)

// patchedRows hold this program, as "sdpctl go build" makes it and calling package
// net, against its plain build: on shm against package sdp, and on TCP against package net.
func patchedRows() []row {
	var rows []row
	add := func(name, title string, m metric, w workload) {
		plan := w.schedule()
		plan.name, plan.rounds = plan.name+", sdpctl go", patchedRounds
		against := func(name string, via, baseline path, target float64) row {
			return row{
				name: name, title: title, metric: m, size: w.Size, needsSdpctl: true, target: target,
				schedule: plan, pin: w.pinning(), ours: w.over(via), baselines: []program{w.over(baseline)},
			}
		}
		rows = append(rows, against("go-shm-"+name, viaPatchedShm, viaShm, 0.95), against("go-tcp-"+name, viaPatchedTCP, viaTCP, 0.97))
	}
	add("rtt", "64 B round trips", perSecond, smallTrips)
	add("stream", "64 KiB writes, one way", bytesPerSecond, largeWrites)
	add("grpc", "gRPC unary calls, 1 client", perSecond, workload{Kind: grpcCalls, Conns: 1})
	return rows
}

// patched builds this program, and the servers named, with "sdpctl go build".
func (b builder) patched(ctx context.Context, servers []string) (folder string, err error) {
	root, err := moduleRoot(ctx)
	if err != nil {
		return "", err
	}
	folder = filepath.Join(b.scratch, "patched")
	script := filepath.Join(root, "conformance", "clusters", "build")
	if _, err := output(script, command(ctx, slices.Concat([]string{script, folder, "sdpctl"}, servers)...)); err != nil {
		return "", err
	}
	compile := command(ctx, filepath.Join(folder, "sdpctl"), "go", "build", "-o", filepath.Join(folder, patchedBench), ".")
	compile.Dir = filepath.Join(root, "bench")
	_, err = output("sdpctl go build", compile)
	return folder, err
}

// patchedBench is this program's name in that folder.
const patchedBench = "bench"

// checkPatched fails in a plain build, whose TCP would pass for that of a patched one.
func checkPatched() error {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, s := range info.Settings {
			if s.Key == "-tags" && slices.Contains(strings.Split(s.Value, ","), "sdpctl") {
				return nil
			}
		}
	}
	return errors.New("this executable was not built by sdpctl go")
}

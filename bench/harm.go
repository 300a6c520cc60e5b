package main

import (
	"fmt"
	"slices"
	"time"
)

// These rows ask whether a program, or its host, is worse off with shared memory than with TCP.
func harmRows() []row {
	return slices.Concat(busyRows(), []row{quotaRow(), backlogRow()}, bystanderRows())
}

// noWorseThanTCP returns a row that is evaluated by m and by its p99.
func noWorseThanTCP(name, title string, m metric, w workload, plan schedule) row {
	return row{
		name: name, title: title, metric: m, also: []metric{tailLatency}, size: w.Size, target: 1,
		section: harmSection, schedule: plan, pin: together, ours: w.over(viaShm), baselines: []program{w.over(viaTCP)},
	}
}

const busyNeighbours = 3

func busyRows() []row {
	var rows []row
	add := func(name, title string, m metric, w workload) {
		w.TimeWrites = true
		r := noWorseThanTCP("busy-"+name, "busy host: "+title, m, w, busySchedule)
		r.neighbours, r.also = busyNeighbours, append(r.also, neighboursShare)
		rows = append(rows, r)
	}
	sizes := []int{1, 4 * kib, 64 * kib, 512 * kib, 4 * mib}
	for _, size := range sizes {
		add(fmt.Sprint("rtt-", size), formatSize(size)+" round trips", perSecond, workload{Kind: roundTrips, Size: size, Conns: 1})
	}
	for _, size := range sizes {
		add(fmt.Sprint("stream-", size), formatSize(size)+" writes, one way", bytesPerSecond, workload{Kind: oneWay, Size: size, Conns: 1, Read: streamRead})
	}
	add("conns", "64 B round trips on 64 connections", perSecond, workload{Kind: roundTrips, Size: 64, Conns: 64})
	add("http1", "net/http, 1 KiB body, 1 client", perSecond, workload{Kind: httpGets, Size: kib, Conns: 1})
	add("http32", "net/http, 1 KiB body, 32 clients", perSecond, workload{Kind: httpGets, Size: kib, Conns: 32})
	for _, size := range []int{256 * kib, mib} {
		add(fmt.Sprint("http-", size), "net/http, "+formatSize(size)+" body, 4 clients", perSecond, workload{Kind: httpGets, Size: size, Conns: 4})
	}
	// The ticker sets this one's rate, so its median stands in.
	add("paced", "one round trip a millisecond", medianLatency, workload{Kind: pacedTrips, Size: 64, Conns: 1})
	add("grpc", "gRPC unary calls, 1 client", perSecond, workload{Kind: grpcCalls, Conns: 1})
	return rows
}

const quotaCPUs = 1.4

// In the quota row the two ends compute in turn, so the work itself needs one
// processor. Each wait is short enough to spin through, which would need two.
func quotaRow() row {
	w := workload{Kind: dialogues, Size: 64, Conns: 1, Think: 70 * time.Microsecond, Quota: quotaCPUs}
	title := fmt.Sprintf("requests of %d round trips, under a quota of %g CPUs", dialogueTrips, w.Quota)
	return noWorseThanTCP("quota", title, perSecond, w, quotaSchedule)
}

func backlogRow() row {
	r := noWorseThanTCP("backlog", "2,000 dials wait on a full backlog", cpuEach, workload{Kind: stalledDials, Conns: 2000}, backlogSchedule)
	r.also, r.target = nil, 2
	return r
}

func bystanderRows() []row {
	beside := func(name, title string, load kind) row {
		w := workload{Kind: openTrips, Size: 64, Conns: 1, Period: time.Millisecond, Load: load}
		return noWorseThanTCP("bystander-"+name, "a quick request beside "+title, medianLatency, w, bystanderSchedule)
	}
	return []row{
		beside("trips", "back-to-back round trips", roundTrips),
		beside("compute", fmt.Sprintf("a handler that computes for %s", formatTime(float64(longComputeTime))), longRequests),
	}
}

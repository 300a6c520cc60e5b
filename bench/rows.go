package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A row is one workload, with the programs that run it.
type row struct {
	name, title string
	aspect      string // set in the copies that aspects makes
	metric      metric
	also        []metric // further figures that are held against the same target
	size        int
	needsRDMA   bool   // it needs an RDMA device
	needsPair   bool   // its client and its server each have a guest with one processor
	needsSdpctl bool   // it needs the builds of "sdpctl go"
	server      string // the unedited program among them that it needs, if any
	section     section
	neighbours  int // busy processes that share its processors
	schedule    schedule
	pin         pinning

	ours      program
	baselines []program // the target is a ratio to the best of these
	rivals    []program // being ahead of each is a target of its own
	others    []program
	target    float64 // 0 for none
}

// A section is the table that a row is shown in.
type section int

const (
	mainSection section = iota
	sweepSection
	loadSection
	harmSection
)

const (
	controlName   = "control"
	fakeDeviceRow = "fake-card"
)

// programs returns all that are to run, ours first.
func (r row) programs(s settings) []program {
	all := r.peers(s)
	for i, other := range s.Against {
		all = slices.Insert(all, 1+i, r.ours.renamed(other.Commit))
	}
	if r.controlled(s) {
		all = slices.Insert(all, 1, r.ours.renamed(controlName))
	}
	return all
}

// fewControls are the rows that have a control in a full run, which has no time for more.
var fewControls = []string{"shm-rtt", "shm-stream", "shm-http32", "rdma-parked"}

func (r row) controlled(s settings) bool {
	return s.Control && (!s.FewControls || slices.Contains(fewControls, r.name))
}

// aspects returns a copy of the row for each comparison that it makes: its own first,
// then one for each further figure, and one for each rival.
func (r row) aspects() []row {
	all := []row{r}
	for _, m := range r.also {
		other := r
		if other.metric, other.aspect = m, m.String(); m == neighboursShare {
			other.target = 0 // a faster transport may fairly use its whole share
		}
		all = append(all, other)
	}
	for _, p := range r.rivals {
		other := r
		other.baselines, other.target, other.aspect = []program{p}, ahead, "against "+p.name
		all = append(all, other)
	}
	return all
}

// fullName tells a row's aspects apart.
func (r row) fullName() string { return strings.TrimSpace(r.name + " " + r.aspect) }

// skipsRound reports whether a peer skips a round. Those that no target names
// run in one round of three, where that leaves them an interval.
func (r row) skipsRound(s settings, p program, round int) bool {
	const every = 3
	return s.Rounds == 0 && r.schedule.rounds >= every*fewestRounds && round%every != 1 &&
		slices.ContainsFunc(r.others, func(other program) bool { return other.name == p.name })
}

func (r row) pinning(s settings) pinning { return cmp.Or(s.Pin, r.pin) }

// peers returns ours, and after it the different programs that it is compared with.
func (r row) peers(s settings) []program {
	all := slices.Concat([]program{r.ours}, r.baselines, r.rivals)
	if s.Peers {
		all = append(all, r.others...)
	}
	return all
}

const (
	kib = 1 << 10
	mib = 1 << 20

	// streamRead is the reader's buffer in one-way runs, whatever the size of the writes.
	streamRead = 64 * kib
)

var (
	smallTrips  = workload{Kind: roundTrips, Size: 64, Conns: 1}
	largeWrites = workload{Kind: oneWay, Size: 64 * kib, Conns: 1, Read: streamRead}
	smallWrites = workload{Kind: oneWay, Size: 64, Conns: 1, Read: streamRead}
	connecting  = workload{Kind: connects, Size: 64, Conns: 1}
)

func allRows() []row {
	return slices.Concat(
		hostRows(),
		patchedRows(),
		serviceRows(),
		sweep(viaShm, 1, 4, 16, 64, 256, kib, 4*kib, 16*kib, 64*kib, 256*kib, mib, 4*mib),
		loadRows(),
		harmRows(),
		rdmaRows(),
		sweep(viaRDMA, 1, 64, 4*kib, 256*kib, 4*mib),
	)
}

func hostRows() []row {
	againstLimit := func(name, title string, m metric, w workload, target float64) row {
		return row{
			name: name, title: title, metric: m, size: w.Size, target: target, ours: w.over(viaShm),
			schedule: plainSchedule, pin: apart,
			baselines: []program{w.over(viaRing)}, others: []program{ucx(w), w.over(viaUnix), w.over(viaTCP)},
		}
	}
	aheadOfUCX := func(r row) row {
		r.rivals, r.others = r.others[:1], r.others[1:]
		return r
	}
	againstTCP := func(name, title string, m metric, w workload, target float64) row {
		return row{
			name: name, title: title, metric: m, size: w.Size, target: target, ours: w.over(viaShm),
			schedule: w.schedule(), pin: w.pinning(),
			baselines: []program{w.over(viaTCP)}, others: []program{w.over(viaUnix)},
		}
	}
	inFewRounds := func(r row) row {
		r.schedule = roughSchedule
		return r
	}
	sdpDial, netDial := plainDials()
	ownCPU, cardAlone := fakeCardCosts()
	return []row{
		aheadOfUCX(againstLimit("shm-rtt", "64 B round trips", perSecond, smallTrips, 0.85)),
		aheadOfUCX(againstLimit("shm-stream", "64 KiB writes, one way", bytesPerSecond, largeWrites, 0.95)),
		againstLimit("shm-small", "64 B writes, one way", perSecond, smallWrites, 1),
		inFewRounds(againstTCP("shm-conns", "64 B round trips on 64 connections", perSecond, workload{Kind: roundTrips, Size: 64, Conns: 64}, 5)),
		againstTCP("shm-http1", "net/http keep-alive, 1 KiB body, 1 client", perSecond, workload{Kind: httpGets, Size: kib, Conns: 1}, 3),
		againstTCP("shm-http32", "net/http keep-alive, 1 KiB body, 32 clients", perSecond, workload{Kind: httpGets, Size: kib, Conns: 32}, 1.7),
		againstTCP("shm-connect", "connect, one round trip, close", perSecond, connecting, 1),
		againstTCP("shm-paced", "one round trip a millisecond", perCPUSecond, workload{Kind: pacedTrips, Size: 64, Conns: 1}, 0.8),
		inFewRounds(againstTCP("shm-grpc", "gRPC unary calls, 1 client", perSecond, workload{Kind: grpcCalls, Conns: 1}, 0)),
		{
			name: "dial-plain", title: "dial a plain TCP server", metric: timeEach, target: 1.1,
			schedule: plainSchedule, pin: apart, ours: sdpDial, baselines: []program{netDial},
		},
		{
			name: fakeDeviceRow, title: "our own CPU for a 64 B Write and its Read", metric: timeEach, target: 3.6,
			schedule: fakeDeviceSchedule, pin: together, ours: ownCPU, baselines: []program{cardAlone},
		},
		stormRow("storm", "p99 of round trips beside 1,000 dials and closes (model)"),
		stormRow("nogc", "that storm with the garbage collector off (model)"),
	}
}

func stormRow(name, title string) row {
	return row{
		name: fakeDeviceRow + "-" + name, title: title, metric: tailLatency, target: 2,
		schedule: stormSchedule, pin: together, ours: fakeDevice("rdma, in the storm", "BenchmarkFakeCardStorm/"+name, parseP99),
		baselines: []program{fakeDevice("rdma, quiet", "BenchmarkFakeCardStorm/quiet", parseP99)},
	}
}

// rdmaRows has those that share their runs of rstream next to each other.
func rdmaRows() []row {
	rstreams := func(w workload) []program { return []program{rstream(w, false), rstream(w, true)} }
	against := func(baselines []program, via path, name, title string, m metric, w workload, target float64, others ...program) row {
		w.Read = w.Size // as rstream reads
		return row{
			name: string(via) + "-" + name, title: title, metric: m, size: w.Size, needsRDMA: true, target: target,
			schedule: rdmaSchedule, pin: apart, ours: w.over(via), baselines: baselines, others: others,
		}
	}
	trips, streams := rstreams(smallTrips), rstreams(largeWrites)
	blockingTrips := trips[1:]
	parkedTrips := smallTrips
	parkedTrips.Parked = true
	pair := against(rstreams(smallTrips), viaRDMA, "pair", "64 B round trips between two guests with one processor each", perSecond, smallTrips, 0.9, smallTrips.over(viaTCP))
	pair.needsPair = true
	return []row{
		pair,
		against(blockingTrips, viaRDMA, "parked", "64 B round trips with SDP_SPIN=0", perSecond, parkedTrips, 0.9),
		against(trips, viaRDMA, "rtt", "64 B round trips", perSecond, smallTrips, 1.1, perftest(smallTrips)),
		against(trips, viaRsocket, "rtt", "64 B round trips", perSecond, smallTrips, 0.95),
		against(streams, viaRDMA, "stream", "64 KiB writes, one way", bytesPerSecond, largeWrites, 1.05, perftest(largeWrites)),
		against(streams, viaRsocket, "stream", "64 KiB writes, one way", bytesPerSecond, largeWrites, 0.95),
		against(rstreams(smallWrites), viaRDMA, "small", "64 B writes, one way", perSecond, smallWrites, 15),
		{
			name: "rdma-connect", title: "connect, one round trip, close", metric: timeEach, needsRDMA: true,
			schedule: rdmaConnectSchedule, pin: apart,
			ours: connecting.over(viaRDMA), baselines: []program{connecting.over(viaTCP)},
		},
	}
}

// sweep returns two rows for each size. Shared memory must not lose to TCP in any.
func sweep(via path, sizes ...int) []row {
	var rows []row
	add := func(name, title string, m metric, w workload) {
		r := row{
			name: fmt.Sprintf("sweep-%s-%s-%d", via, name, w.Size), title: formatSize(w.Size) + title,
			metric: m, size: w.Size, section: sweepSection, needsRDMA: via == viaRDMA, ours: w.over(via),
			schedule: rdmaSweepSchedule, pin: apart,
		}
		if via == viaShm {
			r.baselines, r.target, r.schedule = []program{w.over(viaTCP)}, 1, sweepSchedule
		}
		rows = append(rows, r)
	}
	for _, size := range sizes {
		add("rtt", " round trips", timeEach, workload{Kind: roundTrips, Size: size, Conns: 1})
	}
	for _, size := range sizes {
		add("stream", " writes, one way", bytesPerSecond, workload{Kind: oneWay, Size: size, Conns: 1, Read: streamRead})
	}
	return rows
}

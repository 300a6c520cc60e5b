package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
)

// A headlineGroup is some of the rows that open the page, each beside the same kind of peer.
type headlineGroup struct {
	title, peerTitle string
	transport        path
	peer             string // a program; empty for the baseline that we do worst against
	rows             []headlineRow
}

type headlineRow struct{ name, title string }

var headlineGroups = []headlineGroup{
	{"On one host: shared memory against TCP", "TCP", viaShm, string(viaTCP), []headlineRow{
		{"shm-rtt", "64 B round trips"},
		{"shm-stream", "64 KiB writes"},
		{"shm-http1", "net/http, 1 client"},
		{"shm-http32", "net/http, 32 clients"},
		{"shm-grpc", "gRPC calls, 1 client"},
		{"nats-request", "NATS requests"},
		{"etcd-get", "etcd reads"},
		{"etcd-put", "etcd writes"},
		{"shm-connect", "a new connection for each request"},
	}},
	{"On one host: shared memory against C", "UCX", viaShm, "UCX", []headlineRow{
		{"shm-rtt", "64 B round trips"},
		{"shm-stream", "64 KiB writes"},
	}},
	{"RDMA against C", "rsockets", viaRDMA, "", []headlineRow{
		{"rdma-rtt", "64 B round trips"},
		{"rdma-parked", "64 B round trips, sleeping to wait"},
		{"rdma-stream", "64 KiB writes"},
		{"rdma-small", "64 B writes"},
	}},
}

// A headline is one line of the opening table, and one bar of its chart.
type headline struct {
	group, title string
	transport    path
	ours, theirs string
	speed        estimate // ours to theirs
}

// headlines leaves out those that lack a figure.
func (r report) headlines() []headline {
	var all []headline
	for _, g := range headlineGroups {
		for _, h := range g.rows {
			i := slices.IndexFunc(r.rows, func(row row) bool { return row.name == h.name })
			if i < 0 {
				continue
			}
			row, got, group := r.rows[i], r.results[h.name], g.title
			peer := g.peer
			if peer == "" || row.needsSdpctl { // whose TCP has a name of its own
				peer = row.evaluate(got).baseline
			}
			if r.emulated(row) {
				group += ", on an emulated card"
			}
			ours, theirs := got[row.ours.name], got[peer]
			if speed := row.ratio(ours, theirs); speed.known() {
				all = append(all, headline{group, h.title, g.transport, row.cell(ours), g.peerTitle + " " + row.cell(theirs), speed})
			}
		}
	}
	return all
}

// roughly prints a ratio to three digits at most, rounded by round.
func roughly(ratio float64, round func(float64) float64) string {
	decimals := 2
	if ratio >= 10 {
		decimals = 0
	}
	scale := math.Pow10(decimals - 2)
	return strconv.FormatFloat(round(ratio*scale)/scale, 'f', decimals, 64)
}

func (h headline) speedText() string { return roughly(h.speed.value, roundDown) + " x" }

// summary is the table and the chart that open the page.
func (r report) summary() string {
	var lines [][]string
	var group string
	for _, h := range r.headlines() {
		if h.group != group {
			group, lines = h.group, append(lines, []string{"**" + h.group + "**", "", "", "", ""})
		}
		var interval string
		if h.speed.bounded() {
			interval = roughly(h.speed.low, roundDown) + " to " + roughly(h.speed.high, roundUp)
		}
		lines = append(lines, []string{h.title, h.ours, h.theirs, "**" + h.speedText() + "**", interval})
	}
	return table([]string{"Workload", "sdpnet", "Against", "Times as fast", intervalHeading}, lines) +
		fmt.Sprintf("\n![%s](%s)\n\nMeasured on %s.\n", barChartTitle, chartName, r.machine)
}

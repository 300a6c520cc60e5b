package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

// loadRows offer a fixed load, as a service's callers do, where the other rows go as fast as they can.
func loadRows() []row {
	besideTCP := func(name, title string, w workload, plan schedule, m metric, also ...metric) row {
		w.Size, w.Conns = 64, 1
		return row{
			name: name, title: title, metric: m, also: also, size: w.Size, section: loadSection,
			schedule: plan, pin: together, ours: w.over(viaShm), baselines: []program{w.over(viaTCP)},
		}
	}
	var rows []row
	for _, thousands := range []int{2, 10} {
		w := workload{Kind: openTrips, Period: time.Millisecond / time.Duration(thousands)}
		name, title := fmt.Sprintf("open-%d000", thousands), fmt.Sprintf("%d,000 round trips a second", thousands)
		rows = append(rows, besideTCP(name, title, w, openSchedule, medianLatency, tailLatency, farTailLatency, cpuEach))
	}
	for _, thousands := range []int{1, 10} {
		w := workload{Kind: mostlyIdle, Period: time.Millisecond, Idle: 1000 * thousands}
		name, title := fmt.Sprintf("idle-%d000", thousands), fmt.Sprintf("%d,000 connections share 1,000 round trips a second", thousands)
		rows = append(rows, besideTCP(name, title, w, idleSchedule, cpuEach, medianLatency, tailLatency, memoryEach))
	}
	return rows
}

// An idleMeter keeps many connections open, and uses each in turn for one round trip.
type idleMeter struct {
	*loopMeter
	conns        []net.Conn
	memoryBefore int
}

func (j job) newIdleMeter() (m *idleMeter, err error) {
	m = &idleMeter{loopMeter: &loopMeter{trial: j.trial, serverPID: j.ServerPID}}
	if m.memoryBefore, err = m.memory(); err != nil {
		return nil, err
	}
	request, reply := payload(j.Size), make([]byte, j.Size)
	for n := range j.Idle {
		c, err := j.Via.dial(j.Addresses[0])
		if err == nil {
			m.conns, err = append(m.conns, c), roundTrip(c, request, reply)
		}
		if err != nil {
			return nil, fmt.Errorf("connection %d of %d: %w", n+1, j.Idle, err)
		}
	}
	var n int
	l, err := openLoop(loop{finish: checkEcho(request, reply), step: func() error {
		n++
		return roundTrip(m.conns[n%len(m.conns)], request, reply)
	}}, j.Period)
	if err != nil {
		return nil, err
	}
	m.loops = []loop{l}
	return m, m.warmUp()
}

// memory is that of both processes.
func (m *idleMeter) memory() (int, error) {
	client, clientErr := memoryOf(os.Getpid())
	server, serverErr := memoryOf(m.serverPID)
	return client + server, errors.Join(clientErr, serverErr)
}

func (m *idleMeter) finish() (outcome, error) {
	memory, err := m.memory()
	for _, c := range m.conns {
		if tcp, ok := c.(*net.TCPConn); ok {
			// An orderly close would keep the port for a minute, and a few rounds would take them all.
			err = errors.Join(err, tcp.SetLinger(0))
		}
		c.Close()
	}
	got, loopErr := m.loopMeter.finish()
	got.Sample.Memory = float64(max(memory-m.memoryBefore, 0)) / float64(len(m.conns))
	return got, errors.Join(err, loopErr)
}

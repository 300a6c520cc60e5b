package main

import (
	"io"
	"net"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

// A dialMeter times sdp.Dial and net.Dial. The difference is small beside the
// noise, so they take turns at every dial and each is evaluated by its median.
type dialMeter struct {
	job
	pairs int
	times [2][]float64
}

func (m *dialMeter) takeTurn() error {
	dials := [2]func(network, address string) (net.Conn, error){sdp.Dial, net.Dial}
	warm := time.Now().Add(m.WarmUp)
	for ; len(m.times[0]) == 0 || time.Since(warm) < 2*m.turnTime(); m.pairs++ {
		counts := time.Now().After(warm)
		for _, i := range [...]int{m.pairs % 2, 1 - m.pairs%2} {
			took, err := timeDial(dials[i], m.Addresses[m.pairs%len(m.Addresses)])
			if err != nil {
				return err
			}
			if counts {
				m.times[i] = append(m.times[i], float64(took))
			}
		}
	}
	return nil
}

func (m *dialMeter) finish() (outcome, error) {
	of := func(times []float64) sample { return sample{Rate: per(1e9, median(times)), P99: p99(times)} }
	return outcome{Sample: of(m.times[0]), Paired: of(m.times[1])}, nil
}

func timeDial(dial func(network, address string) (net.Conn, error), address string) (time.Duration, error) {
	start := time.Now()
	c, err := viaTCP.check(dial("tcp", address))
	took := time.Since(start)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	// Waiting for the server's close keeps its backlog empty, and leaves TIME_WAIT on its side.
	_, err = io.Copy(io.Discard, c)
	return took, err
}

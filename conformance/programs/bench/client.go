package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/sdpnet/sdpnet/sdp"
)

func (j job) beClient() ([]sample, error) {
	if j.Kind == dialsInTurn {
		return j.dialInTurn()
	}
	loops := make([]loop, j.Conns)
	for i := range loops {
		l, release, err := j.newLoop()
		if err != nil {
			return nil, err
		}
		defer release()
		loops[i] = l
	}
	s, err := measureLoops(loops, j.Time, j.ServerPID)
	return []sample{s}, err
}

func (j job) newLoop() (l loop, release func(), err error) {
	switch j.Kind {
	case connects:
		return j.connectLoop(), func() {}, nil
	case httpGets:
		l, release = j.httpLoop()
		return l, release, nil
	case grpcCalls:
		return j.grpcLoop()
	}
	c, err := j.open()
	if err != nil {
		return loop{}, nil, err
	}
	switch j.Kind {
	case oneWay:
		l = writeLoop(c, j.Size)
	case pacedTrips:
		l, err = paced(tripLoop(c, j.Size), time.Millisecond)
	default:
		l = tripLoop(c, j.Size)
	}
	return l, func() { c.Close() }, err
}

func (j job) open() (io.ReadWriteCloser, error) {
	if j.Via != viaRing {
		return j.Via.dial(j.Addresses[0])
	}
	memory, err := mapShared(j.Addresses[0], ringPairSize)
	if err != nil {
		return nil, err
	}
	return newRingEnd(memory, 1), nil
}

func roundTrip(c io.ReadWriter, request, reply []byte) error {
	if _, err := c.Write(request); err != nil {
		return err
	}
	_, err := io.ReadFull(c, reply)
	return err
}

func checkEcho(request, reply []byte) func(int) error {
	return func(int) error {
		if !bytes.Equal(request, reply) {
			return errors.New("the reply differs from the request")
		}
		clear(reply)
		return nil
	}
}

func tripLoop(c io.ReadWriter, size int) loop {
	request, reply := payload(size), make([]byte, size)
	return loop{step: func() error { return roundTrip(c, request, reply) }, finish: checkEcho(request, reply)}
}

func paced(l loop, period time.Duration) (loop, error) {
	metronome, err := newMetronome(period)
	var ticks [8]byte
	l.wait = func() error {
		_, err := metronome.Read(ticks[:])
		return err
	}
	return l, err
}

func writeLoop(c io.ReadWriter, size int) loop {
	message := payload(size)
	return loop{
		untimed: true,
		step: func() error {
			_, err := c.Write(message)
			return err
		},
		finish: func(steps int) error {
			var reply [8]byte
			if err := roundTrip(c, []byte{lastByte}, reply[:]); err != nil {
				return err
			}
			if got, sent := binary.BigEndian.Uint64(reply[:]), uint64(steps)*uint64(size); got != sent {
				return fmt.Errorf("%d bytes arrived of %d sent", got, sent)
			}
			return nil
		},
	}
}

func (j job) connectLoop() loop {
	request, reply := payload(j.Size), make([]byte, j.Size)
	var n int
	return loop{finish: checkEcho(request, reply), step: func() error {
		n++
		c, err := j.Via.dial(j.Addresses[n%len(j.Addresses)])
		if err != nil {
			return err
		}
		return errors.Join(roundTrip(c, request, reply), c.Close())
	}}
}

func (j job) httpLoop() (loop, func()) {
	client := &http.Client{Transport: &http.Transport{
		MaxConnsPerHost: 1,
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return j.Via.dial(j.Addresses[0]) },
	}}
	return loop{step: func() error {
		response, err := client.Get("http://localhost/")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		n, err := io.Copy(io.Discard, response.Body)
		if err == nil && (response.StatusCode != http.StatusOK || n != int64(j.Size)) {
			return fmt.Errorf("the response is %s with %d bytes", response.Status, n)
		}
		return err
	}}, client.CloseIdleConnections
}

func (j job) grpcLoop() (loop, func(), error) {
	conn, err := grpc.NewClient("passthrough:///localhost", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return j.Via.dial(j.Addresses[0]) }))
	if err != nil {
		return loop{}, nil, err
	}
	client := healthpb.NewHealthClient(conn)
	return loop{step: func() error {
		_, err := client.Check(context.Background(), &healthpb.HealthCheckRequest{})
		return err
	}}, func() { conn.Close() }, nil
}

// dialInTurn times sdp.Dial and net.Dial. The difference is small beside the
// noise, so they take turns at every dial and each is judged by its median.
func (j job) dialInTurn() ([]sample, error) {
	dials := [2]func(network, address string) (net.Conn, error){sdp.Dial, net.Dial}
	var times [2][]float64
	warm := time.Now().Add(j.Time / warmUpShare)
	for n := 0; len(times[0]) == 0 || time.Since(warm) < 2*j.Time; n++ {
		counts := time.Now().After(warm)
		for _, i := range [...]int{n % 2, 1 - n%2} {
			took, err := timeDial(dials[i], j.Addresses[n%len(j.Addresses)])
			if err != nil {
				return nil, err
			}
			if counts {
				times[i] = append(times[i], float64(took))
			}
		}
	}
	var samples []sample
	for _, t := range times {
		samples = append(samples, sample{Rate: 1e9 / median(t), P99: p99(t)})
	}
	return samples, nil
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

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
)

// newMeter returns the client's side of a session, connected and warmed up.
func (j job) newMeter() (session, error) {
	switch j.Kind {
	case dialsInTurn:
		return &dialMeter{job: j}, nil
	case mostlyIdle:
		return j.newIdleMeter()
	case stalledDials:
		return &stallMeter{job: j}, nil
	}
	m := &loopMeter{trial: j.trial, serverPID: j.ServerPID}
	for range j.Conns {
		l, release, err := j.newLoop()
		if err != nil {
			return nil, err
		}
		m.loops, m.releases = append(m.loops, l), append(m.releases, release)
	}
	return m, m.warmUp()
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
	case natsRequests, natsPublishes:
		return j.natsLoop()
	case etcdGets, etcdPuts:
		return j.etcdLoop()
	}
	c, err := j.open()
	if err != nil {
		return loop{}, nil, err
	}
	switch j.Kind {
	case oneWay:
		l = writeLoop(c, j.Size)
		l.untimed = !j.TimeWrites
	case dialogues:
		l = dialogueLoop(c, j.Size, j.Think)
	case longRequests:
		l = longLoop(c, j.Size)
	case openTrips:
		l, err = openLoop(tripLoop(c, j.Size), j.Period)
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
	ticker, err := newTicker(period)
	var ticks [8]byte
	l.wait = func() error {
		_, err := ticker.Read(ticks[:])
		return err
	}
	return l, err
}

func writeLoop(c io.ReadWriter, size int) loop {
	message := payload(size)
	return loop{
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

package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

type latency struct {
	RoundTrips uint64        `json:"round_trips"`
	P50        time.Duration `json:"p50_ns"`
	P90        time.Duration `json:"p90_ns"`
	P99        time.Duration `json:"p99_ns"`
	P999       time.Duration `json:"p999_ns"`
	Max        time.Duration `json:"max_ns"`
}

type throughput struct {
	Bytes          uint64        `json:"bytes"`
	Time           time.Duration `json:"time_ns"`
	BytesPerSecond float64       `json:"bytes_per_second"`
}

func (o benchOptions) measure(ctx context.Context, address string, t sdp.Transport, p *progress) benchResult {
	r := benchResult{Transport: t, unavailable: true}
	session := func(what string, req request, run func(net.Conn, request) error) error {
		p.begin(fmt.Sprintf("%v: %s", t, what), req.duration)
		c, err := dial(address, *o.timeout, t)
		if err != nil {
			return err
		}
		defer c.Close()
		defer context.AfterFunc(ctx, func() { _ = c.Close() })()
		r.unavailable = false
		if err := sendRequest(c, req, *o.timeout); err != nil {
			return err
		}
		if err := run(c, req); err != nil {
			return fmt.Errorf("the %s broke off: %w", what, err)
		}
		return nil
	}
	err := session("round trips", request{modeEcho, int(o.size), o.duration.value}, func(c net.Conn, req request) (err error) {
		r.Latency, err = roundTrips(c, req, p)
		return err
	})
	if err == nil {
		err = session("stream", request{modeSink, int(o.writeSize), o.duration.value}, func(c net.Conn, req request) (err error) {
			r.Throughput, err = stream(c, req, p)
			return err
		})
	}
	r.OK, r.Error = err == nil, explain(err)
	return r
}

// sendRequest makes a request, and sets the deadline for the measurement.
func sendRequest(c net.Conn, req request, timeout time.Duration) error {
	reply := make([]byte, len(benchMagic)+1)
	err := c.SetDeadline(time.Now().Add(timeout))
	if err == nil {
		_, err = c.Write(req.encode())
	}
	if err == nil {
		_, err = io.ReadFull(c, reply)
	}
	switch {
	case err != nil:
		return fmt.Errorf("the server is busy, or is not sdpctl bench: %w", err)
	case !bytes.HasPrefix(reply, []byte(benchMagic)):
		return errNotBench
	case reply[len(benchMagic)] != accepted:
		return errRefused
	}
	return c.SetDeadline(time.Now().Add(req.duration + grace))
}

func closeWrite(c net.Conn) error { return c.(interface{ CloseWrite() error }).CloseWrite() }

func randomMessage(size int) []byte {
	message := make([]byte, size)
	_, _ = rand.Read(message) // never fails
	return message
}

// roundTrips leaves the first tenth of its time out, while buffers grow and caches warm.
func roundTrips(c net.Conn, req request, p *progress) (latency, error) {
	message, reply := randomMessage(req.size), make([]byte, req.size)
	var times histogram
	start := time.Now()
	for elapsed := time.Duration(0); elapsed < req.duration; {
		message[0]++
		sent := time.Since(start)
		if _, err := c.Write(message); err != nil {
			return latency{}, err
		}
		if _, err := io.ReadFull(c, reply); err != nil {
			return latency{}, err
		}
		if elapsed = time.Since(start); elapsed >= req.duration/10 {
			times.add(elapsed - sent)
		}
		if !bytes.Equal(message, reply) {
			return latency{}, errors.New("a message came back changed")
		}
		if p.due(elapsed) {
			p.show(elapsed, fmt.Sprintf("%d so far", times.count))
		}
	}
	return latency{
		RoundTrips: times.count, Max: times.longest,
		P50: times.quantile(0.5), P90: times.quantile(0.9), P99: times.quantile(0.99), P999: times.quantile(0.999),
	}, nil
}

// stream stops its clock only when the server has confirmed every byte.
func stream(c net.Conn, req request, p *progress) (throughput, error) {
	message := randomMessage(req.size)
	// Reading the clock costs as much as a small write, so it is read once for each 16
	// KiB. At most 64 writes come between, so that a slow transport still stops on
	// time.
	batch := min(max(1, 16<<10/req.size), 64)
	var sent uint64
	start := time.Now()
	for elapsed := time.Duration(0); elapsed < req.duration; {
		for range batch {
			if _, err := c.Write(message); err != nil {
				return throughput{}, err
			}
			sent += uint64(req.size)
		}
		if elapsed = time.Since(start); p.due(elapsed) {
			p.show(elapsed, formatRate(float64(sent)/elapsed.Seconds()))
		}
	}
	if err := closeWrite(c); err != nil {
		return throughput{}, err
	}
	var received uint64
	if err := binary.Read(c, binary.BigEndian, &received); err != nil {
		return throughput{}, err
	}
	elapsed := time.Since(start)
	if received != sent {
		return throughput{}, fmt.Errorf("the server received %d bytes of %d", received, sent)
	}
	return throughput{sent, elapsed, float64(sent) / elapsed.Seconds()}, nil
}

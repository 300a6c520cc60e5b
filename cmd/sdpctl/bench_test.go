package main

import (
	"bufio"
	"bytes"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

type server struct {
	listenReport
	// stop interrupts the server, and returns its log.
	stop func() string
}

func startServer(t *testing.T, command, host string) server {
	t.Helper()
	if runtime.GOOS == "windows" {
		t.Skip("can't interrupt a process")
	}
	cmd := program(t, nil, command, "--json", "--listen", net.JoinHostPort(host, "0"))
	cmd.Cancel = func() error { return nil } // stop does it
	var log bytes.Buffer
	cmd.Stderr = &log
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	stop := func() string {
		if cmd.ProcessState == nil {
			assert.NoError(t, cmd.Process.Signal(os.Interrupt))
			err := cmd.Wait()
			assert.NotErrorAs(t, err, new(*exec.ExitError), log.String())
		}
		return log.String()
	}
	t.Cleanup(func() { stop() })
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return server{decode[listenReport](t, line), stop}
}

func TestBench(t *testing.T) {
	atEachSite(t, func(t *testing.T, s site) {
		server := startServer(t, "bench", s.host)
		for _, l := range server.Transports {
			assert.Equal(t, slices.Contains(s.transports, l.Transport), l.OK, "%+v", l)
		}

		got := sdpctl(t, "bench", "--duration", "50ms", server.Address, "-write-size=10k", "--json")
		assert.Equal(t, exitOK, got.status, got)
		assert.Contains(t, got.stderr, "tcp: stream")
		r := decode[benchReport](t, got.stdout)
		require.Len(t, r.Results, len(allTransports))
		for _, b := range r.Results {
			if assert.Equal(t, slices.Contains(s.transports, b.Transport), b.OK, "%+v", b); !b.OK {
				continue
			}
			l := b.Latency
			assert.IsNonDecreasing(t, []time.Duration{1, l.P50, l.P90, l.P99, l.P999, l.Max})
			assert.Positive(t, l.RoundTrips)
			assert.Positive(t, b.Throughput.Bytes)
			assert.Zero(t, b.Throughput.Bytes%(10<<10))
		}

		got = sdpctl(t, "bench", server.Address, "--transports", "tcp,RDMA", "--duration=1ms", "--size", "1MiB")
		assert.Regexp(t, `\ntcp .* 1.00x .*B/s +1.00x\n`, got.stdout)
		assert.NotContains(t, got.stdout, "shm")
		assert.Equal(t, slices.Contains(s.transports, sdp.RDMA), got.status == exitOK, got)

		log := server.stop()
		for _, transport := range s.transports {
			assert.Regexp(t, ` `+transport.String()+` \S+ echoed [1-9]`, log)
		}
	})
}

func TestServerNeedsTheTransportsNamed(t *testing.T) {
	got := runInProcess("bench", "--listen", "127.0.0.1:0", "--transports", "rdma,tcp")
	assert.Equal(t, exitFailed, got.status)
	assert.Contains(t, got.stderr, "can't listen on rdma")
}

func TestServerLimitsItsClients(t *testing.T) {
	server := startServer(t, "bench", "127.0.0.1")
	for i := range maxClients + 1 {
		c, err := net.Dial("tcp", server.Address)
		if err == nil {
			defer c.Close()
			err = sendRequest(c, request{modeEcho, 1, maxDuration}, grace)
		}
		assert.Equal(t, i < maxClients, err == nil, "client %d: %v", i, err)
	}
	assert.Equal(t, maxClients, strings.Count(server.stop(), "closed"), "an interrupt ends every client")
}

// runExchange runs a client against the server's side of a pipe, in virtual time, and
// returns how long the server took and its error.
func runExchange(t *testing.T, answer answerFunc, client func(t *testing.T, c net.Conn)) (took time.Duration, err error) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		done := make(chan struct{})
		go func() {
			defer close(done)
			client(t, near)
		}()
		start := time.Now()
		_, err = answer(far)
		took = time.Since(start)
		_ = far.Close()
		<-done
	})
	return took, err
}

func TestServerRefusesTooMuch(t *testing.T) {
	for want, req := range map[string]request{
		"unknown mode":  {'x', 1, time.Second},
		"of 0 bytes":    {modeEcho, 0, time.Second},
		"of 1048577":    {modeSink, maxMessage + 1, time.Second},
		"longer than 1": {modeEcho, 1, maxDuration + time.Millisecond},
	} {
		_, err := runExchange(t, benchModes.answer, func(t *testing.T, c net.Conn) { assert.ErrorContains(t, sendRequest(c, req, grace), "refused") })
		assert.ErrorContains(t, err, want)
	}
}

func TestServerTimesOutSlowClients(t *testing.T) {
	took, err := runExchange(t, benchModes.answer, func(*testing.T, net.Conn) {})
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Equal(t, grace, took)

	took, err = runExchange(t, benchModes.answer, func(t *testing.T, c net.Conn) {
		err := sendRequest(c, request{modeSink, 1, 5 * time.Second}, grace)
		assert.NoError(t, c.SetDeadline(time.Time{}))
		for i := 0; err == nil && i < 100; i++ {
			time.Sleep(700 * time.Millisecond)
			_, err = c.Write([]byte{0})
		}
	})
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Equal(t, 5*time.Second+grace, took)
}

func TestClientNoticesABadServer(t *testing.T) {
	const yes = benchMagic + string(accepted)
	for want, answers := range map[string][]string{
		"is not sdpctl bench":         {"HTTP/1.1 400 Bad Request\r\n"},
		"a message came back changed": {yes + strings.Repeat("\x00", 64)},
		"received 0 bytes of":         {"", yes + strings.Repeat("\x00", 8)},
	} {
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		go func() {
			for _, text := range answers {
				c, err := ln.Accept()
				if err != nil {
					return
				}
				if text == "" {
					_, _ = benchModes.answer(c)
				}
				_, _ = io.WriteString(c, text)
				_, _ = io.Copy(io.Discard, c)
				_ = c.Close()
			}
		}()
		got := runInProcess("bench", ln.Addr().String(), "--duration", "1ms")
		assert.Equal(t, exitFailed, got.status)
		assert.Regexp(t, `\ntcp +not measured: .*`+want, got.stdout)
		require.NoError(t, ln.Close())
	}
}

func FuzzRequest(f *testing.F) {
	golden := []byte("sdpbenche\x00\x00\x00\x40\x00\x00\x07\xd0")
	require.Equal(f, golden, request{modeEcho, 64, 2 * time.Second}.encode())
	f.Add(golden)
	f.Fuzz(func(t *testing.T, data []byte) {
		var raw [requestLen]byte
		copy(raw[:], data)
		if req, err := parseRequest(raw); err == nil {
			assert.Equal(t, raw[:], req.encode())
			assert.LessOrEqual(t, req.size, maxMessage)
			assert.LessOrEqual(t, req.duration, maxDuration)
		}
	})
}

func TestHistogramAgreesWithSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, n := range []int{1, 2, 10, 5000} {
		var h histogram
		times := make([]time.Duration, n)
		for i := range times {
			times[i] = time.Duration(random.Int64() >> random.IntN(63))
			h.add(times[i])
		}
		slices.Sort(times)
		for _, q := range []float64{0.01, 0.5, 0.9, 0.999, 1} {
			want := times[int(math.Ceil(q*float64(n)))-1]
			assert.GreaterOrEqual(t, h.quantile(q), want)
			assert.LessOrEqual(t, h.quantile(q)-want, want/100)
		}
	}
}

func TestProgress(t *testing.T) {
	var text strings.Builder
	p := newProgress(&text)
	p.begin("tcp: stream", 4*time.Second)
	for elapsed := time.Duration(0); elapsed < 3*time.Second; elapsed += time.Second / 10 {
		if p.due(elapsed) {
			p.show(elapsed, "1 GB/s")
		}
	}
	assert.Equal(t, "tcp: stream\ntcp: stream, 25%, 1 GB/s\ntcp: stream, 50%, 1 GB/s\n", text.String())
}

func TestBenchOutput(t *testing.T) {
	assertOutput(t, benchReport{OK: true, Address: "192.0.2.1:80", Duration: time.Second, Size: 64, WriteSize: 1024, Results: []benchResult{
		{Transport: sdp.SharedMemory, Error: "far away"},
		{Transport: sdp.RDMA, OK: true, Latency: latency{9, 500, 600, 700, 800, 900}, Throughput: throughput{3000, time.Second, 3000}},
		{Transport: sdp.TCP, OK: true, Latency: latency{8, 2000, 3000, 4000, 5000, 6e6}, Throughput: throughput{1000, time.Second, 1000}},
	}}, `
Round trips of 64 B, then a stream of 1 KiB writes, for 1s each:

TRANSPORT  P50     P90     P99     P99.9   MAX     P50/TCP  STREAM  STREAM/TCP
rdma       500 ns  600 ns  700 ns  800 ns  900 ns  0.25x    3 kB/s  3.00x
tcp        2 us    3 us    4 us    5 us    6 ms    1.00x    1 kB/s  1.00x

shm  not measured: far away
`, `{"ok": true, "address": "192.0.2.1:80", "duration_ns": 1000000000, "size_bytes": 64, "write_size_bytes": 1024, "transports": [
	{"transport": "shm", "ok": false, "error": "far away"},
	{"transport": "rdma", "ok": true,
		"latency": {"round_trips": 9, "p50_ns": 500, "p90_ns": 600, "p99_ns": 700, "p999_ns": 800, "max_ns": 900},
		"throughput": {"bytes": 3000, "time_ns": 1000000000, "bytes_per_second": 3000}},
	{"transport": "tcp", "ok": true,
		"latency": {"round_trips": 8, "p50_ns": 2000, "p90_ns": 3000, "p99_ns": 4000, "p999_ns": 5000, "max_ns": 6000000},
		"throughput": {"bytes": 1000, "time_ns": 1000000000, "bytes_per_second": 1000}}]}`)

	assertOutput(t, listenReport{"192.0.2.1:80", []listening{{sdp.RDMA, false, "no device"}, {sdp.TCP, true, ""}}},
		"Listening on 192.0.2.1:80\nrdma  missing: no device\ntcp   ready\n",
		`{"address": "192.0.2.1:80", "transports": [{"transport": "rdma", "ok": false, "error": "no device"}, {"transport": "tcp", "ok": true}]}`)
}

package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

// shortQualifier does one round of each part.
func shortQualifier(address string, transport sdp.Transport) *qualifier {
	return &qualifier{
		address: address, transport: transport, duration: time.Nanosecond, timeout: testkit.Timeout,
		burst: 4, sizes: []int{1, 237, 4097, 70000}, progress: newProgress(io.Discard),
	}
}

func textOf(r report) string {
	var text strings.Builder
	r.printText(&output{stdout: &text})
	return text.String()
}

// assertParts holds the parts to their statuses, and returns the detail of the first that failed.
func assertParts(t *testing.T, r qualifyReport, want string) string {
	t.Helper()
	var got []string
	for _, part := range r.Parts {
		got = append(got, part.Name+":"+string(part.Status))
	}
	require.Equal(t, want, strings.Join(got, " "), textOf(r))
	i := slices.IndexFunc(r.Parts, func(c check) bool { return c.Status == statusFail })
	if assert.Equal(t, i < 0, r.OK); i < 0 {
		return ""
	}
	assert.Contains(t, textOf(r), "\nFAILED: "+r.Parts[i].Name)
	return r.Parts[i].Detail
}

const (
	allPass    = "connect:ok churn:ok leaks:ok traffic:ok benchmark:ok"
	noneCanRun = "connect:fail churn:skip leaks:skip traffic:skip benchmark:skip"
)

func TestQualify(t *testing.T) {
	atEachSite(t, func(t *testing.T, s site) {
		fast := sdp.SharedMemory
		if slices.Contains(s.transports, sdp.RDMA) {
			fast = sdp.RDMA
		} else {
			onLoopback(t)
		}
		t.Setenv("SDP_STALL", "60s") // a starved guest must not look like a dead path
		t.Setenv("SDP_TOKEN", "a secret of another product")
		server := startServer(t, "qualify", s.host)
		r := shortQualifier(server.Address, fast).run(t.Context())
		assertParts(t, r, allPass)

		// One to connect, 9 of churn, 4 of traffic and 2 of the benchmark.
		assert.GreaterOrEqual(t, r.Client.Counters[fast.String()+".dialed"], uint64(16))
		assert.Equal(t, r.Client.Counters[fast.String()+".dialed"], r.Server.Counters[fast.String()+".accepted"])
		assert.Greater(t, r.Server.Counters[fast.String()+".written_bytes"], uint64(1<<20))
		for _, host := range []*snapshot{r.Client, r.Server} {
			assert.NotEmpty(t, host.Kernel)
			assert.Equal(t, "60s", host.Settings["SDP_STALL"])
			assert.Equal(t, statusOK, host.Doctor.named(t, "settings").Status)
			if fast == sdp.RDMA {
				assert.NotEmpty(t, host.RDMACore)
				assert.NotEmpty(t, host.Port)
				assert.NotEmpty(t, host.Counters.group("port"))
			}
		}
		assert.Empty(t, r.Server.Errors)
		assert.Regexp(t, `(?s)\n`+fast.String()+` .*B/s.*\ntcp .*B/s +1.00x\n.*\nPassed: every connection was on `+fast.String(), textOf(r))
		assert.NotContains(t, textOf(r), "secret")
	})
}

func TestQualifyReachesAServerWithoutTCP(t *testing.T) {
	onLoopback(t)
	t.Setenv("SDP_TRANSPORTS", "shm")
	server := startServer(t, "qualify", "127.0.0.1")
	t.Setenv("SDP_TRANSPORTS", "")
	r := shortQualifier(server.Address, sdp.SharedMemory).run(t.Context())
	assertParts(t, r, allPass)
	assert.Len(t, r.Bench.Results, 1)
}

func TestQualifyFailsWithoutRDMAAndSavesTheReport(t *testing.T) {
	onLoopback(t)
	server := startServer(t, "qualify", "127.0.0.1")
	t.Chdir(t.TempDir())
	got := runInProcess("qualify", server.Address, "--json")
	assert.Equal(t, exitFailed, got.status)
	r := decode[qualifyReport](t, got.stdout)
	assert.Regexp(t, `it got tcp, not rdma; rdma alone: .*(loopback|RDMA)`, assertParts(t, r, noneCanRun))
	assert.Contains(t, textOf(r), "rdma is missing: ")

	names, _ := filepath.Glob("sdpctl-qualify-*.json")
	require.Len(t, names, 1)
	assert.Contains(t, got.stderr, "The report is in "+names[0])
	saved, err := os.ReadFile(names[0])
	require.NoError(t, err)
	assert.Equal(t, got.stdout, string(saved))

	server.stop()
	got = runInProcess("qualify", server.Address, "--report", "dead.txt")
	assert.Equal(t, exitFailed, got.status)
	saved, err = os.ReadFile("dead.txt")
	require.NoError(t, err)
	assert.Regexp(t, `(?s)What doctor found.*It never answered.*FAIL +connect +no report from the server: .*refused`, string(saved))

	got = runInProcess("qualify", server.Address, "--report", "no/such/folder")
	assert.Equal(t, exitFailed, got.status)
	assert.Contains(t, got.stderr, "no/such/folder")
	assert.Empty(t, got.stdout)
}

// onLoopback skips the tests of logic where they can't run, and in a guest, where they'd add only time.
func onLoopback(t *testing.T) {
	t.Helper()
	if runtime.GOOS != "linux" || testkit.InGuest() {
		t.Skip("runs on shared memory, outside a guest")
	}
}

// startFaultyServer runs a server in this process, which alter may change. It returns a client for it.
func startFaultyServer(t *testing.T, alter func(s *qualifyServer)) *qualifier {
	t.Helper()
	onLoopback(t)
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s := newQualifyServer(ln.(*sdp.Listener), hostFacts{Kernel: "the server's"})
	alter(s)
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = serve(t.Context(), ln, log.New(io.Discard, "", 0), s.answer)
	}()
	t.Cleanup(func() { <-done })
	return shortQualifier(ln.Addr().String(), sdp.SharedMemory)
}

// A corrupter flips one bit of the messages of 4097 bytes, in one direction.
type corrupter struct {
	net.Conn
	direction direction
}

func (c corrupter) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.direction == toServer && len(b) == 4097 && n > 0 {
		b[0] ^= 1
	}
	return n, err
}

func (c corrupter) Write(b []byte) (int, error) {
	if c.direction == toClient && len(b) == 4097 {
		b[4096] ^= 0x80
	}
	return c.Conn.Write(b)
}

func TestQualifyCatchesCorruption(t *testing.T) {
	for d, want := range map[direction]string{
		toServer: "the server read a wrong byte at offset 0 of 1 x 4097 bytes",
		toClient: "the client read a wrong byte at offset 4096 of 1 x 4097 bytes",
	} {
		r := startFaultyServer(t, func(s *qualifyServer) {
			s.modes[modeChecked] = func(c net.Conn, req request) (string, error) { return followSteps(corrupter{c, d}, req) }
		}).run(t.Context())
		assert.Equal(t, want, assertParts(t, r, "connect:ok churn:ok leaks:ok traffic:fail benchmark:ok"))
		assert.Equal(t, d == toServer, slices.Contains(r.Server.Errors, want), r.Server.Errors)
	}
}

func TestQualifyCatchesAnEcho(t *testing.T) {
	r := startFaultyServer(t, func(s *qualifyServer) {
		s.modes[modeChecked] = func(c net.Conn, _ request) (string, error) {
			_ = binary.Read(c, binary.BigEndian, new(step))
			_, err := io.CopyN(c, c, churnMessage)
			return "", err
		}
	}).run(t.Context())
	assert.Contains(t, assertParts(t, r, noneCanRun), "the client read a wrong byte")
}

// reporting has a server's snapshots depend on how many checked connections it has had.
func reporting(change func(s *snapshot, connections int64)) func(*qualifyServer) {
	return func(s *qualifyServer) {
		var connections atomic.Int64
		s.modes[modeChecked] = func(c net.Conn, req request) (string, error) {
			connections.Add(1)
			return followSteps(c, req)
		}
		s.modes[modeSnapshot] = func(c net.Conn, _ request) (string, error) {
			now := snapshot{Counters: counters{}}
			change(&now, connections.Load())
			return "", now.write(c)
		}
	}
}

func TestQualifyCatchesAMove(t *testing.T) {
	r := startFaultyServer(t, reporting(func(s *snapshot, connections int64) {
		if s.Counters["moves.error"] = 7; connections > 10 {
			s.Counters["moves.stall"], s.Counters["moves.restored"] = 1, 1
		}
	})).run(t.Context())
	assert.Equal(t, "connections moved between rdma and TCP at the server (restored 1, stall 1)",
		assertParts(t, r, "connect:ok churn:ok leaks:ok traffic:fail benchmark:ok"))
}

func TestQualifyCatchesLeaks(t *testing.T) {
	q := startFaultyServer(t, reporting(func(s *snapshot, connections int64) {
		n := max(0, connections-5) // once the first burst is over
		s.Usage = usage{Connections: n, QueuePairs: n, Descriptors: 20 + n, Goroutines: 10 + n, Pinned: n << 20}
	}))
	q.report.Client = new(snapshot)
	_, err := q.connect(t.Context())
	require.NoError(t, err)
	_, err = q.churn(t.Context())
	require.NoError(t, err)
	ctx, stopWaiting := context.WithCancel(t.Context())
	stopWaiting()
	_, err = q.leaks(ctx)
	for _, want := range []string{"5 connections", "5 queue pairs", "25 descriptors", "15 goroutines", "5242880 bytes of registered memory"} {
		assert.ErrorContains(t, err, "the server still has "+want)
	}
}

func TestUsageCountsWhatIsOpen(t *testing.T) {
	q := startFaultyServer(t, func(*qualifyServer) {})
	require.NoError(t, q.session(1, func(c net.Conn, _ time.Duration) error {
		held := thisHost.snapshot(hostFacts{}, c.LocalAddr()).Usage
		assert.EqualValues(t, 2, held.Connections)
		assert.Greater(t, held.Descriptors, int64(5))
		return nil
	}))
}

func TestQualifyOutlivesTheServer(t *testing.T) {
	r := startFaultyServer(t, func(s *qualifyServer) {
		s.modes[modeChecked] = func(c net.Conn, req request) (string, error) {
			if req.size == churnMessage {
				return followSteps(c, req)
			}
			return "", s.ln.Close()
		}
	}).run(t.Context())
	assert.Contains(t, assertParts(t, r, "connect:ok churn:ok leaks:ok traffic:fail benchmark:skip"), "; no report from the server: ")
	assert.Equal(t, "the server's", r.Server.Kernel)
}

func TestQualifyStopsWhenInterrupted(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	q := startFaultyServer(t, reporting(func(_ *snapshot, connections int64) {
		if connections > 1 {
			interrupt()
		}
	}))
	q.duration = maxDuration
	assert.Equal(t, "interrupted", assertParts(t, q.run(ctx), "connect:ok churn:fail leaks:skip traffic:skip benchmark:skip"))
	interrupt()
}

func TestQualifyNoticesTheWrongServer(t *testing.T) {
	r := startFaultyServer(t, func(s *qualifyServer) { s.modes = benchModes }).run(t.Context())
	assert.Equal(t, "the server is not sdpctl qualify --listen", assertParts(t, r, noneCanRun))
}

func TestQualifyServerBoundsItsClients(t *testing.T) {
	answer := newQualifyServer(nil, hostFacts{}).answer
	client := func(s *step) func(*testing.T, net.Conn) {
		return func(t *testing.T, c net.Conn) {
			if assert.NoError(t, sendRequest(c, request{modeChecked, 100, time.Second}, grace)) && s != nil {
				assert.NoError(t, binary.Write(c, binary.BigEndian, s))
			}
		}
	}
	for _, size := range []uint32{0, 101, 1<<32 - 1} {
		_, err := runExchange(t, answer, client(&step{Size: size, Count: 1}))
		assert.ErrorContains(t, err, "outside 1 to 100")
	}
	// One says nothing, and the other neither sends its messages nor reads the server's.
	for _, s := range []*step{nil, {Size: 100, Count: 255}} {
		took, err := runExchange(t, answer, client(s))
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.Equal(t, time.Second+grace, took)
	}
}

func TestQualifyServerKeepsFewErrors(t *testing.T) {
	s := newQualifyServer(nil, hostFacts{})
	for size := range 3 * keptErrors {
		_, _ = runExchange(t, s.answer, func(t *testing.T, c net.Conn) {
			assert.Error(t, sendRequest(c, request{modeChecked, maxMessage + 1 + size, 0}, grace))
		})
	}
	require.Len(t, s.errors, keptErrors)
	assert.Contains(t, s.errors[keptErrors-1], "1048600")
}

func TestQualifyGivesUpOnASilentServer(t *testing.T) {
	took, _ := runExchange(t, func(c net.Conn) (string, error) {
		_, err := io.Copy(io.Discard, c)
		return "", err
	}, func(t *testing.T, c net.Conn) {
		assert.ErrorIs(t, step{Size: 9, Count: 2}.drive(c, grace), os.ErrDeadlineExceeded)
		assert.NoError(t, c.Close())
	})
	assert.Equal(t, grace, took)
}

func TestASlowPathPasses(t *testing.T) {
	s := step{Size: 9, Count: 5}
	took, err := runExchange(t, func(c net.Conn) (string, error) {
		_ = binary.Read(c, binary.BigEndian, new(step))
		_, err := s.swap(c, toClient, toServer, func() {})
		return "", errors.Join(err, binary.Write(c, binary.BigEndian, uint64(0)))
	}, func(t *testing.T, c net.Conn) { assert.NoError(t, s.drive(slowReader{c}, grace)) })
	assert.NoError(t, err)
	assert.Greater(t, took, 2*grace)
}

type slowReader struct{ net.Conn }

func (c slowReader) Read(b []byte) (int, error) {
	time.Sleep(grace / 2)
	return c.Conn.Read(b)
}

func TestTrafficSizes(t *testing.T) {
	sizes := trafficSizes()
	assert.Subset(t, sizes, []int{1, 236, 237, 316, 317, 4095, 4096, 4097, 65537})
	assert.Equal(t, maxMessage, slices.Max(sizes))
}

func FuzzSteps(f *testing.F) {
	golden := []byte("\x00\x00\x00\x00\x00\x00\x00\x07\x00\x00\x00\x04\x01")
	encoded, err := binary.Append(nil, binary.BigEndian, step{7, 4, 1})
	require.NoError(f, err)
	require.Equal(f, golden, encoded)
	f.Add(append(golden, "four"...))
	f.Fuzz(func(t *testing.T, data []byte) {
		took, _ := runExchange(t, newQualifyServer(nil, hostFacts{}).answer, func(t *testing.T, c net.Conn) {
			assert.NoError(t, sendRequest(c, request{modeChecked, 1 << 10, 0}, grace))
			go func() { _, _ = c.Write(data) }()
			_, _ = io.Copy(io.Discard, c)
		})
		assert.LessOrEqual(t, took, grace)
	})
}

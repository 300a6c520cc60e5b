package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

const asProgram = "RESTART_EXAMPLE_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

// A service is the example and its successors, which all print to one pipe.
type service struct {
	t       *testing.T
	lines   *bufio.Scanner
	pid     int
	address string
}

// start runs the example under sh, which can give it its own process id as systemd does.
func start(t *testing.T, address, script string, files ...*os.File) *service {
	self, err := os.Executable()
	require.NoError(t, err)
	r, w, err := os.Pipe()
	require.NoError(t, err)
	cmd := exec.Command("sh", "-c", script+` exec "$0" "$1"`, self, address)
	cmd.Env, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = append(os.Environ(), asProgram+"=1"), w, os.Stderr, files
	require.NoError(t, cmd.Start())
	require.NoError(t, w.Close())
	require.NoError(t, r.SetDeadline(time.Now().Add(3*testkit.Timeout)))
	s := &service{t: t, lines: bufio.NewScanner(r), pid: cmd.Process.Pid}
	t.Cleanup(func() {
		defer r.Close()
		assert.NoError(t, syscall.Kill(s.pid, syscall.SIGTERM))
		assert.False(t, s.lines.Scan())
		assert.NoError(t, s.lines.Err(), "a process has not exited")
		assert.NoError(t, cmd.Wait())
	})
	s.awaitServing()
	return s
}

func (s *service) awaitServing() {
	require.True(s.t, s.lines.Scan(), "%v", s.lines.Err())
	_, err := fmt.Sscanf(s.lines.Text(), "process %d serves %s", &s.pid, &s.address)
	require.NoError(s.t, err)
}

func newClient(t *testing.T, want sdp.Transport, address string) *http.Client {
	// Under emulation a process's first RDMA dial is slow, so this one may not fall back.
	c, err := (&sdp.Dialer{Transports: []sdp.Transport{want}}).Dial("tcp", address)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	transport := &http.Transport{DialContext: (&sdp.Dialer{Transports: []sdp.Transport{want, sdp.TCP}}).DialContext}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Timeout: testkit.Timeout}
}

func get(client *http.Client, address string) (pid int, transport string, err error) {
	response, err := client.Get("http://" + address)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil {
		_, err = fmt.Sscanf(string(body), "process %d over %s", &pid, &transport)
	}
	return pid, transport, err
}

func eachTransport(t *testing.T, test func(t *testing.T, want sdp.Transport, host string)) {
	t.Run("shm", func(t *testing.T) { test(t, sdp.SharedMemory, "127.0.0.1") })
	t.Run("rdma", func(t *testing.T) {
		if os.Getenv("SDP_TEST_ADDR") == "" {
			t.Skip("needs an RDMA device: SDP_TEST_ADDR is not set")
		}
		test(t, sdp.RDMA, os.Getenv("SDP_TEST_ADDR"))
	})
}

func TestRestartsUnderLoad(t *testing.T) {
	eachTransport(t, func(t *testing.T, want sdp.Transport, host string) {
		const restarts, pooled = 20, 3
		s := start(t, net.JoinHostPort(host, "0"), "")
		address := s.address
		ctx, stop := context.WithCancel(t.Context())
		var clients sync.WaitGroup
		defer clients.Wait()
		defer stop()

		// The last client makes a connection for each request, and so meets the moment of each handover.
		var mu sync.Mutex
		var answeredBy [pooled + 1]int
		var answers [pooled + 1]map[string]int
		for i := range answers {
			client := newClient(t, want, address)
			client.Transport.(*http.Transport).DisableKeepAlives = i == pooled
			answers[i] = map[string]int{}
			clients.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(testkit.Size(time.Millisecond, 50*time.Millisecond)) {
					pid, transport, err := get(client, address)
					if !assert.NoError(t, err) {
						stop()
					}
					mu.Lock()
					answeredBy[i] = pid
					answers[i][transport]++
					mu.Unlock()
				}
			})
		}
		awaitClients := func() {
			testkit.Eventually(t, "every client to reach the newest process", func() bool {
				mu.Lock()
				defer mu.Unlock()
				return answeredBy == [pooled + 1]int{s.pid, s.pid, s.pid, s.pid} || ctx.Err() != nil
			})
		}
		for range restarts {
			awaitClients()
			require.NoError(t, syscall.Kill(s.pid, syscall.SIGHUP))
			s.awaitServing()
		}
		awaitClients()
		stop()
		clients.Wait()

		t.Logf("answers by client: %v", answers)
		for _, got := range answers[:pooled] {
			assert.Equal(t, map[string]int{want.String(): got[want.String()]}, got)
		}
		assert.Positive(t, answers[pooled][want.String()])
	})
}

func TestSocketActivation(t *testing.T) {
	eachTransport(t, func(t *testing.T, want sdp.Transport, host string) {
		ln, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
		require.NoError(t, err)
		defer ln.Close()
		socket, err := ln.(*net.TCPListener).File()
		require.NoError(t, err)
		defer socket.Close()
		for _, run := range []string{"first", "second"} {
			t.Run(run, func(t *testing.T) {
				s := start(t, "unused", "LISTEN_FDS=1 LISTEN_PID=$$", socket)
				_, transport, err := get(newClient(t, want, s.address), ln.Addr().String())
				require.NoError(t, err)
				assert.Equal(t, want.String(), transport)
			})
		}
	})
}

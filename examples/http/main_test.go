package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

const asProgram = "HTTP_EXAMPLE_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

// run runs the example in a process of its own, and returns its output and exit status.
func run(t *testing.T, transports string, args ...string) (string, int) {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "SDP_TRANSPORTS="+transports)
	out, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, "%v", err)
	return string(out), cmd.ProcessState.ExitCode()
}

func worked(transport string) string  { return `(?m)^` + transport + ` +200 +[0-9.]+.?s round trip$` }
func missing(transport string) string { return `(?m)^` + transport + ` +missing: \S` }

func TestEachTransportHasALine(t *testing.T) {
	out, status := run(t, "")
	assert.Zero(t, status, out)
	assert.Equal(t, 4, strings.Count(out, "\n"), out)
	assert.Regexp(t, worked("tcp"), out)
	if runtime.GOOS == "linux" {
		assert.Regexp(t, worked("shm"), out)
	}
	for _, transport := range []string{"rdma", "rsocket"} {
		if os.Getenv("SDP_TEST_ADDR") != "" {
			assert.Regexp(t, worked(transport), out)
		} else if _, err := rdmaAddress(); err != nil {
			assert.Regexp(t, missing(transport), out)
		}
	}
}

func TestTransportsFollowTheEnvironment(t *testing.T) {
	out, status := run(t, "tcp")
	assert.Zero(t, status, out)
	assert.Regexp(t, worked("tcp"), out)
	for _, transport := range []string{"shm", "rdma", "rsocket"} {
		assert.Regexp(t, missing(transport), out)
	}

	out, status = run(t, "pigeon")
	assert.Equal(t, 1, status)
	assert.Contains(t, out, "SDP_TRANSPORTS")
}

func TestRequiredProofLeavesOutRsocket(t *testing.T) {
	t.Setenv("SDP_VERIFY", "require")
	out, status := run(t, "")
	assert.Zero(t, status, out)
	if runtime.GOOS == "linux" {
		assert.Regexp(t, worked("shm"), out)
	}
	if os.Getenv("SDP_TEST_ADDR") != "" {
		assert.Regexp(t, worked("rdma"), out)
		assert.Regexp(t, missing("rsocket")+".*require", out)
	}
}

func TestAddressFollowsTheDevice(t *testing.T) {
	if !testkit.InGuest() {
		t.Skip("adds an RDMA device, which only a guest permits")
	}
	sh := func(script string) {
		out, err := exec.Command("sh", "-ec", script).CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	sh(`ip link add second type dummy; ip address add 198.51.100.1/24 dev second; ip link set second up
		rdma link add rxe1 type rxe netdev second`)
	defer sh("rdma link delete rxe1; ip link delete second")

	for _, device := range []string{"rxe0", "rxe1"} {
		t.Setenv("SDP_DEVICE", device)
		out, status := run(t, "")
		assert.Zero(t, status, out)
		assert.Regexp(t, worked("rdma"), out)
	}
	t.Setenv("SDP_DEVICE", "absent0")
	out, status := run(t, "")
	assert.Zero(t, status, out)
	assert.Regexp(t, missing("rdma")+".*absent0", out)
}

func TestClientAndServer(t *testing.T) {
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	logs := make(lines, 16)
	server := newServer(log.New(logs, "", 0))
	defer server.Close()
	go func() { _ = server.Serve(ln) }()
	url := "http://" + ln.Addr().String()

	body, err := io.ReadAll(pattern(1000003))
	require.NoError(t, err)
	assert.Equal(t, 1, bytes.Count(body, body[:16]), "the pattern repeats")

	transports := []string{"tcp"}
	if runtime.GOOS == "linux" {
		transports = append(transports, "shm")
	}
	for _, transport := range transports {
		out, status := run(t, transport, "-get", url+"/bytes?n=1000003")
		require.Zero(t, status, out)
		assert.Contains(t, out, fmt.Sprintf("%s  200  1000003 bytes  sha256 %x  ", transport, sha256.Sum256(body)))
		assert.Regexp(t, `^`+transport+` \S+ GET /bytes\?n=1000003\n`, <-logs)
	}

	for _, n := range []string{"", "-1", "many", fmt.Sprint(maxBytes + 1)} {
		assert.ErrorContains(t, runClient(io.Discard, url+"/bytes?n="+n), "400 Bad Request")
	}
}

func TestClientNoticesAWrongBody(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		serveBytes(zeroing{w}, r)
	}))
	defer server.Close()
	assert.ErrorContains(t, runClient(io.Discard, server.URL+"?n=100"), "but the server sent")
}

// lines hands over a logger's lines.
type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

// zeroing damages a response's body.
type zeroing struct{ http.ResponseWriter }

func (z zeroing) Write(p []byte) (int, error) { return z.ResponseWriter.Write(make([]byte, len(p))) }

package main

import (
	"bufio"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

const asProgram = "HELLO_EXAMPLE_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

func hello(t *testing.T, transports, arg string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, arg)
	cmd.Env = append(os.Environ(), asProgram+"=1", "SDP_TRANSPORTS="+transports)
	return cmd
}

func TestTheServerNamesEachClientsTransport(t *testing.T) {
	server := hello(t, "", "127.0.0.1:0")
	stdout, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() }) // The test's context has killed it by then.
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	url := "http://" + strings.TrimSpace(strings.TrimPrefix(line, "listening on"))

	best := "tcp"
	if runtime.GOOS == "linux" {
		best = "shm"
	}
	for allowed, want := range map[string]string{"": best, "tcp": "tcp"} {
		out, err := hello(t, allowed, url).CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Equal(t, "hello over "+want+"\n", string(out))
	}
}

func TestBadArguments(t *testing.T) {
	for arg, want := range map[string]string{"-h": "usage:", "8080": "missing port", "ftp://127.0.0.1": "unsupported protocol"} {
		out, err := hello(t, "", arg).CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(out), want)
	}
}

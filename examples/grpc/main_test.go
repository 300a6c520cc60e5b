package main

import (
	"net"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func requirePrints(t *testing.T, allowed, host, transport string) {
	t.Helper()
	t.Setenv("SDP_TRANSPORTS", allowed)
	var out strings.Builder
	require.NoError(t, run(&out, net.JoinHostPort(host, "0")))
	require.Equal(t, "SERVING over "+transport+"\n", out.String())
}

func TestDefault(t *testing.T) {
	want := "tcp"
	if runtime.GOOS == "linux" {
		want = "shm"
	}
	requirePrints(t, "", "127.0.0.1", want)
}

func TestTCP(t *testing.T) { requirePrints(t, "tcp", "127.0.0.1", "tcp") }

func TestRDMA(t *testing.T) {
	host := os.Getenv("SDP_TEST_ADDR")
	if host == "" {
		t.Skip("SDP_TEST_ADDR does not name an address on an RDMA interface")
	}
	requirePrints(t, "rdma", host, "rdma")
}

func TestBadAddress(t *testing.T) {
	require.ErrorContains(t, run(new(strings.Builder), "127.0.0.1"), "missing port")
}

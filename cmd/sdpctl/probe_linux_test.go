package main

import (
	"errors"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// deferAccept keeps a listener from proving itself.
func deferAccept(_, _ string, c syscall.RawConn) (err error) {
	failure := c.Control(func(fd uintptr) {
		err = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_DEFER_ACCEPT, 1)
	})
	return errors.Join(failure, err)
}

func TestProbeSaysWhyTheProofFailed(t *testing.T) {
	atEachSite(t, func(t *testing.T, s site) {
		config := sdp.ListenConfig{Control: deferAccept}
		ln, err := config.Listen(t.Context(), "tcp", net.JoinHostPort(s.host, "0"))
		require.NoError(t, err)
		defer ln.Close()
		fast := sdp.SharedMemory
		if slices.Contains(s.transports, sdp.RDMA) {
			fast = sdp.RDMA
		}
		t.Setenv("SDP_TRANSPORTS", fast.String()+",tcp")

		got := sdpctl(t, "probe", ln.Addr().String(), "--expect", fast.String())
		assert.Equal(t, exitFailed, got.status)
		assert.Regexp(t, `\nDial uses tcp, not `+fast.String()+`. The proof failed: .*TCP_DEFER_ACCEPT.*\n$`, got.stdout)

		for _, verify := range []string{"auto", "require"} {
			t.Setenv("SDP_VERIFY", verify)
			got = sdpctl(t, "probe", ln.Addr().String(), "--json")
			assert.Equal(t, exitOK, got.status)
			assert.Contains(t, got.stdout, `"failed_proof":"busy"`)
			r := decode[probeReport](t, got.stdout)
			assert.Equal(t, sdp.TCP, r.Dial.Transport)
			assert.Equal(t, verify == "auto", r.Transports[slices.Index(allTransports, fast)].OK, got.stdout)
		}
	})
}

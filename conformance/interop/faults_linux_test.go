package interop

import (
	"io"
	"net"
	"os/exec"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp"
)

// librdmacm keeps its context open for good, so contexts aren't counted.
var resourceCount = regexp.MustCompile(`\b(pd|cq|qp|cm_id|mr) \d+`)

func resources(t require.TestingT) []string {
	out, err := exec.Command("rdma", "res", "show").CombinedOutput()
	require.NoError(t, err, "%s", out)
	counts := resourceCount.FindAllString(string(out), -1)
	require.Len(t, counts, 5, "%s", out)
	return counts
}

func (g guest) testKilled(t *testing.T) {
	before := resources(t)
	c, rstream := g.acceptFrom(t, script{64, 1, 1}.client)
	require.NoError(t, c.SetKeepAlive(false))
	require.NoError(t, newPlayer(c, greetingLen).receive(greetingLen))
	require.True(t, rstream.signal(syscall.SIGSTOP))

	ended := make(chan error, 2)
	go func() {
		_, err := c.Read(make([]byte, 1))
		ended <- err
	}()
	go func() {
		_, err := c.Write(make([]byte, 8<<20))
		ended <- err
	}()
	// rstream's first buffer is all the room that it is sure to have given.
	require.Eventually(t, func() bool { return c.Stats().BytesWritten >= 512<<10 }, patience, 10*time.Millisecond)
	require.NotEqual(t, before, resources(t))
	require.Empty(t, ended)

	require.NoError(t, c.SetDeadline(time.Now().Add(10*time.Second)))
	require.True(t, rstream.signal(syscall.SIGKILL))
	first, second := <-ended, <-ended
	rstream.wait()
	for _, err := range []error{first, second} {
		var op *net.OpError
		require.ErrorAs(t, err, &op)
		var errno syscall.Errno
		require.ErrorAs(t, err, &errno)
		// As with TCP, a write that comes second to the reset gives EPIPE.
		if op.Op != "write" || errno != syscall.EPIPE {
			require.ErrorIs(t, err, syscall.ECONNRESET)
		}
	}
	require.NoError(t, c.Close())
	require.EventuallyWithT(t, func(collect *assert.CollectT) {
		assert.Equal(collect, before, resources(collect))
		assert.Zero(collect, sdp.ReadStats().PinnedBytes)
	}, patience, 100*time.Millisecond)
}

// A C program that dialled in blocking mode sees no connection manager events,
// and would wait for ever if we only disconnected.
func (g guest) testAborted(t *testing.T) {
	c, wget := g.acceptFrom(t, func(host, port string) []string {
		return preloaded("wget", "--no-config", "--no-proxy", "--tries=1", "-O", "/dev/null", "http://"+net.JoinHostPort(host, port))
	})
	_, err := io.ReadFull(c, make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, c.SetLinger(0))
	require.NoError(t, c.Close())
	outcome := wget.wait()
	require.Positive(t, outcome.Status, outcome.Output)
	require.Contains(t, outcome.Output, "No data received")
}

package interop

import (
	"fmt"
	"io"
	"net"
	"os/exec"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

// librdmacm keeps its context open for good, so contexts aren't counted.
var resourceCount = regexp.MustCompile(`\b(pd|cq|qp|cm_id|mr) \d+`)

func resources(t *testing.T) []string {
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
	require.NoError(t, newRunner(c, syncLen).receive(syncLen))
	rstream.Signal(t, syscall.SIGSTOP)

	ended := make(chan error, 2)
	go func() {
		_, err := c.Read(make([]byte, 1))
		ended <- err
	}()
	go func() {
		_, err := c.Write(make([]byte, 8<<20))
		ended <- err
	}()
	// The stopped rstream is only sure to have granted its first buffer, of 512 KiB.
	testkit.Eventually(t, "rstream's buffer to fill", func() bool { return c.Stats().BytesWritten >= 512<<10 })
	require.NotEqual(t, before, resources(t))
	require.Empty(t, ended)

	require.NoError(t, c.SetDeadline(time.Now().Add(10*time.Second)))
	rstream.Signal(t, syscall.SIGKILL)
	first, second := <-ended, <-ended
	rstream.Wait(t)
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
	testkit.EventuallyNoError(t, func() error {
		if now, pinned := resources(t), sdp.ReadStats().PinnedBytes; !slices.Equal(before, now) || pinned != 0 {
			return fmt.Errorf("the device had %v, and has %v with %d bytes pinned", before, now, pinned)
		}
		return nil
	})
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
	outcome := wget.Wait(t)
	require.Positive(t, outcome.Status.ExitStatus(), outcome.Output)
	require.Contains(t, outcome.Output, "No data received")
}

package interop

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func preloaded(args ...string) []string {
	return append([]string{"env", "LD_PRELOAD=" + preload}, args...)
}

// startExample runs the HTTP example, and returns a source of its log's lines.
func startExample(t *testing.T) (nextLine func() string) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer w.Close()
	server := exec.CommandContext(t.Context(), os.Getenv(httpVariable), "-listen", net.JoinHostPort(os.Getenv("SDP_TEST_ADDR"), "0"))
	server.Stderr = w
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		_ = server.Wait() // the context has killed it
		_ = r.Close()
	})
	lines := bufio.NewScanner(r)
	return func() string {
		require.NoError(t, r.SetDeadline(time.Now().Add(testkit.Timeout)))
		require.True(t, lines.Scan(), "the server's log ended: %v", lines.Err())
		return lines.Text()
	}
}

func (g guest) testHTTP(t *testing.T) {
	const file = "/tmp/interop-body"
	size := testkit.Size(50<<20, 10<<20)
	nextLine := startExample(t)
	_, address, ok := strings.Cut(nextLine(), "listening on ")
	require.True(t, ok)
	for _, client := range [][]string{
		{"curl", "-q", "-fsS", "--noproxy", "*", "-D", "-", "-o", file},
		{"wget", "--no-config", "--no-proxy", "-qS", "--tries=1", "-O", file},
	} {
		t.Run(client[0], func(t *testing.T) {
			path := fmt.Sprintf("/bytes?n=%d&by=%s", size, client[0])
			header := g.Spawn(t, append(preloaded(client...), "http://"+address+path)...).Succeed(t)
			// The preload library falls back to TCP without a word.
			require.Regexp(t, ` rsocket \S+ GET `+regexp.QuoteMeta(path)+`$`, nextLine())
			require.Contains(t, header, fmt.Sprint("Content-Length: ", size))
			sum := strings.Fields(g.Spawn(t, "sha256sum", file).Succeed(t))[0]
			require.Contains(t, header, "X-Sha256: "+sum)
			g.Spawn(t, "rm", file).Succeed(t)
		})
	}
}

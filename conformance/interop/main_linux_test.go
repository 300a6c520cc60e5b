package interop

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

// The test binary runs three times: on the host, where it boots the guests; in one
// guest as the Go end of every connection; and in the other as an agent, which
// starts the C programs.
const (
	httpVariable = "SDP_TEST_HTTP" // the path of the HTTP example, set only for the Go end
	preload      = "/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so"
)

func TestMain(m *testing.M) {
	agent.Main()
	goleak.VerifyTestMain(m)
}

// A guest is the agent in the guest where the C programs run.
type guest struct{ *agent.Client }

func TestCPrograms(t *testing.T) {
	switch {
	case testkit.InGuest() && os.Getenv(httpVariable) != "":
		peer := guest{agent.Connect(t.Context(), t, os.Getenv("GUEST_SHARE"))}
		t.Run("killed", peer.testKilled) // This counts the device's objects, so it runs before others make any.
		t.Run("aborted", peer.testAborted)
		t.Run("rstream", peer.testRstream)
		t.Run("http", peer.testHTTP)
		t.Run("wrap", peer.testWrap)
	case os.Getenv("SDP_TEST_PAIR") == "1":
		bootPair(t)
	default:
		t.Skip("set SDP_TEST_PAIR=1 to boot two guests")
	}
}

func bootPair(t *testing.T) {
	run(t, exec.CommandContext(t.Context(), "../guest/image")) // installs rstream too
	for _, tool := range []string{"rstream", "curl", "wget", "sha256sum"} {
		_, err := exec.LookPath(tool)
		require.NoError(t, err)
	}
	require.FileExists(t, preload)
	server := filepath.Join(t.TempDir(), "http")
	run(t, exec.CommandContext(t.Context(), "go", "build", "-o", server, "../../examples/http"))

	share := t.TempDir()
	goEnd := agent.ShellQuote("env", httpVariable+"="+server, agent.Self(t).Path, "-test.v",
		"-test.run="+flag.Lookup("test.run").Value.String(), "-test.skip="+flag.Lookup("test.skip").Value.String())
	out := run(t, exec.CommandContext(t.Context(), "../guest/run", "--memory", "1G", "--timeout", "1800", "--share", share,
		"--pair", agent.ShellQuote(agent.CommandLine(t, share)...), goEnd))
	t.Log(out)
	require.Contains(t, out, "--- PASS: TestCPrograms ")
}

func run(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v:\n%s", cmd, out)
	return string(out)
}

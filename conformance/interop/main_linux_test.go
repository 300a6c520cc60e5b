package interop

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

// The test binary runs three times: on the host, which boots the guests; in one
// guest as the Go end of every connection; and in the other to start C programs.
const (
	roleVariable = "SDP_TEST_ROLE"
	httpVariable = "SDP_TEST_HTTP"
	preload      = "/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so"

	// patience bounds the wait for something that must happen.
	patience = time.Minute
)

func inGuestAs(role string) bool {
	return os.Getenv("SDP_TEST_GUEST") == "1" && os.Getenv(roleVariable) == role
}

func TestMain(m *testing.M) {
	if inGuestAs("c") {
		fmt.Fprintln(os.Stderr, serveLauncher())
		os.Exit(1)
	}
	goleak.VerifyTestMain(m)
}

func TestCPrograms(t *testing.T) {
	switch {
	case inGuestAs("go"):
		peer := dialLauncher(t)
		t.Run("killed", peer.testKilled) // first, while the device is as it booted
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

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

func bootPair(t *testing.T) {
	run(t, exec.CommandContext(t.Context(), "../guest/image")) // installs rstream too
	for _, tool := range []string{"rstream", "curl", "wget", "sha256sum"} {
		_, err := exec.LookPath(tool)
		require.NoError(t, err)
	}
	require.FileExists(t, preload)
	self, err := os.Executable()
	require.NoError(t, err)
	server := filepath.Join(t.TempDir(), "http")
	run(t, exec.CommandContext(t.Context(), "go", "build", "-o", server, "../../examples/http"))

	out := run(t, exec.CommandContext(t.Context(), "../guest/run", "--memory", "1G", "--pair",
		fmt.Sprintf("%s=c %s", roleVariable, quote(self)),
		fmt.Sprintf("%s=go %s=%s %s -test.v -test.run=%s -test.skip=%s", roleVariable, httpVariable, quote(server), quote(self),
			quote(flag.Lookup("test.run").Value.String()), quote(flag.Lookup("test.skip").Value.String()))))
	t.Log(out)
	require.Contains(t, out, "--- PASS: TestCPrograms ")
}

func run(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v:\n%s", cmd, out)
	return string(out)
}

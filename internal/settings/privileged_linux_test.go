package settings

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// The kernel treats a program whose real and effective groups differ as it does a set-group-ID one.
func TestAPrivilegedProgramDoesNotQuoteTheFile(t *testing.T) {
	const stage = "SDP_TEST_PRIVILEGED"
	switch os.Getenv(stage) {
	case "change":
		t.Setenv(stage, "read")
		require.NoError(t, errors.Join(syscall.Setregid(os.Getegid()+1, -1), syscall.Exec("/proc/self/exe", os.Args, os.Environ())))
	case "read":
		_, err := Read()
		fmt.Println(err)
		return
	}
	if os.Geteuid() != 0 {
		testkit.Need(t, "root", os.ErrPermission)
	}
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env = []string{stage + "=change", "GORACE=atexit_sleep_ms=0", "SDP_RULES=@" + writeRules(t, "dial * tcp\nswordfish\n")}
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "is not valid: line 2 is not a rule")
	assert.NotContains(t, string(output), "swordfish")
}

//go:build linux && cgo

package verbs

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestChangedIdentity(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("changing ids needs root")
	}
	if os.Getenv("SDP_TEST_CHILD") == "" {
		cmd := exec.CommandContext(t.Context(), must(os.Executable())(t), "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), "SDP_TEST_CHILD=1")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Contains(t, string(out), "--- PASS: "+t.Name())
		return
	}
	h := thisHost
	if os.Getenv("SDP_TEST_ADDR") == "" {
		h = fakeHost(t, map[string]string{"infiniband/card0/node_type": "1: CA"})
		for _, dir := range []string{filepath.Dir(h.class), h.class, filepath.Join(h.class, "infiniband")} {
			require.NoError(t, os.Chmod(dir, 0o755))
		}
	}
	require.NoError(t, checkIdentity())
	const other, same = 54321, -1
	for _, ids := range [][4]int{{other, same, same, same}, {same, other, same, same}, {same, same, other, same}, {same, same, same, other}} {
		uid, gid, egid := os.Getuid(), os.Getgid(), os.Getegid()
		require.NoError(t, syscall.Setresgid(ids[2], ids[3], same))
		require.NoError(t, syscall.Setresuid(ids[0], ids[1], same))
		_, _, openErr := h.openManager()
		infos, listErr := h.devices()
		require.NoError(t, syscall.Setresuid(uid, 0, same))
		require.NoError(t, syscall.Setresgid(gid, egid, same))
		require.NotEmpty(t, infos)
		for _, err := range []error{openErr, listErr, infos[0].Err} {
			require.ErrorIs(t, err, ErrPermission)
			require.ErrorContains(t, err, "start the program as that user")
		}
	}
}

func TestRefusedCallHasTheHint(t *testing.T) {
	err := pinError("register", syscall.EACCES)
	require.ErrorIs(t, err, syscall.EACCES)
	require.ErrorContains(t, err, "start the program as that user")
}

package testkit

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCgroupVersions(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(root, "cpu", "job"), 0o777))
	require.NoError(t, os.MkdirAll(filepath.Join(root, "user", "shell"), 0o777))
	require.NoError(t, os.WriteFile(filepath.Join(root, "user", "cgroup.subtree_control"), []byte("cpu memory\n"), 0o666))
	for membership, want := range map[string]struct{ parent, file, quota string }{
		"3:cpuset:/\n2:cpu,cpuacct:/job\n0::/user/shell\n": {"cpu/job", "cpu.cfs_quota_us", "140000"},
		"0::/user/shell\n": {"user", "cpu.max", "140000 100000"},
	} {
		g, err := hierarchy{root, membership}.createWithQuota(1.4)
		require.NoError(t, err)
		assert.Equal(t, filepath.Join(root, want.parent), filepath.Dir(g.Dir))
		quota, err := os.ReadFile(filepath.Join(g.Dir, want.file))
		require.NoError(t, err)
		assert.Equal(t, want.quota, string(quota))
	}
	for _, membership := range []string{"", "0::/\n", "1:cpu:/elsewhere\n"} {
		_, err := hierarchy{root, membership}.createWithQuota(1.4)
		assert.ErrorIs(t, err, ErrNoCgroup, membership)
	}
}

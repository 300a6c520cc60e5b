package verbs

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLosingSysfsIsNotRemoval(t *testing.T) {
	class := filepath.Join(t.TempDir(), "infiniband_verbs")
	d := &Device{info: contextInfo{sysPath: filepath.Join(class, "uverbs0")}}
	require.False(t, d.gone(), "sysfs is out of sight")
	require.NoError(t, os.MkdirAll(d.info.sysPath, 0o700))
	require.False(t, d.gone(), "the device is there")
	require.NoError(t, os.Remove(d.info.sysPath))
	require.True(t, d.gone(), "the device has left its class")
}

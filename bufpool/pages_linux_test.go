package bufpool_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/bufpool"
)

// vmFlags returns the kernel's flags for the mapping that holds addr, if any.
func vmFlags(t *testing.T, addr uintptr) []string {
	t.Helper()
	smaps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	inside := false
	for line := range strings.Lines(string(smaps)) {
		var from, to uintptr
		if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err == nil {
			inside = from <= addr && addr < to
		} else if inside && strings.HasPrefix(line, "VmFlags:") {
			return strings.Fields(line)
		}
	}
	return nil
}

func TestMappingIsNotInheritedAndGoesAtClose(t *testing.T) {
	r, err := bufpool.NewRegion(bufpool.NewBudget(plenty), new(registrar).register, 1)
	require.NoError(t, err)
	addr := address(r.Bytes())
	require.Contains(t, vmFlags(t, addr), "dc")
	require.NoError(t, r.Close())
	require.NotContains(t, vmFlags(t, addr), "dc")
}

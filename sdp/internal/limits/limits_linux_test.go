package limits

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFilesInProcAreReadWhole(t *testing.T) {
	want, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	require.NoError(t, err)
	low, high := EphemeralPorts()
	require.Equal(t, string(want), fmt.Sprintf("%d\t%d\n", low, high))
	require.Len(t, Numbers("/proc/sys/net/ipv4/ip_local_port_range"), 2)
}

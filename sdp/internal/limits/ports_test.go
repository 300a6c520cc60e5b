package limits

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSourcePortsAvoidTheEphemeralRange(t *testing.T) {
	p := NewPortPicker(1024, 32768, 61000-32768)
	p.next.Store(0) // so that the counter does not wrap
	seen := map[uint16]bool{}
	for range 1 << 16 {
		port := p.Pick()
		require.True(t, port >= 1024 && port < 32768 || port >= 61000, port)
		seen[port] = true
	}
	require.Len(t, seen, 32768-1024+65536-61000)
}

func TestAPickerMayHaveOnePortOrNone(t *testing.T) {
	require.EqualValues(t, 65535, NewPortPicker(65535, 0, 0).Pick())
	require.Zero(t, NewPortPicker(1<<16, 0, 0).Pick())
}

package spin

import (
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestBlockOnGivesUpItsProcessorForThePoller(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	raw, err := w.SyscallConn()
	require.NoError(t, err)

	// The runtime may take an event first, or interrupt the call, so each try raises another.
	giveUp := time.Now().Add(time.Minute)
	for expired := false; !expired; {
		require.NoError(t, raw.Control(func(fd uintptr) { _, err = unix.Write(int(fd), []byte{1}) }))
		require.NoError(t, err)
		var first, second bool
		first, second, expired = BlockOn(-1, -1, time.Minute)
		require.True(t, time.Now().Before(giveUp), "the poller's events did not end it")
		assert.False(t, first || second)
	}
}

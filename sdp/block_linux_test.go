package sdp

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// expectingToBlock returns a connection whose next Read would go straight to the device, and whose peer has sent "b".
func expectingToBlock(t *testing.T, fx *fixture) *Conn {
	c, s := fx.pair(t)
	testkit.Eventually(t, "a Read to block", func() bool {
		for i := 0; i < 100 && !c.c.in.waiter.WouldBlock(); i++ { // Blocks that fail are paused for many waits.
			sent := make(chan error, 1)
			time.AfterFunc(100*time.Microsecond, func() { _, err := s.Write([]byte("-")); sent <- err })
			must[int](t)(c.Read(make([]byte, 1)))
			require.NoError(t, <-sent)
		}
		return c.c.in.waiter.WouldBlock()
	})
	must[int](t)(s.Write([]byte("b")))
	testkit.Eventually(t, "the byte", func() bool { return c.c.stream.Ready(transport.In) })
	return c
}

func TestAReadThatExpectsToBlockKeepsToTheRules(t *testing.T) {
	t.Setenv("SDP_SPIN", "0")
	withAndWithoutCompanion(t, func(t *testing.T, fx *fixture) {
		c, got := expectingToBlock(t, fx), make([]byte, 2)
		c.c.in.state.Or(expired) // A deadline's Wake would hide a missing check, but may have been used up.
		_, err := c.Read(got)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)

		c.c.in.state.And(^expired)
		c.c.in.ahead = []byte("a") // as RawConn.Read leaves it
		must[int](t)(io.ReadFull(c, got))
		require.Equal(t, "ab", string(got))
	})
}

package rsocket

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// A whole backlog of peers may each send a byte and leave.
func TestAConnectionThatIsDownKeepsOnlyItsUnreadBytes(t *testing.T) {
	c := &Conn{in: inbox{ring: make([]byte, ringSize)}}
	c.read, c.received = ringSize-2, ringSize+1
	copy(c.in.ring[ringSize-2:], "ab")
	copy(c.in.ring, "c")
	c.spill()
	require.Equal(t, "abc", string(c.Next()))
	require.Less(t, cap(c.in.ring), 64)
}

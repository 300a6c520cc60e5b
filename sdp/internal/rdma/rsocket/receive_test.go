package rsocket

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/fabric"
)

// A whole backlog of peers may each send a byte and leave.
func TestALinkThatIsDownKeepsOnlyItsUnreadBytes(t *testing.T) {
	c := &conn{Link: &fabric.Link{}, in: inbox{ring: make([]byte, ringSize)}}
	c.read, c.received = ringSize-2, ringSize+1
	copy(c.in.ring[ringSize-2:], "ab")
	copy(c.in.ring, "c")
	c.spill()
	require.Equal(t, "abc", string(c.next()))
	require.Less(t, cap(c.in.ring), 64)
}

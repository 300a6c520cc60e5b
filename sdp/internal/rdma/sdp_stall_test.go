package rdma

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/verbs"
)

// A path that drops only large packets goes on delivering the peer's small messages.
func TestMessagesFromThePeerHideNoStall(t *testing.T) {
	c := &sdpConn{m: sdpwire.NewMachine(&sdpwire.Standard)}
	for c.m.RecvsToPost() > 0 {
		c.m.Posted(0)
	}
	hello := c.m.Hello(sdpwire.KindHello)
	c.m.Start(hello)
	c.watch.awaited = true
	for tick := uint32(1); tick <= ticksPerStall-2; tick++ {
		b := &buffer{data: make([]byte, sdpwire.HeaderLen)}
		h := sdpwire.Header{Kind: sdpwire.KindData, Len: sdpwire.HeaderLen, Seq: tick, Bufs: hello.Bufs, Window: hello.Window}
		h.Put(b.data)
		*c.in.posted.push() = b
		require.NoError(t, c.Complete(&verbs.Completion{ID: recvID, Len: sdpwire.HeaderLen}))
		require.Equal(t, tick == ticksPerStall-2, c.watch.stalled(), "at tick %d", tick)
	}
}

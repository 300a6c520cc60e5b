package companion

import (
	"io"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Read takes no lock on a path, so the path may be left between its choice and its read.
func TestAReadThatRacesAMoveMakesRoomForTheCompanion(t *testing.T) {
	r := newRig(t, newConfig(t))
	r.Tune(transport.Tuning{ReadBuffer: 4})
	r.first.arrive("full")
	r.first.beforeRead = func() {
		r.say(header(frameLeave, 0, 0))
		r.await("the path to be left", func() bool { return !r.m.up })
		r.say(dataAt(4, " again"), endAt(10))
		r.await("the frame to wait for room", func() bool { return r.m.payload > 0 })
	}
	r.requireStream("full again")
}

func TestAPeerThatNeverReadsTheCompanionGetsNoEndlessPaths(t *testing.T) {
	r := newRig(t, newConfig(t))
	require.NoError(t, r.socket.tcp.SetWriteBuffer(64<<10))
	require.NoError(t, r.peer.SetReadBuffer(64<<10))
	megabyte := make([]byte, 1<<20)
	for number := uint32(1); ; number++ {
		n, err := r.Write(megabyte)
		require.NoError(t, err)
		require.Len(t, megabyte, n)
		if r.offer(number) == nil {
			break
		}
		require.Less(t, number, uint32(8), "each path leaves a megabyte in our memory")
		r.say(header(frameMove, number, 0))
		r.await("the move", func() bool { return r.m.sending })
	}
}

// A peer that closes disconnects first, and on a busy host its Close frame can be late.
func TestADisconnectIsReportedAsAMoveUnlessThePeerHasClosed(t *testing.T) {
	for name, c := range map[string]struct {
		then  []byte
		moves int32
	}{
		"Close":   {header(frameClose, 0, 0), 0},
		"Leave":   {header(frameLeave, 0, 0), 1},
		"silence": {nil, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var moves atomic.Int32
			config := newConfig(t)
			config.Stall = time.Second
			config.Moved = func(netip.AddrPort, transport.Move, error) { moves.Add(1) }
			r := newRig(t, config)
			r.onPathFailed(r.path)
			r.await("the move", r.onTCP.Load)
			r.say(c.then)
			r.await("the report to be made or dropped", func() bool { return r.unreported == nil })
			require.Equal(t, c.moves, moves.Load())
		})
	}
}

// A device can vanish with bytes that the peer has seen complete, and the peer may have nothing
// more to send that would show it.
func TestAFaultBeforeThePeersMoveIsAnnouncedAfterIt(t *testing.T) {
	r := newRig(t, newConfig(t))
	next := r.offer(1)
	next.fault = transport.DeviceFailed
	r.onPathFailed(r.path)
	r.say(header(frameMove, 1, 0))
	got := make([]byte, frameLen)
	_, err := io.ReadFull(r.peer, got)
	require.NoError(t, err)
	require.Equal(t, header(frameLeave, 1, 0), got)
}

func TestALoanThatMeetsThePeersCloseIsNoMove(t *testing.T) {
	config := newConfig(t)
	config.Moved = func(netip.AddrPort, transport.Move, error) { t.Error("a move was reported") }
	r := newRig(t, config)
	_, err := r.Reserve()
	require.NoError(t, err)
	r.onPathFailed(r.path)
	require.NoError(t, r.Commit(1))
	r.say(header(frameClose, 0, 0))
	r.await("the report to be dropped", func() bool { return r.unreported == nil })
}

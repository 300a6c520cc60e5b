package companion

import (
	"testing"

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

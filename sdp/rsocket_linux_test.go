package sdp

import (
	"testing"

	"github.com/sdpnet/sdpnet/sdp/internal/fakecard"
)

func TestConformanceFakeCardRsocket(t *testing.T) {
	for name, f := range map[string]fake{
		"ordinary":  {card: ordinary},
		"no inline": {card: fakecard.Options{Deferred: true, WithholdFlush: true, LateEstablished: true}},
	} {
		t.Run(name, func(t *testing.T) { f.rig(t, Rsocket).conform(t, nil) })
	}
}

func TestConformanceDeviceRsocket(t *testing.T) {
	deviceRig(t, Rsocket, "SDP_TEST_ADDR").conform(t, nil)
}

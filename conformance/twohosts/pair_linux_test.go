package twohosts

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit/agent"
)

func TestMain(m *testing.M) {
	agent.Main()
	goleak.VerifyTestMain(m)
}

// TestPair holds all the cases that need no capture, so that they share a boot.
// Each has its own processes, and leaves the wire and the devices as they were.
func TestPair(t *testing.T) {
	p := boot(t)
	t.Run("HTTP", p.testHTTP)
	t.Run("BothUseSDP", p.testBothUseSDP)
	t.Run("Curl", p.testCurl)
	t.Run("PlainServer", p.testPlainServer)
	t.Run("ListenAddress", p.testListenAddress)
	t.Run("SamePortHere", p.testSamePortHere)
	t.Run("Loss", p.testLoss)
	t.Run("PeerKilled", p.testPeerKilled)
	t.Run("ExitAfterClose", p.testExitAfterClose)
	t.Run("LinkCut", p.testLinkCut)
	t.Run("DeviceRemovedUnderTraffic", p.testDeviceRemovedUnderTraffic)
	t.Run("DeviceGone", p.testDeviceGone)
}

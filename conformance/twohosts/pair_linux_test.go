package twohosts

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/testkit"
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
	t.Run("LinkCutWithoutTCP", p.testLinkCutWithoutTCP)
	t.Run("DeviceRemovedWithoutTCP", p.testDeviceRemovedWithoutTCP)
	t.Run("DeviceGone", p.testDeviceGone)

	// These mostly wait, and each has an address of its own for its faults.
	together(t, cases{"Outage": p.testOutage, "SameProgram": p.testSameProgram, "FloatingAddress": p.testFloatingAddress})
	together(t, cases{"AddressRemoved": p.testAddressRemoved, "LargePacketsDropped": p.testLargePacketsDropped, "Verify": p.testVerify})
	// These time something, fill the wire or change a whole host, so they run alone.
	t.Run("RDMACut", p.testRDMACut)
	t.Run("Conns", p.testConns)
	t.Run("DeviceReset", p.testDeviceReset)
	if testkit.Long() { // These have short forms on the fake device.
		t.Run("OtherDevice", p.testOtherDevice)
		t.Run("MTUMismatch", p.testMTUMismatch)
		t.Run("Capacity", p.testCapacity)
	}
	t.Run("LinkChanged", p.testLinkChanged)
	t.Run("PoorPath", p.testPoorPath)
	t.Run("SlowPath", p.testSlowPath)
	t.Run("PeerUnreachable", p.testPeerUnreachable)
	t.Run("Ports", p.testPorts)
	together(t, cases{"Takeover": p.testTakeover, "SilentHost": p.testSilentHost, "DialWait": p.testDialWait})
	t.Run("ServerKilled", p.testServerKilled)
	t.Run("DeviceComesLater", p.testDeviceComesLater)
	t.Run("PlainServerIsCheap", p.testPlainServerIsCheap)
	t.Run("Soak", p.testSoak)
}

package conformance_test

import (
	"net"
	"testing"

	"github.com/sdpnet/sdpnet/conformance"
)

// Call Run from a test of your own, with your Listen and Dial in place of those
// of package net.
func ExampleRun() {
	testConformance := func(t *testing.T) {
		conformance.Run(t, conformance.Network{
			Listen: net.Listen,
			Dial:   new(net.Dialer).DialContext,
			Check: func(t *testing.T, c net.Conn) {
				if _, ok := c.(*net.TCPConn); !ok {
					t.Fatalf("got a %T", c)
				}
			},
			Differences: map[string]string{
				"CloseWithUnreadData": "our tunnel cannot carry a reset",
			},
		})
	}
	_ = testConformance // in a _test.go file, this is func TestConformance
}

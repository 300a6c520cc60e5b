package twohosts

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/internal/testkit/agent"
	"github.com/sdpnet/sdpnet/sdp"
)

// TestIWARP runs the cases of TestPair that need no companion, on software iWARP, and those
// about the TCP port, which that device takes for itself.
func TestIWARP(t *testing.T) {
	if os.Getenv("GUEST_DEVICE") != "siw" {
		t.Skip("set GUEST_DEVICE=siw and SDP_TEST_PAIR=1 to boot two guests with software iWARP")
	}
	p := boot(t)
	for _, g := range []*guest{p.a, p.b} {
		g.device, g.wrapper = "siw", withoutTCP
	}
	t.Run("HTTP", p.testHTTP)
	t.Run("BothUseSDP", p.testBothUseSDP)
	t.Run("PeerKilled", p.testPeerKilled)
	t.Run("TCPKeepsItsPort", p.testTCPKeepsItsPort)
	t.Run("AddressComesLater", p.testAddressComesLater)
	t.Run("DeviceRemoved", p.testDeviceRemovedWithoutTCP)
	if testkit.Long() {
		t.Run("Loss", p.testLoss)
		t.Run("ExitAfterClose", p.testExitAfterClose)
		t.Run("OutlastsACut", p.testOutlastsACut)
	}
}

// testTCPKeepsItsPort has listeners with the default transports, whose device is there or comes later.
func (p *pair) testTCPKeepsItsPort(t *testing.T) {
	server, client := p.a.spawn(t, "env", "SDP_TRANSPORTS="), p.b.spawn(t, "env", "SDP_TRANSPORTS=")
	before := server.listen(t, anywhere)
	restore := p.a.removeDevice(t)
	during := server.listen(t, anywhere)
	restore()
	for _, l := range []*listener{before, during} {
		client.dial(t, l, l.at(a4)).requireFallback(t, "wrong-device")
		client.connect(t, l, a6, sdp.TCP).exchange(t, 1000)
		l.requireNoStrays(t)
	}

	// Even a listener that may have the device leaves another program its port.
	alone := p.a.spawn(t)
	taken := agent.Listen.Start(alone, agent.Endpoint{Network: "tcp", Address: fmt.Sprint(":", before.port)}).Reply(t)
	require.Equal(t, syscall.EADDRINUSE, taken.Errno, taken.Err)
	client.connect(t, before, a4, sdp.TCP)

	named := p.a.spawn(t, "env", "SDP_TRANSPORTS=", "SDP_DEVICE=siw0")
	greet.Call(t, named, Greeter{Address: ":7000"})
	require.Contains(t, lacks.Start(named, sdp.RDMA).Reply(t).Err, "siw0 needs the TCP port for itself")
}

func (p *pair) testAddressComesLater(t *testing.T) {
	l, client := p.serverAndClient(t)
	for _, prefix := range []string{"192.0.2.11/24", "2001:db8::11/64"} {
		host := netip.MustParsePrefix(prefix).Addr()
		remove := p.a.Change(t, "ip address add "+prefix+" dev eth0 preferred_lft 0", "ip address del "+prefix+" dev eth0")
		awaitSocket := func(want bool) {
			testkit.EventuallyNoError(t, func() error {
				if sockets := p.a.Run(t, "ss -Htln").Value; strings.Contains(sockets, l.at(host).Address) != want {
					return errors.New("the listening sockets are: " + sockets)
				}
				return nil
			})
		}
		awaitSocket(true)
		client.connect(t, l, host, sdp.RDMA).exchange(t, 1000)
		remove()
		awaitSocket(false)
	}
	l.requireNoStrays(t)
}

// testOutlastsACut cuts the link for longer than RoCE would bear. An iWARP connection has TCP's patience.
func (p *pair) testOutlastsACut(t *testing.T) {
	p.emulate(t)
	l, client := p.serverAndClient(t)
	k := client.connect(t, l, a4, sdp.RDMA)
	traffic := bothWays(gentle, k)
	traffic.awaitProgress(t)
	p.lose(t, 100)
	p.b.Run(t, "sleep 6")
	p.lose(t, 0)
	traffic.awaitProgress(t)
	t.Logf("%+v", traffic.finish(t))
}

package sdp

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/conformance"
	"github.com/sdpnet/sdpnet/sdp/internal/fakecard"
)

func (r *rig) conform(t *testing.T, differences map[string]string) {
	conformance.Run(t, conformance.Network{
		Listen: func(network, address string) (net.Listener, error) {
			return r.listenConfig().Listen(context.Background(), network, address)
		},
		Dial:        r.dialer().DialContext,
		Host:        r.host,
		Check:       func(t *testing.T, c net.Conn) { require.Equal(t, r.want.String(), TransportOf(c).String()) },
		Slow:        emulated(),
		Differences: differences,
	})
}

func TestConformanceTCP(t *testing.T) {
	// The dialler tries everything, and the listener is on all but one.
	r := localRig(TCP)
	r.allowed = []Transport{TCP, RDMA}
	r.conform(t, nil)
}

func TestConformanceSharedMemory(t *testing.T) {
	r := localRig(SharedMemory)
	r.allowed = nil
	r.conform(t, nil)
}

func TestConformanceFakeCard(t *testing.T) {
	for name, f := range map[string]fake{
		"ordinary":            {card: fakecard.Options{Inline: 236, Vectors: 2}},
		"no inline, in 6 MiB": {card: fakecard.Options{Deferred: true, WithholdFlush: true, LateEstablished: true}, budget: 6 << 20},
		"iWARP":               {card: fakecard.Options{IWARP: true, Inline: 48, Deferred: true, PurgeOnClose: true}},
	} {
		t.Run(name, func(t *testing.T) { f.rig(t, RDMA).conform(t, nil) })
	}
}

func TestConformanceDevice(t *testing.T) { deviceRig(t, RDMA, "SDP_TEST_ADDR").conform(t, nil) }

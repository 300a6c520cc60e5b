package sdp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/conformance"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
)

func (fx *fixture) conform(t *testing.T, differences map[string]string) {
	conformance.Run(t, fx.conformanceNetwork(differences))
}

func (fx *fixture) conformanceNetwork(differences map[string]string) conformance.Network {
	return conformance.Network{
		Listen: func(network, address string) (net.Listener, error) {
			return fx.listenConfig().Listen(context.Background(), network, address)
		},
		Dial: fx.dialUnhurried,
		Host: fx.host,
		Check: func(t *testing.T, c net.Conn) {
			if got := TransportOf(c); got != fx.want {
				t.Fatalf("%v to %v is on %v, not %v\nclient: %+v\nserver: %+v", c.LocalAddr(), c.RemoteAddr(), got, fx.want, fx.client.stats(), fx.server.stats())
			}
		},
		Slow:        testkit.InGuest(),
		Differences: differences,
	}
}

// dialUnhurried turns a dial that settled for TCP, because a near deadline cut the wait for its
// proof short, into one that ran out of time. The suite then gives the next dial longer.
func (fx *fixture) dialUnhurried(ctx context.Context, network, address string) (net.Conn, error) {
	deadline, limited := ctx.Deadline()
	hurried := limited && time.Until(deadline)/2 < proofPatience
	d := fx.dialer()
	d.DialWait = testkit.Timeout // By default a dial may settle for TCP after a second, which a loaded host can take.
	c, err := d.DialContext(ctx, network, address)
	if err != nil || !hurried || fx.want == TCP || TransportOf(c) != TCP {
		return c, err
	}
	_ = c.Close()
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestConformanceTCP(t *testing.T) {
	// The dialler tries everything, and the listener is on all but one.
	fx := localFixture(TCP)
	fx.allowed = []Transport{TCP, RDMA}
	fx.conform(t, nil)
}

func TestConformanceSharedMemory(t *testing.T) {
	fx := localFixture(SharedMemory)
	fx.allowed = nil
	fx.conform(t, nil)
}

func TestConformanceFake(t *testing.T) {
	for name, f := range map[string]fakeSetup{
		"ordinary":            {device: fake.Options{Inline: 236, Vectors: 2}},
		"no inline, in 6 MiB": {device: fake.Options{Deferred: true, WithholdFlush: true, LateEstablished: true}, budget: 6 << 20},
		"iWARP":               {device: fake.Options{IWARP: true, Inline: 48, Deferred: true, PurgeOnClose: true}},
	} {
		t.Run(name, func(t *testing.T) { f.fixture(t, RDMA).conform(t, nil) })
	}
}

func TestConformanceFakeWithCompanion(t *testing.T) {
	fx := fakeSetup{device: fake.Options{Inline: 236, Deferred: true}}.fixture(t, RDMA)
	fx.allowed = []Transport{RDMA, TCP}
	fx.conform(t, nil)
}

func TestConformanceDevice(t *testing.T) {
	conformOnDevice(t, deviceFixture(t, RDMA, "SDP_TEST_ADDR").withCompanion(t))
}

func TestConformanceDeviceWithoutCompanion(t *testing.T) {
	conformOnDevice(t, deviceFixture(t, RDMA, "SDP_TEST_ADDR"))
}

// conformOnDevice runs the suite, and checks that it leaves nothing in the kernel.
func conformOnDevice(t *testing.T, fx *fixture) {
	ln := fx.listen(t)
	c, s := fx.connect(t, ln, fx.want)
	require.ElementsMatch(t, resourceKinds, slices.Collect(maps.Keys(kernelResources(t))), "rdma res show misses what is open")
	require.NoError(t, errors.Join(c.Close(), s.Close(), ln.Close()))

	fx.conform(t, nil)
	testkit.EventuallyNoError(t, func() error {
		if left := kernelResources(t); len(left) > 0 {
			return fmt.Errorf("rdma res show still has resources of this process: %v", left)
		}
		return nil
	})
}

// librdmacm keeps its context open for good, so contexts aren't counted.
var resourceKinds = []string{"pd", "mr", "cq", "qp", "cm_id"}

// kernelResources counts this process's RDMA resources, of the kinds that it has.
func kernelResources(t *testing.T) map[string]int {
	// It goes by the program's name, since the pid that rdma shows is a thread's.
	name, err := os.ReadFile("/proc/self/comm")
	require.NoError(t, err)
	counts := map[string]int{}
	for _, kind := range resourceKinds {
		out, err := exec.Command("rdma", "res", "show", kind).CombinedOutput()
		require.NoError(t, err, "rdma res show %s, of iproute2: %s", kind, out)
		if n := strings.Count(string(out), " comm "+strings.TrimSpace(string(name))); n > 0 {
			counts[kind] = n
		}
	}
	return counts
}

package cm

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

var (
	bothFamilies = netip.MustParseAddrPort("[::]:80")
	otherService = netip.MustParseAddrPort("127.77.1.1:80")
)

// besideTCP is a listener that also has TCP clients.
func besideTCP(addr netip.AddrPort, devices ...string) transport.ListenConfig {
	allowed := settings.RDMA.Only() | settings.TCP.Only()
	return transport.ListenConfig{Addr: addr, Backlog: 16, Config: transport.Config{Allowed: allowed, Devices: devices}}
}

func (n *node) awaitTakenFromTCP(t *testing.T, want ...netip.AddrPort) {
	t.Helper()
	slices.SortFunc(want, netip.AddrPort.Compare)
	testkit.EventuallyNoError(t, func() error {
		if got := slices.SortedFunc(slices.Values(n.fake.TakenFromTCP()), netip.AddrPort.Compare); !slices.Equal(got, want) {
			return fmt.Errorf("iWARP listens at %v, not %v", got, want)
		}
		return nil
	})
}

func TestAListenerKeepsOffIWARPWhereThatWouldTakeClients(t *testing.T) {
	fx := newFixture(t, fake.Options{IWARP: true})
	for _, addr := range []netip.AddrPort{service, wildcard, bothFamilies} {
		shared := besideTCP(addr, "fake0")
		shared.SharedPort = true
		for why, config := range map[string]transport.ListenConfig{"name it in SDP_DEVICE": besideTCP(addr), "that share it": shared} {
			_, err := fx.server.Listen(config, fx.serve)
			require.ErrorIs(t, err, ErrWrongDevice)
			require.ErrorContains(t, err, why)
		}
	}
}

func TestAWildcardOnIWARPHasAnIDForEachAddressAndSaysWhatItCosts(t *testing.T) {
	fx := newFixture(t, fake.Options{IWARP: true})
	fx.server.fake.AddDevice("unnamed", otherService.Addr())
	ln := fx.listen(besideTCP(bothFamilies, "fake0"))
	assert.ElementsMatch(t, []netip.AddrPort{service, service6}, fx.server.fake.TakenFromTCP())
	require.ErrorContains(t, receive(t, fx.server.faults), "unless iwpmd runs")
	assert.Empty(t, fx.server.faults)
	fx.connect(ln, Route{Remote: service})
	fx.connect(ln, Route{Remote: service6})
	require.NoError(t, ln.Close())

	only6 := besideTCP(bothFamilies, "fake0")
	only6.V6Only = true
	fx.listen(only6)
	assert.Equal(t, []netip.AddrPort{service6}, fx.server.fake.TakenFromTCP())
}

func TestAWildcardOnIWARPFollowsAddressesAndDevices(t *testing.T) {
	fx := newFixture(t, fake.Options{IWARP: true})
	host, added := fx.server.fake, netip.MustParseAddrPort("127.77.0.9:80")
	ln := fx.listen(besideTCP(wildcard, "fake0", "later")).(*Listener)

	host.AddAddr("fake0", added.Addr())
	host.AddDevice("later", otherService.Addr())
	fx.server.awaitTakenFromTCP(t, service, added, otherService)
	fx.connect(ln, Route{Remote: otherService})

	host.AddDevice("unnamed")
	host.MoveAddr(added.Addr(), "unnamed")
	fx.server.awaitTakenFromTCP(t, service, otherService)

	host.RemoveDevice("fake0")
	host.RemoveDevice("later")
	require.Error(t, ln.Err())
	host.RestoreDevice("fake0")
	testkit.Eventually(t, "a dial to get through", func() bool {
		_, err := fx.dial(Route{})
		return err == nil
	})
	fx.accept(ln)
	require.NoError(t, ln.Err())
}

func TestAWildcardKeepsRoCEBesideAnIWARPDevice(t *testing.T) {
	t.Parallel()
	for name, comesLater := range map[string]bool{"that is there": false, "that comes later": true} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, fake.Options{})
			if !comesLater {
				fx.server.fake.AddIWARPDevice("iwarp", otherService.Addr())
			}
			ln := fx.listen(besideTCP(wildcard)).(*Listener)
			if comesLater {
				fx.server.fake.AddIWARPDevice("iwarp", otherService.Addr())
				fx.server.awaitTakenFromTCP(t)
			}
			require.NoError(t, ln.Err())
			assert.Empty(t, fx.server.fake.TakenFromTCP())
			fx.connect(ln, Route{})
		})
	}
}

func TestAPortThatTheKernelChoosesIsNotTakenFromTCP(t *testing.T) {
	fx := newFixture(t, fake.Options{IWARP: true})
	ln, port, err := fx.server.ListenOnAnyPort(besideTCP(netip.MustParseAddrPort("[::]:0"), "fake0"), fx.serve)
	require.NoError(t, err)
	defer ln.Close()
	assert.Empty(t, fx.server.fake.TakenFromTCP())
	assert.Empty(t, fx.server.faults)
	fx.connect(ln, Route{Remote: netip.AddrPortFrom(service.Addr(), port)})
	fx.connect(ln, Route{Remote: netip.AddrPortFrom(service6.Addr(), port)})
}

func TestAWildcardOnIWARPWantsThePortOnEveryAddress(t *testing.T) {
	fx := newFixture(t, fake.Options{IWARP: true})
	fx.listen(transport.ListenConfig{Addr: service6})
	_, err := fx.server.Listen(transport.ListenConfig{Addr: bothFamilies, Backlog: 1}, fx.serve)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	assert.Equal(t, []netip.AddrPort{service6}, fx.server.fake.TakenFromTCP())
}

func TestAListenerOnARoCEAddressIsNotTakenForOneOnIWARP(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	fx.server.fake.AddIWARPDevice("iwarp", otherService.Addr())
	for addr, want := range map[netip.AddrPort]bool{service: false, otherService: true, wildcard: true} {
		assert.Equal(t, want, fx.server.MayListenOnIWARP(transport.ListenConfig{Addr: addr}), "%v", addr)
	}
}

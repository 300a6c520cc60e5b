package rdma_test

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/peers"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A dialler is a driver on a fake network where nothing listens, so that a host answers by refusing.
// It makes no TCP connection.
type dialler struct {
	*rdma.Driver
	t       *testing.T
	network *fake.Network
	fake    *fake.Host
	from    netip.Addr
}

var (
	own4, near = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	distant    = netip.MustParseAddr("203.0.113.9")
)

// newDialler makes the test a parallel one.
func newDialler(t *testing.T, device fake.Options) *dialler {
	t.Parallel()
	d := &dialler{t: t, network: fake.NewNetwork()}
	d.fake = faketest.AddHost(t, d.network, device, own4)
	d.Driver = rdma.NewDriver(rdma.Config{Host: d.fake, Peers: &peers.Table{}, Manager: cm.Config{
		MaxPinned: 1 << 30, Account: &faketest.Account{}, Fault: func(netip.AddrPort, error) {},
	}})
	t.Cleanup(func() { d.fake.FailOpen(verbs.ErrNoDevice) }) // so that probes leave the device alone
	return d
}

func (d *dialler) dial(ctx context.Context, to netip.Addr, wait time.Duration) error {
	_, err := d.Dial(ctx, transport.DialConfig{
		Config: transport.Config{Allowed: settings.AllTransports},
		Local:  netip.AddrPortFrom(d.from, 0), Remote: netip.AddrPortFrom(to, 80), Wait: wait,
	})
	return err
}

// require checks why a dial fails, and returns how long it has waited in vain.
func (d *dialler) require(want transport.Reason, to netip.Addr, wait time.Duration) time.Duration {
	d.t.Helper()
	err := d.dial(d.t.Context(), to, wait)
	require.Equal(d.t, want.String(), transport.ReasonOf(err).String(), err)
	if vain, ok := errors.AsType[*transport.WaitError](err); ok {
		return vain.Waited
	}
	return 0
}

// await dials until that fails for the reason.
func (d *dialler) await(want transport.Reason, to netip.Addr, wait time.Duration) {
	d.t.Helper()
	testkit.Eventually(d.t, want.String(), func() bool { return transport.ReasonOf(d.dial(d.t.Context(), to, wait)) == want })
}

func TestOnlyADistantHostIsNotWaitedFor(t *testing.T) {
	d := newDialler(t, ordinary)
	d.fake.AddDevice("fake1", netip.MustParseAddr("2001:db8::1"))
	d.fake.FailARP(true) // so that no wait is long
	for waits, hosts := range map[bool][]string{
		false: {"203.0.113.9", "192.0.3.1", "2001:db8:1::2"},
		true:  {"192.0.2.2", "2001:db8::2", "10.1.2.3", "100.64.0.1", "198.18.0.1", "fd00::1"},
	} {
		for _, host := range hosts {
			assert.Equal(t, waits, d.require(transport.NoAnswer, netip.MustParseAddr(host), 0) > 0, host)
		}
	}
}

func TestAProbeFindsAHostThatWasNotWaitedFor(t *testing.T) {
	d := newDialler(t, ordinary)
	for wait, host := range map[time.Duration]netip.Addr{0: distant, settings.NoWait: near} {
		d.network.AddHost(ordinary, host)
		assert.Zero(t, d.require(transport.NoAnswer, host, wait))
		d.await(transport.NoListener, host, wait)
	}
}

func TestDialsToTheInternetLeaveNothingRunning(t *testing.T) {
	d := newDialler(t, ordinary)
	for host, i := distant, 0; i < 100; host, i = host.Next(), i+1 {
		assert.Zero(t, d.require(transport.NoAnswer, host, 0))
	}
	testkit.Eventually(t, "the probes to begin", func() bool { return d.fake.Made().QPs >= 4 })
	testkit.EventuallyNoError(t, func() error { return faketest.CheckIdle(d.fake) })
	assert.Equal(t, 4, d.fake.Made().QPs)
}

func TestAHostWithoutRDMAProbesNothing(t *testing.T) {
	d := newDialler(t, ordinary)
	d.fake.RemoveDevice("fake0")
	d.require(transport.Unavailable, distant, 0)
	assert.Zero(t, d.fake.Made())
}

func TestOneLookAtTheRouteServesAllDistantHosts(t *testing.T) {
	d := newDialler(t, ordinary)
	d.fake.AddDevice("fake1", netip.MustParseAddr("10.0.0.1"))
	d.fake.RemoveDevice("fake0")
	d.await(transport.NoRoute, distant, 0)
	host := distant.Next()
	d.await(transport.NoRoute, host, 0)
	for range 50 {
		host = host.Next()
		d.require(transport.NoRoute, host, 0)
	}
	assert.Equal(t, fake.Made{Managers: 1, IDs: 1}, d.fake.Made())
}

// A plain server would take the probe for a client.
func TestAProbeKeepsOffIWARP(t *testing.T) {
	d := newDialler(t, fake.Options{IWARP: true})
	d.require(transport.NoAnswer, distant, 0)
	testkit.Eventually(t, "the probe to end", func() bool { return d.fake.Made().Managers > 0 && faketest.CheckIdle(d.fake) == nil })
	assert.Zero(t, d.fake.Made().QPs)
}

func TestARouteWithNoDeviceIsRememberedBriefly(t *testing.T) {
	d, other, start := newDialler(t, ordinary), netip.MustParseAddr("10.0.0.1"), time.Now()
	d.network.AddHost(ordinary, near)
	d.fake.AddDevice("fake1", other)
	d.fake.RemoveDevice("fake0")
	for range 100 {
		d.require(transport.NoRoute, near, 0)
		require.NoError(t, testkit.Poll(testkit.Timeout, func() error { return faketest.CheckIdle(d.fake) }))
	}
	assert.LessOrEqual(t, d.fake.Made().Managers, 1+int(time.Since(start)/time.Second))

	d.from = other
	require.ErrorIs(t, d.dial(t.Context(), near, 0), syscall.ECONNREFUSED, "another source has another route")
	d.from = netip.Addr{}
	d.fake.AddDevice("fake2", near.Next())
	d.await(transport.NoListener, near, 0)
}

func TestAFixedWaitOutlastsAnOutage(t *testing.T) {
	const short = 300 * time.Millisecond
	d := newDialler(t, ordinary)
	host := d.network.AddHost(ordinary, distant)
	host.LinkDown()
	assert.Zero(t, d.require(transport.NoAnswer, distant, 0))
	assert.GreaterOrEqual(t, d.require(transport.NoAnswer, distant, short), short)
	d.fake.FailARP(true)
	assert.GreaterOrEqual(t, d.require(transport.NoAnswer, distant, short), short)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, d.dial(ctx, distant, time.Hour), cm.ErrSilent)

	// First ARP fails, and then the kernel gives up on requests.
	d.fake.SetTiming(fake.Timing{Connect: time.Millisecond})
	time.AfterFunc(short, func() { d.fake.FailARP(false) })
	time.AfterFunc(2*short, host.LinkUp)
	d.require(transport.NoListener, distant, testkit.Timeout)
}

func TestAcceptedDialsShortenTheWaitForANewHost(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing(RDMA, settings.TCP)
	table, ln := &peers.Table{}, fx.listen(t)
	fx.client.Driver = rdma.NewDriver(rdma.Config{Host: fx.client.fake, Peers: table, Manager: cm.Config{Fault: fx.client.onFault}})
	testkit.Eventually(t, "a shorter wait", func() bool {
		fx.connect(t, ln, RDMA)
		return table.NewHostWait() < time.Second
	})
}

// The time runs out in a wait for the peer or between two of our own commands, by chance.
func TestADialThatRunsOutOfTimeDuringItsOwnSetUpHasAReason(t *testing.T) {
	d := newDialler(t, fake.Options{})
	d.network.AddHost(ordinary, near).LinkDown()
	d.fake.SetCommandTime(10 * time.Millisecond)
	for range 20 {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		err := d.dial(ctx, near, time.Minute)
		cancel()
		require.Equal(t, transport.NoAnswer.String(), transport.ReasonOf(err).String(), err)
	}
}

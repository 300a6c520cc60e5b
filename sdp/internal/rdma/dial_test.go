package rdma_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// Package sdp knows why a dial failed only by its reason.
func TestEachFailedDialHasItsReason(t *testing.T) {
	t.Parallel()
	type config = transport.DialConfig
	for name, c := range map[string]struct {
		reason  transport.Reason
		cause   error
		prepare func(t *testing.T, fx *fixture, d *config) // d leads to a listener at first
	}{
		"loopback": {transport.NotApplicable, syscall.EADDRNOTAVAIL, func(_ *testing.T, _ *fixture, d *config) {
			d.Remote = netip.MustParseAddrPort("127.0.0.1:80")
		}},
		"no address": {transport.NotApplicable, syscall.EADDRNOTAVAIL, func(_ *testing.T, _ *fixture, d *config) {
			d.Remote = netip.MustParseAddrPort("[::]:80")
		}},
		"no device": {transport.Unavailable, verbs.ErrNoDevice, func(_ *testing.T, fx *fixture, _ *config) {
			fx.client.fake.RemoveDevice("fake0")
		}},
		"no device on the route": {transport.NoRoute, syscall.ENODEV, func(_ *testing.T, fx *fixture, _ *config) {
			fx.client.fake.AddDevice("fake1", netip.MustParseAddr("127.99.0.1"))
			fx.client.fake.RemoveDevice("fake0")
		}},
		"a device that is not allowed": {transport.WrongDevice, syscall.ENODEV, func(_ *testing.T, _ *fixture, d *config) {
			d.Devices = []string{"fake1"}
		}},
		"a silent host": {transport.NoAnswer, syscall.ETIMEDOUT, func(_ *testing.T, fx *fixture, _ *config) {
			fx.client.fake.SetTiming(fake.Timing{Connect: time.Millisecond})
			fx.server.fake.LinkDown()
		}},
		"no listener": {transport.NoListener, syscall.ECONNREFUSED, func(_ *testing.T, _ *fixture, d *config) {
			d.Remote = netip.AddrPortFrom(serverAddr, 9999)
		}},
		"no memory here": {transport.NoMemory, syscall.ENOMEM, func(_ *testing.T, fx *fixture, _ *config) {
			fx.client.fake.SetMaxPinned(1)
		}},
		"no memory there": {transport.NoMemory, syscall.ECONNREFUSED, func(_ *testing.T, fx *fixture, _ *config) {
			fx.server.fake.SetMaxPinned(1)
		}},
		"a listener at its limit": {transport.Refused, syscall.ECONNREFUSED, func(t *testing.T, fx *fixture, d *config) {
			ln := fx.listenWith(t, transport.ListenConfig{Limit: transport.NewConnLimit(1, func() {})})
			fx.connect(t, ln, fx.want)
			d.Remote = ln.addr
		}},
		"a full backlog, with TCP allowed": {transport.Refused, syscall.ECONNREFUSED, func(t *testing.T, fx *fixture, d *config) {
			d.Remote, d.Allowed = fx.fullListener(t).addr, d.Allowed|settings.TCP.Only()
		}},
		"a source port that is taken": {transport.Other, syscall.EADDRINUSE, func(t *testing.T, fx *fixture, d *config) {
			first, _ := fx.pair(t)
			d.Local, _ = first.stream.Addrs()
		}},
	} {
		for protocol, want := range map[string]settings.Transport{"rdma": RDMA, "rsocket": Rsocket} {
			t.Run(protocol+" "+name, func(t *testing.T) {
				fx := fakeSetup{device: ordinary}.fixture(t, want)
				d := fx.dialConfig(fx.listen(t).addr)
				c.prepare(t, fx, &d)
				s, err := fx.client.Dial(t.Context(), d)
				require.ErrorIs(t, err, c.cause)
				assert.Equal(t, c.reason, transport.ReasonOf(err), err)
				assert.Nil(t, s)
			})
		}
	}
}

// fullListener returns a listener whose backlog has no room.
func (fx *fixture) fullListener(t *testing.T) listener {
	ln := fx.listenWith(t, transport.ListenConfig{Backlog: 1})
	s, err := fx.dial(ln)
	own(t, s, err, fx.want)
	return ln
}

func TestADialSpeaksSDPUnlessEitherEndLacksIt(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	onlySDP, onlyRsocket, both := fx, fx.allowing(Rsocket), fx.allowing(RDMA, Rsocket)
	both.connect(t, both.listen(t), RDMA)
	both.connect(t, onlyRsocket.listen(t), Rsocket)
	onlyRsocket.connect(t, both.listen(t), Rsocket)

	_, err := onlyRsocket.dial(onlySDP.listen(t))
	assert.Equal(t, transport.Refused, transport.ReasonOf(err))
	_, err = onlySDP.dial(onlyRsocket.listen(t))
	assert.Equal(t, transport.NoListener, transport.ReasonOf(err))
}

func TestWithoutTCPADialWaitsForRoomInTheBacklog(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA)
	ln := fx.fullListener(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := fx.client.Dial(ctx, fx.dialConfig(ln.addr))
	require.ErrorIs(t, err, context.DeadlineExceeded)

	accepted := make(chan transport.Stream)
	time.AfterFunc(20*time.Millisecond, func() {
		s, err := ln.Accept()
		assert.NoError(t, err)
		accepted <- s
	})
	s, err := fx.dial(ln)
	own(t, <-accepted, nil, RDMA)
	transfer(t, own(t, s, err, RDMA), ln.accept(t, RDMA), 10)
}

func TestASilentHostIsNotDialledAgainUntilAProbeGetsThrough(t *testing.T) {
	fx := fakeSetup{device: ordinary}.fixture(t, RDMA).allowing(RDMA, settings.TCP)
	ln := fx.listen(t)
	fx.server.fake.LinkDown()
	_, err := fx.dial(ln)
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	assert.Equal(t, transport.NoAnswer, transport.ReasonOf(err))
	_, err = fx.dial(ln)
	assert.Equal(t, cm.ErrSilent, err, "it is the remembered error, and not another timeout")

	fx.server.fake.LinkUp()
	var s transport.Stream
	testkit.EventuallyNoError(t, func() (err error) {
		s, err = fx.dial(ln)
		return err
	})
	transfer(t, own(t, s, nil, RDMA), ln.accept(t, RDMA), 10) // so Accept never saw the probe
}

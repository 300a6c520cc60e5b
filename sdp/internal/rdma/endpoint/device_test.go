package endpoint

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

func TestProcessesStartAtDifferentVectors(t *testing.T) {
	t.Parallel()
	var used sync.Map
	t.Cleanup(func() { assert.Greater(t, len(maps.Collect(used.Range)), 1) })
	for range 4 {
		t.Run("process", func(t *testing.T) {
			fx := newFixture(t, fake.Options{Vectors: 1 << 20})
			fx.open()
			for vector := range fx.host.Live().CQsByVector {
				used.Store(vector, nil)
			}
		})
	}
}

func TestEndpointsAreSpreadOverWorkersAndVectors(t *testing.T) {
	fx := newFixture(t, fake.Options{Vectors: 2})
	fx.group.Workers = 3
	var ends []*end
	for range 7 {
		ends = append(ends, fx.open())
	}
	assert.Equal(t, map[string][]int{"fake0": {3, 2, 2}}, fx.group.Loads())
	assert.Contains(t, []map[int]int{{0: 5, 1: 2}, {0: 2, 1: 5}}, fx.host.Live().CQsByVector)
	for _, e := range ends {
		e.peer.Send(nil)
		e.eventually("its worker to take the message", func() bool { return e.h.unread == 1 })
	}

	ends[2].Discard()
	ends[2].await(released)
	fx.open()
	assert.Equal(t, map[string][]int{"fake0": {3, 2, 2}}, fx.group.Loads(), "the worker with the fewest gets the next")
}

func TestAnIdleWorkerIsUsedBeforeAnotherStarts(t *testing.T) {
	fx := newFixture(t, fake.Options{Vectors: 4})
	fx.group.Workers = 4
	fx.open()
	e := fx.open()
	e.Discard()
	e.await(released)
	fx.open()
	assert.Equal(t, map[string][]int{"fake0": {1, 1}}, fx.group.Loads())
}

func TestByDefaultThereAreNoMoreWorkersThanVectors(t *testing.T) {
	fx := newFixture(t, fake.Options{Vectors: 1})
	fx.open()
	fx.open()
	assert.Equal(t, map[string][]int{"fake0": {2}}, fx.group.Loads())
}

func TestRemovingADeviceFailsOnlyItsEndpoints(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	second := netip.MustParseAddr("127.77.1.1")
	fx.host.AddDevice("fake1", second)
	running, closing, accepting, spared := fx.open(), fx.open(), fx.accepting(), fx.openFrom(second)
	connecting, late := fx.resolved(hostAddr).attach(), fx.resolved(hostAddr)
	reader, closer := running.park(transport.In), closing.startClose()

	fx.host.RemoveDevice("fake0")
	for _, e := range []*end{running, closing, accepting, connecting} {
		require.ErrorIs(t, e.failure(), syscall.ECONNABORTED)
		require.ErrorContains(t, e.failure(), "fake0 was removed")
	}
	receive(t, reader)
	receive(t, closer)
	require.ErrorContains(t, late.Attach(t.Context(), late.h), "fake0 was removed")
	late.endSetup(errTest)
	connecting.endSetup(nil)
	testkit.Eventually(t, "the removed device to be closed", func() bool { return fx.host.Live().PDs == 1 })

	spared.peer.Send(nil)
	spared.eventually("the message", func() bool { return spared.h.unread == 1 })

	fx.host.RestoreDevice("fake0")
	fx.open()
	assert.Equal(t, map[string][]int{"fake0": {1}, "fake1": {1}}, fx.group.Loads())
}

func TestADeviceIsClosedSoonAfterItsLastEndpointAndOpenedAgain(t *testing.T) {
	fx := newFixture(t, fake.Options{})
	for range 2 {
		for range 3 { // each of these is the last, and its id replaces the one that was kept
			e := fx.open()
			e.Ended(syscall.ECONNRESET)
			e.await(released)
		}
		testkit.Eventually(t, "the device to be closed", func() bool {
			return assert.ObjectsAreEqual(fake.Resources{Managers: 1}, fx.host.Live())
		})
	}
}

func TestThrottleBoundsTheSlowCallsAndCanBeCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, finish := NewGroup(Config{}), make(chan struct{})
		ctx, cancel := context.WithCancel(t.Context())
		results := make(chan error, setupCalls+1)
		for range setupCalls + 1 {
			go func() { results <- g.Throttle(ctx, func() error { <-finish; return errTest }) }()
		}
		synctest.Wait()
		cancel()
		assert.Equal(t, context.Canceled, <-results)
		close(finish)
		for range setupCalls {
			assert.Equal(t, errTest, <-results)
		}
		assert.NoError(t, g.Throttle(t.Context(), func() error { return nil }))
	})
}

func TestTheFakeRefusesASlowCommandUnderTheLock(t *testing.T) {
	t.Parallel()
	host := fake.NewNetwork().AddHost(fake.Options{}, hostAddr)
	manager, err := host.Open()
	require.NoError(t, err)
	id, err := manager.NewID()
	require.NoError(t, err)
	require.NoError(t, id.Bind(netip.AddrPortFrom(hostAddr, 0), false))
	query := func() { _, _ = id.PortMTU() }
	query()
	require.Empty(t, host.Violations())
	NewGroup(Config{}).New(id, nil).Do(query)
	require.ErrorContains(t, errors.Join(host.Violations()...), "beneath endpoint.(*Endpoint).Do")
}

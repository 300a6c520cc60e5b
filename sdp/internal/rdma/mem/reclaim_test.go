package mem

import (
	"context"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// withFullBudget runs a test in a bubble, with a connection that holds all the growth
// memory and others that hold the rest.
func withFullBudget(t *testing.T, test func(t *testing.T, fx *fixture, grown, base *holder)) {
	synctest.Test(t, func(t *testing.T) {
		fx := newFixture(t, &faketest.Account{})
		grown, base := fx.newHolder(RecvGrowth), fx.newHolder(Base)
		require.Equal(t, budget/unit, grown.getAll()+base.getAll())
		fx.SetHolding(grown, true)
		test(t, fx, grown, base)
	})
}

// timeReclaim has h take a buffer, and returns how long that took too.
func (fx *fixture) timeReclaim(ctx context.Context, h *holder) (time.Duration, error) {
	start := time.Now()
	err := fx.Reclaim(ctx, h.get)
	return time.Since(start), err
}

func TestReclaimPassesOnAnyOtherResult(t *testing.T) {
	withFullBudget(t, func(t *testing.T, fx *fixture, grown, _ *holder) {
		for _, want := range []error{nil, syscall.EMFILE} {
			calls := 0
			assert.Equal(t, want, fx.Reclaim(t.Context(), func() error { calls++; return want }))
			assert.Equal(t, 1, calls)
		}
		assert.Zero(t, grown.recalls)
	})
}

func TestReclaimFreesEmptySlabsBeforeItRecalls(t *testing.T) {
	withFullBudget(t, func(t *testing.T, fx *fixture, grown, base *holder) {
		grown.putAll()
		took, err := fx.timeReclaim(t.Context(), base)
		require.NoError(t, err)
		assert.Zero(t, took)
		assert.Zero(t, grown.recalls)
	})
}

func TestReclaimRecallsOnceAndNothingGrowsForAnInterval(t *testing.T) {
	withFullBudget(t, func(t *testing.T, fx *fixture, grown, base *holder) {
		grown.onRecall = func() { time.AfterFunc(time.Second, grown.putAll) }
		took, err := fx.timeReclaim(t.Context(), base)
		require.NoError(t, err)
		assert.InDelta(t, time.Second, took, float64(50*time.Millisecond))
		assert.Equal(t, 1, grown.recalls)
		assert.Zero(t, fx.Allowance())

		fx.tick()
		assert.Zero(t, fx.Allowance())
		time.Sleep(interval)
		fx.tick()
		assert.EqualValues(t, 8*unit, fx.Allowance())
	})
}

func TestNothingGrowsWhileANewConnectionWaits(t *testing.T) {
	withFullBudget(t, func(t *testing.T, fx *fixture, grown, base *holder) {
		grown.onRecall = func() {
			time.Sleep(interval)
			fx.tick()
			assert.Zero(t, fx.Allowance())
			grown.putAll()
		}
		require.NoError(t, fx.Reclaim(t.Context(), base.get))
		fx.tick()
		assert.Positive(t, fx.Allowance())
	})
}

func TestReclaimAlsoRecallsAtTheLockedMemoryLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fx := newFixture(t, &faketest.Account{})
		fx.host.SetMaxPinned(2 * unit)
		grown := fx.newHolder(RecvGrowth)
		require.Equal(t, 2, grown.getAll())
		grown.onRecall = grown.putAll
		fx.SetHolding(grown, true)
		require.NoError(t, fx.Reclaim(t.Context(), fx.newHolder(Base).get))
		assert.EqualValues(t, unit, fx.host.Live().Pinned)
	})
}

func TestTheErrorNamesTheLimitThatWasHit(t *testing.T) {
	fx := newFixture(t, &faketest.Account{})
	fx.Advice = "raise the budget"
	h := fx.newHolder(Base)
	fx.host.SetMaxPinned(2 * unit)
	h.getAll()
	err := fx.ReclaimBuffers(t.Context(), unit, h.get)
	require.ErrorIs(t, err, ErrNoMemory)
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorContains(t, err, "locked-memory limit")
	assert.NotContains(t, err.Error(), "budget")

	fx.host.SetMaxPinned(2 * budget)
	h.getAll()
	require.EqualError(t, fx.ReclaimBuffers(t.Context(), unit, h.get),
		"out of registered memory: the budget is 1152 KiB, with 1152 KiB in use, and a connection needs 64 KiB; raise the budget")
}

func TestOnlyOneCallerWaitsForMemoryThatIsStuck(t *testing.T) {
	withFullBudget(t, func(t *testing.T, fx *fixture, grown, base *holder) {
		took, err := fx.timeReclaim(t.Context(), base)
		assert.InDelta(t, recallTimeout, took, float64(50*time.Millisecond))
		require.ErrorIs(t, err, ErrNoMemory)
		require.ErrorIs(t, err, syscall.ENOMEM)
		require.ErrorContains(t, err, "the budget is 1152 KiB, with 1152 KiB in use")
		require.ErrorIs(t, err, bufpool.ErrBudget)
		assert.Equal(t, transport.NoMemory, transport.ReasonOf(err))

		took, err = fx.timeReclaim(t.Context(), base)
		require.ErrorIs(t, err, ErrNoMemory)
		assert.Zero(t, took)
		assert.Equal(t, 1, grown.recalls)

		// Once it has come back after all, the same amount is worth a recall again.
		grown.putAll()
		fx.tick()
		grown.getAll()
		grown.onRecall = grown.putAll
		require.NoError(t, fx.Reclaim(t.Context(), base.get))
	})
}

func TestReclaimEndsWithItsContext(t *testing.T) {
	withFullBudget(t, func(t *testing.T, fx *fixture, _, base *holder) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		took, err := fx.timeReclaim(ctx, base)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Equal(t, time.Second, took)
	})
}

func TestWithNoGrowthReclaimWaitsOnlyForConnectionsThatAreDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fx := newFixture(t, &faketest.Account{})
		old, next := fx.newHolder(Base), fx.newHolder(Base)
		old.getAll()
		took, err := fx.timeReclaim(t.Context(), next)
		require.ErrorIs(t, err, ErrNoMemory)
		assert.Zero(t, took)

		fx.BeginRelease()
		time.AfterFunc(time.Second, func() {
			old.putAll()
			fx.EndRelease()
		})
		require.NoError(t, fx.Reclaim(t.Context(), next.get))
	})
}

func TestAwaitReleasesWaitsOnlyWhileThatCanHelp(t *testing.T) {
	const soon = 100 * time.Millisecond
	for name, c := range map[string]struct {
		releaseTakes, enoughAfter, cancelAfter time.Duration
		want                                   bool
		took                                   time.Duration
	}{
		"enough already":      {time.Hour, 0, time.Hour, true, 0},
		"nothing is down":     {0, time.Hour, time.Hour, false, 0},
		"the release helps":   {soon, soon, time.Hour, true, soon},
		"it frees too little": {soon, time.Hour, time.Hour, false, soon},
		"it takes too long":   {time.Hour, time.Hour, time.Hour, false, recallTimeout},
		"the context ends":    {time.Hour, time.Hour, soon, false, soon},
	} {
		synctest.Test(t, func(t *testing.T) {
			m, start := NewManager(budget, interval, &faketest.Account{}), time.Now()
			if c.releaseTakes > 0 {
				m.BeginRelease()
				defer time.AfterFunc(c.releaseTakes, m.EndRelease).Stop()
			}
			ctx, cancel := context.WithTimeout(t.Context(), c.cancelAfter)
			defer cancel()
			assert.Equal(t, c.want, m.AwaitReleases(ctx, func() bool { return time.Since(start) >= c.enoughAfter }), name)
			assert.InDelta(t, c.took, time.Since(start), float64(time.Millisecond), name)
		})
	}
}

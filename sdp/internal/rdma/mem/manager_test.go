package mem

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
)

func TestEachShareStopsAtItsPartOfTheBudget(t *testing.T) {
	for share, want := range map[Share]int{Base: 18, RecvGrowth: 12, SendGrowth: 4, Fixed: 9} {
		fx := newFixture(t, &faketest.Account{})
		assert.Equal(t, want, fx.newHolder(share).getAll(), "share %d", share)
		assert.EqualValues(t, want*unit, fx.host.Live().Pinned)
	}
}

func TestTheSharesDrawOnOneBudget(t *testing.T) {
	fx := newFixture(t, &faketest.Account{})
	assert.Equal(t, 4, fx.newHolder(SendGrowth).getAll())
	assert.Equal(t, 8, fx.newHolder(RecvGrowth).getAll(), "the two kinds of growth have two thirds together")
	assert.Equal(t, 6, fx.newHolder(Fixed).getAll())
	assert.Zero(t, fx.newHolder(Base).getAll())
}

func TestTheAllowanceIsDividedAmongTheHolders(t *testing.T) {
	fx := newFixture(t, &faketest.Account{})
	a, b := fx.newHolder(RecvGrowth), fx.newHolder(RecvGrowth)
	assert.EqualValues(t, 8*unit, fx.Allowance(), "it is what sending can't take")
	fx.SetHolding(a, true)
	fx.SetHolding(a, true)
	assert.EqualValues(t, 8*unit, fx.Allowance())
	fx.SetHolding(b, true)
	assert.EqualValues(t, 4*unit, fx.Allowance())
	fx.SetHolding(a, false)
	assert.EqualValues(t, 8*unit, fx.Allowance())
}

func TestAConfinedAllowanceFollowsTheAccountsLimit(t *testing.T) {
	account := faketest.ConfinedAccount(t, 6*unit)
	fx := newFixture(t, account)
	assert.EqualValues(t, 2*unit, fx.Allowance())
	account.SetLimit(1000 * unit)
	fx.tick()
	assert.EqualValues(t, 8*unit, fx.Allowance(), "the budget is now the tighter limit")
}

func TestATickShrinksTheHoldersAndFreesEmptySlabs(t *testing.T) {
	fx := newFixture(t, &faketest.Account{})
	busy, idle := fx.newHolder(RecvGrowth), fx.newHolder(SendGrowth)
	for _, h := range []*holder{busy, idle} {
		require.NoError(t, h.get())
		fx.SetHolding(h, true)
	}
	idle.putAll()
	fx.SetHolding(idle, false)
	assert.EqualValues(t, 2*unit, fx.host.Live().Pinned, "an empty slab is kept until the tick")

	fx.tick()
	assert.Equal(t, [3]int{1, 0, 0}, [3]int{busy.ticks, busy.recalls, idle.ticks})
	for range keepTicks - 1 {
		fx.tick()
	}
	assert.EqualValues(t, 2*unit, fx.host.Live().Pinned, "and for the next burst")
	fx.tick()
	assert.EqualValues(t, unit, fx.host.Live().Pinned)
}

func TestAConfinedProcessKeepsNoEmptySlabPastATick(t *testing.T) {
	fx := newFixture(t, faketest.ConfinedAccount(t, 6*unit))
	h := fx.newHolder(RecvGrowth)
	require.NoError(t, h.get())
	h.putAll()
	fx.tick()
	assert.Zero(t, fx.host.Live().Pinned)
}

// A leavingHolder stops holding at its third tick, from within the call.
type leavingHolder struct {
	*holder
	m *Manager
}

func (h leavingHolder) Shrink(bool) {
	h.mu.Lock()
	h.ticks++
	leave := h.ticks == 3
	h.mu.Unlock()
	if leave {
		h.putAll()
		h.m.SetHolding(h, false)
	}
}

func TestTheTimerRunsOnlyWhileThereAreHolders(t *testing.T) {
	fx := newFixture(t, &faketest.Account{})
	fx.interval = time.Millisecond
	h := leavingHolder{fx.newHolder(RecvGrowth), fx.Manager}
	require.NoError(t, h.get())
	fx.SetHolding(h, true)
	testkit.Eventually(t, "the memory to be freed and the timer to stop", func() bool {
		fx.mu.Lock()
		defer fx.mu.Unlock()
		return !fx.ticking && fx.Budget(Base).Used() == 0
	})
}

func TestPoolsAreSharedWithinADomainAndClosedWithIt(t *testing.T) {
	fx := newFixture(t, &faketest.Account{})
	spec := PoolSpec{Share: Base, Size: unit, PerSlab: 1}
	same, other := fx.NewClient(fx.client.pd), fx.newDomain()
	assert.Same(t, fx.client.Pool(spec), same.Pool(spec))
	assert.NotSame(t, fx.client.Pool(spec), other.Pool(spec))

	kept := other.Pool(spec)
	for _, c := range []*Client{&same, &other} {
		b, err := c.Pool(spec).Get()
		require.NoError(t, err)
		c.Pool(spec).Put(b)
	}
	fx.ClosePools(same.pd)
	assert.EqualValues(t, unit, fx.host.Live().Pinned)
	assert.Same(t, kept, other.Pool(spec))
}

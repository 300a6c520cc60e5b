package mem

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
)

func twoClients(t *testing.T, limit int64) (a, b *Client, account *faketest.Account) {
	account = faketest.ConfinedAccount(t, limit)
	m := NewManager(budget, interval, account)
	a, b = new(m.NewClient(nil)), new(m.NewClient(nil))
	t.Cleanup(func() {
		a.LowerCharge(0)
		b.LowerCharge(0)
		assert.Zero(t, m.charged.Load())
	})
	return a, b, account
}

func TestAChargeIsALevelThatRisesAndFalls(t *testing.T) {
	c, _, account := twoClients(t, 1000)
	require.True(t, c.Confined())
	requireCharge := func(want int64) {
		t.Helper()
		require.Equal(t, [2]int64{want, want}, [2]int64{c.Charge(), account.Taken()})
	}
	for _, n := range []int64{100, 300, 200} {
		require.True(t, c.RaiseCharge(n, Needed))
	}
	requireCharge(300)
	c.LowerCharge(400)
	requireCharge(300)
	c.LowerCharge(50)
	requireCharge(50)
}

func TestAllChargesTogetherStopAtTheirPortion(t *testing.T) {
	a, b, account := twoClients(t, 1000)
	require.True(t, a.RaiseCharge(200, Speculative))
	require.False(t, b.RaiseCharge(51, Speculative))
	require.True(t, b.RaiseCharge(50, Speculative))
	require.False(t, b.RaiseCharge(467, Needed))
	assert.EqualValues(t, 50, b.Charge(), "a refusal changes nothing")
	require.True(t, b.RaiseCharge(466, Needed))
	assert.EqualValues(t, 666, account.Taken())

	assert.True(t, b.RaiseCharge(300, Needed))
	assert.False(t, b.RaiseCharge(300, Speculative), "what was needed must not be kept for speed")
}

func TestAChargeFailsIfAnotherTransportHasSpentTheAccount(t *testing.T) {
	c, _, account := twoClients(t, 1000)
	require.True(t, account.Take(900))
	require.False(t, c.RaiseCharge(101, Needed))
	account.Return(900)
	require.True(t, c.RaiseCharge(500, Needed))
}

func TestOnlyGrowthInAConfinedProcessIsCharged(t *testing.T) {
	account := faketest.ConfinedAccount(t, 6*unit)
	fx := newFixture(t, account)
	h := fx.newHolder(RecvGrowth)
	assert.Equal(t, 3, h.getAll(), "growth may have half of the account")
	require.ErrorIs(t, h.get(), syscall.ENOMEM)
	assert.Equal(t, 15, fx.newHolder(Base).getAll())
	assert.EqualValues(t, 3*unit, account.Taken())

	h.putAll()
	fx.Trim()
	assert.Zero(t, account.Taken())

	free := &faketest.Account{}
	assert.Equal(t, 12, newFixture(t, free).newHolder(RecvGrowth).getAll())
	assert.Zero(t, free.Taken())
}

func TestASlabThatCannotBeRegisteredIsNotCharged(t *testing.T) {
	account := faketest.ConfinedAccount(t, 6*unit)
	fx := newFixture(t, account)
	fx.host.SetMaxPinned(unit)
	assert.Equal(t, 1, fx.newHolder(RecvGrowth).getAll())
	assert.EqualValues(t, unit, account.Taken())
}

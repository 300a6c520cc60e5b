//go:build linux && cgo

package verbs

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
)

func TestARefusalWithNoErrnoSaysSo(t *testing.T) {
	_, err := made(0, nil)
	require.ErrorIs(t, err, syscall.EIO)
	require.ErrorContains(t, err, "provider library")
}

// softRoCE returns a way to make ids on the guest's device, which stays open until the test
// ends. The test may give that device another vendor's treatment.
func softRoCE(t *testing.T) (d *Device, newID func() *ID) {
	dst, m := netip.AddrPortFrom(needGuest(t), 1), own(Open())(t)
	d = resolve(t, m, dst).Device()
	inline, spacer := d.inline, d.spacer
	t.Cleanup(func() { d.inline, d.spacer = inline, spacer })
	return d, func() *ID { return resolve(t, m, dst) }
}

func TestSoftRoCEIsAsItsProfileSays(t *testing.T) {
	d, newID := softRoCE(t)
	p, e := devicemodel.Named("rxe"), newEnd(t, newID(), 1)
	assert.Equal(t, []any{p.Vendor, p.CQSize, p.Inline}, []any{d.attr.vendor, d.attr.limits.CQSize, e.qp.Inline()})
	assert.True(t, d.Software())
	for _, request := range []int{0, 100, p.MaxInline, p.MaxInline + 1} {
		want, errno, ok := p.CreateQP(request)
		qp, grant, err := sysCreateQP(0, e.pd.handle, e.cq.handle, 0, QPConfig{SendDepth: 1, RecvDepth: 1}, request)
		if !ok {
			require.ErrorIs(t, err, errno)
			continue
		}
		require.NoError(t, err)
		require.NoError(t, sysDestroyQP(qp))
		assert.Equal(t, want, grant)
	}
}

func TestAnIDOutlivesARefusedInlineSize(t *testing.T) {
	d, newID := softRoCE(t)
	d.inline = &inlineSizer{inlineRule: inlineRule{[]int{4096, 100, 0}, wholeGrant}}
	assert.Equal(t, 100, newEnd(t, newID(), 1).qp.Inline())
}

func TestTheSpacerLastsAsLongAsTheQueues(t *testing.T) {
	d, newID := softRoCE(t)
	d.spacer = newSpacer(vendorSoftIWARP)
	users := func() int {
		contexts.mu.Lock()
		defer contexts.mu.Unlock()
		return d.users
	}
	channel := own(newID().Device().NewChannel())(t)
	before := users()
	first, second := own(channel.NewCQ(1, 0, 1))(t), own(channel.NewCQ(1, 0, 2))(t)
	assert.Equal(t, before+3, users())
	require.NoError(t, first.Close())
	require.Error(t, first.Close())
	assert.Equal(t, before+2, users())
	require.NoError(t, second.Close())
	assert.Equal(t, before, users())
}

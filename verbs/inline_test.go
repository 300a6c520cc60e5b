package verbs

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
)

// A modelledDevice makes queue pairs as its profile says, and records the sizes asked for.
type modelledDevice struct {
	devicemodel.Profile
	sizer *inlineSizer
	asked []int
	// fault, if it gives an error, fails a request that the device would have granted.
	fault func(request int) error
}

func newModelledDevice(p devicemodel.Profile) *modelledDevice {
	return &modelledDevice{Profile: p, sizer: newInlineSizer(p.Vendor), fault: func(int) error { return nil }}
}

func (d *modelledDevice) newQP() (int, error) {
	d.asked = nil
	return d.sizer.negotiate(func(request int) (int, error) {
		d.asked = append(d.asked, request)
		switch grant, errno, ok := d.CreateQP(request); {
		case ok:
			return grant, d.fault(request)
		case errno != 0:
			return 0, errno
		}
		return 0, errNoReason
	})
}

func (d *modelledDevice) requireInline(t *testing.T, want int) {
	t.Helper()
	got, err := d.newQP()
	require.NoError(t, err)
	require.Equal(t, want, got, "asked for %v", d.asked)
}

func eachProfile(t *testing.T, test func(t *testing.T, d *modelledDevice)) {
	for _, p := range devicemodel.All() {
		t.Run(p.Name, func(t *testing.T) { test(t, newModelledDevice(p)) })
	}
}

func TestEachDeviceGetsAnInlineSizeThatItCanPost(t *testing.T) {
	eachProfile(t, func(t *testing.T, d *modelledDevice) {
		require.LessOrEqual(t, d.Inline, d.MaxInline)
		d.requireInline(t, d.Inline)
		worked := d.asked[len(d.asked)-1:]
		d.requireInline(t, d.Inline)
		assert.Equal(t, worked, d.asked)
	})
}

func TestEachSizeOfIntelIsFound(t *testing.T) {
	for _, limit := range []int{216, 101, 48} {
		newModelledDevice(devicemodel.Profile{Vendor: vendorIntel, MaxInline: limit, Refusal: syscall.EINVAL}).requireInline(t, limit)
	}
}

func TestARefusedInlineSizeMayGiveAnyError(t *testing.T) {
	// 0 is Broadcom's way, and ENOMEM that of librdmacm 28 to 32.
	for _, refusal := range []syscall.Errno{0, syscall.ENOMEM, syscall.EINVAL, syscall.EOPNOTSUPP} {
		for _, p := range devicemodel.All() {
			p.Refusal = refusal
			newModelledDevice(p).requireInline(t, p.Inline)
		}
		for vendor := range inlineRules {
			newModelledDevice(devicemodel.Profile{Vendor: vendor, Refusal: refusal}).requireInline(t, 0)
		}
	}
}

func TestAnUnknownDeviceIsNotTrustedWithInlineData(t *testing.T) {
	eachProfile(t, func(t *testing.T, d *modelledDevice) {
		const microsoft = 0x1414
		d.sizer = newInlineSizer(microsoft)
		d.requireInline(t, 0)
		assert.Equal(t, []int{0}, d.asked)
	})
}

func TestAFailureIsNotBlamedOnASizeThatHasWorked(t *testing.T) {
	eachProfile(t, func(t *testing.T, d *modelledDevice) {
		d.requireInline(t, d.Inline)
		// The first is what an acceptor gets once the dialler has given up.
		for _, cause := range []error{syscall.EINVAL, syscall.ENOMEM, errNoReason} {
			d.fault = func(int) error { return cause }
			_, err := d.newQP()
			require.ErrorIs(t, err, cause)
			assert.Len(t, d.asked, 1)
		}
	})
}

func TestAFailureOfTheFirstQueuePairIsNotRemembered(t *testing.T) {
	eachProfile(t, func(t *testing.T, d *modelledDevice) {
		healthy := d.fault
		for _, cause := range []error{syscall.EINVAL, syscall.ENOMEM, syscall.EOPNOTSUPP} {
			d.fault = func(int) error { return cause }
			_, err := d.newQP()
			require.ErrorIs(t, err, cause)
			assert.LessOrEqual(t, len(d.asked), 4)
		}
		// Memory is short, but is enough for the smaller queue of no inline data.
		d.fault = func(request int) error {
			if request > 0 {
				return syscall.ENOMEM
			}
			return nil
		}
		_, err := d.newQP()
		require.NoError(t, err)

		d.fault = healthy
		d.requireInline(t, d.Inline)
	})
}

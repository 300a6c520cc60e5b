package verbs

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestInlineSize(t *testing.T) {
	const other = 0xffffff
	generic := []int{236, 220, 204, 188, 172, 156, 140, 124, 108, 92, 76, 60, 44, 28, 12, 0}
	for _, tc := range []struct {
		name         string
		vendor       uint32
		limit, extra int // the device grants extra bytes beyond the request
		asked        []int
		want         int
	}{
		{"roomy", other, 512, 0, generic[:1], 236},
		{"uses the grant", other, 512, 20, generic[:1], 256},
		{"Mellanox is capped", vendorMellanox, 900, 80, generic[:1], 236},
		{"Mellanox steps", vendorMellanox, 220, 0, generic[:2], 220},
		{"siw", other, 80, 0, generic[:11], 76},
		{"no inline", other, 0, 0, generic, 0},
		{"Intel 216", vendorIntel, 216, 0, []int{216}, 216},
		{"Intel 101", vendorIntel, 101, 0, []int{216, 101}, 101},
		{"Intel 48", vendorIntel, 48, 0, []int{216, 101, 48}, 48},
		{"Intel unknown", vendorIntel, 0, 16, []int{216, 101, 48, 32, 16, 0}, 16},
		{"Alibaba", vendorAlibaba, 96, 0, []int{96}, 96},
		{"Alibaba unknown", vendorAlibaba, 70, 0, []int{96, 80, 64}, 64},
	} {
		t.Run(tc.name, func(t *testing.T) {
			sizer := newInlineSizer(tc.vendor)
			// The second queue pair starts from the request that worked.
			for _, want := range [][]int{tc.asked, tc.asked[len(tc.asked)-1:]} {
				var asked []int
				got, err := sizer.negotiate(func(request int) (int, error) {
					asked = append(asked, request)
					if request > tc.limit {
						return 0, syscall.EINVAL
					}
					return request + tc.extra, nil
				})
				require.NoError(t, err)
				require.Equal(t, want, asked)
				require.Equal(t, tc.want, got)
			}
		})
	}
}

func TestInlineSizeFailure(t *testing.T) {
	for errno, wantCalls := range map[syscall.Errno]int{syscall.ENOMEM: 1, syscall.EOPNOTSUPP: 1, syscall.EINVAL: 6} {
		sizer, calls := newInlineSizer(vendorIntel), 0
		_, err := sizer.negotiate(func(int) (int, error) { calls++; return 0, errno })
		require.ErrorIs(t, err, errno)
		require.Equal(t, wantCalls, calls)

		got, err := sizer.negotiate(func(request int) (int, error) { return request, nil })
		require.NoError(t, err)
		require.Equal(t, 216, got, "a failure must not be remembered")
	}
}

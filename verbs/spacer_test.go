package verbs

import (
	"math/bits"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
)

// A siwFile gives out offsets as the kernel's rdma_user_mmap_entry_insert_range does, and
// refuses the one that the provider's siw_create_cq and siw_create_qp do.
type siwFile struct {
	pageSize int
	used     [4096]bool
}

func (f *siwFile) mapQueue(bytes int) (unmap func(), err error) {
	pages, first := (bytes+f.pageSize-1)/f.pageSize, 0
	for slices.Contains(f.used[first:first+pages], true) {
		first++
	}
	if first*f.pageSize == 0x08ffff+1 {
		return nil, errNoReason
	}
	for i := range pages {
		f.used[first+i] = true
	}
	return func() { clear(f.used[first : first+pages]) }, nil
}

func (f *siwFile) createCQ(size int) (func(), error) {
	return f.mapQueue(32<<bits.Len(uint(size-1)) + 8)
}

// connect makes a connection's three queues.
func (f *siwFile) connect(s *spacer) (disconnect func(), err error) {
	if err := s.hold(f.createCQ); err != nil {
		return nil, err
	}
	var unmap [3]func()
	for i := range unmap {
		if unmap[i], err = f.mapQueue(2 << 10); err != nil {
			return nil, err
		}
	}
	return func() { unmap[2](); unmap[1](); unmap[0](); s.drop() }, nil
}

func TestWithoutASpacerSoftwareIWARPStopsAt48Connections(t *testing.T) {
	f := &siwFile{pageSize: 4 << 10}
	for range 48 {
		_, err := f.connect(&spacer{})
		require.NoError(t, err)
	}
	for _, size := range []int{1, 64, 1 << 10, 1 << 15} {
		_, err := f.createCQ(size)
		require.ErrorIs(t, err, syscall.EIO, "a queue of %d entries", size)
	}
}

func TestTheSpacerKeepsQueuesOffTheOffsetThatIsRefused(t *testing.T) {
	for _, pageSize := range []int{4 << 10, 64 << 10} {
		f, s := &siwFile{pageSize: pageSize}, newSpacer(devicemodel.Named("siw").Vendor)
		for range 2 {
			var open []func()
			for i := range 300 {
				disconnect, err := f.connect(s)
				require.NoError(t, err, "connection %d", i)
				if open = append(open, disconnect); i%3 == 2 {
					open[0]()
					open = open[1:]
				}
			}
			for _, disconnect := range open {
				disconnect()
			}
			require.NotContains(t, f.used, true)
		}
	}
}

func TestOnlySoftwareIWARPHasASpacer(t *testing.T) {
	for _, p := range devicemodel.All() {
		s := newSpacer(p.Vendor)
		// A failure leaves nothing held, so the second call tries again.
		for range 2 {
			err := s.hold(func(int) (func(), error) { return nil, syscall.ENOMEM })
			assert.Equal(t, p.Name == "siw", err != nil, p.Name)
		}
	}
}

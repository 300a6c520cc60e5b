package bufpool_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/bufpool"
)

const plenty = 1 << 30

var page = os.Getpagesize()

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func pages(n int) int64        { return int64(n * page) }
func address(b []byte) uintptr { return reflect.ValueOf(b).Pointer() }

// A registrar plays the kernel.
type registrar struct {
	limit          int64
	fail, closeErr error
	calls          atomic.Uint32
	pinned         atomic.Int64
}

type registration struct {
	owner *registrar
	mem   []byte
	key   uint32
}

func (k *registrar) register(mem []byte) (bufpool.Registration, error) {
	key := k.calls.Add(1)
	if k.fail != nil {
		return nil, k.fail
	}
	if k.limit > 0 && k.pinned.Load()+int64(len(mem)) > k.limit {
		return nil, fmt.Errorf("locked memory: %w", syscall.ENOMEM)
	}
	k.pinned.Add(int64(len(mem)))
	return registration{k, mem, key}, nil
}

func (r registration) LKey() uint32 { return r.key }

func (r registration) Close() error {
	r.mem[0] = 1 // faults if the memory was unmapped first
	r.owner.pinned.Add(-int64(len(r.mem)))
	return r.owner.closeErr
}

func get(tb testing.TB, p *bufpool.Pool, n int) []bufpool.Buffer {
	tb.Helper()
	bufs := make([]bufpool.Buffer, n)
	for i := range bufs {
		var err error
		bufs[i], err = p.Get()
		require.NoError(tb, err)
	}
	return bufs
}

func put(p *bufpool.Pool, bufs []bufpool.Buffer) {
	for _, b := range bufs {
		p.Put(b)
	}
}

func TestMisplacedPutPanics(t *testing.T) {
	const twice = "bufpool: Put of a buffer that was already put back"
	budget, k := bufpool.NewBudget(plenty), new(registrar)
	p, other := bufpool.NewPool(budget, k.register, page, 1), bufpool.NewPool(budget, k.register, page, 1)
	first := get(t, p, 1)[0]
	require.PanicsWithValue(t, "bufpool: Put of a buffer from another pool", func() { other.Put(first) })
	require.PanicsWithValue(t, "bufpool: Put of the zero Buffer", func() { p.Put(bufpool.Buffer{}) })
	p.Put(first)
	require.PanicsWithValue(t, twice, func() { p.Put(first) })

	second := get(t, p, 1)[0]
	require.Equal(t, address(first.Bytes()), address(second.Bytes()))
	second.Bytes()[0] = 9
	require.PanicsWithValue(t, twice, func() { p.Put(first) })
	require.EqualValues(t, 9, second.Bytes()[0])
	p.Put(second)
	require.NoError(t, p.Close())
	require.PanicsWithValue(t, twice, func() { p.Put(second) })
}

func TestZeroBuffer(t *testing.T) {
	require.Nil(t, bufpool.Buffer{}.Bytes())
	require.Zero(t, bufpool.Buffer{}.LKey())
}

func TestNoAllocation(t *testing.T) {
	p := bufpool.NewPool(bufpool.NewBudget(pages(1)), new(registrar).register, page, 8)
	require.Zero(t, testing.AllocsPerRun(100, func() {
		b, _ := p.Get()
		_, err := p.Get()
		if err != bufpool.ErrBudget {
			t.Errorf("got %v", err)
		}
		p.Put(b)
	}))
	require.NoError(t, p.Close())
}

func TestSmallerSlabsUseAllTheRoom(t *testing.T) {
	for want, limits := range map[error][2]int64{bufpool.ErrBudget: {pages(15), 0}, syscall.ENOMEM: {plenty, pages(15)}} {
		budget, k := bufpool.NewBudget(limits[0]), &registrar{limit: limits[1]}
		p := bufpool.NewPool(budget, k.register, page, 8)
		bufs := get(t, p, 15)
		_, err := p.Get()
		require.ErrorIs(t, err, want)
		require.Equal(t, pages(15), budget.Used())
		put(p, bufs)
		require.Equal(t, pages(15), p.Trim())
		require.Zero(t, budget.Used())
		require.Zero(t, k.pinned.Load())
	}
}

func TestFailedRegistration(t *testing.T) {
	budget, k := bufpool.NewBudget(plenty), &registrar{fail: syscall.EIO}
	_, err := bufpool.NewPool(budget, k.register, page, 8).Get()
	require.ErrorIs(t, err, syscall.EIO)
	require.EqualValues(t, 1, k.calls.Load(), "only lack of room is worth a smaller slab")
	require.Zero(t, budget.Used())
}

func TestFailedDeregistration(t *testing.T) {
	budget, k := bufpool.NewBudget(plenty), &registrar{closeErr: syscall.EIO}
	p := bufpool.NewPool(budget, k.register, page, 2)
	put(p, get(t, p, 1))
	require.Equal(t, pages(2), p.Trim())
	require.Zero(t, budget.Used())
	require.ErrorIs(t, p.Close(), syscall.EIO)
}

func TestCloseWithBuffersOut(t *testing.T) {
	budget := bufpool.NewBudget(plenty)
	p := bufpool.NewPool(budget, new(registrar).register, page, 2)
	require.Zero(t, budget.Used())
	bufs := get(t, p, 4)
	put(p, bufs[2:])
	require.ErrorContains(t, p.Close(), "2 buffers still out")
	_, err := p.Get()
	require.ErrorIs(t, err, os.ErrClosed)
	p.Put(bufs[0])
	require.Equal(t, pages(2), budget.Used())
	p.Put(bufs[1])
	require.Zero(t, budget.Used())
	require.NoError(t, p.Close())
}

func TestBadArguments(t *testing.T) {
	b, register := bufpool.NewBudget(plenty), new(registrar).register
	for want, p := range map[string]*bufpool.Pool{
		"budget is nil":       bufpool.NewPool(nil, register, 1, 1),
		"function is nil":     bufpool.NewPool(b, nil, 1, 1),
		"size 0":              bufpool.NewPool(b, register, 0, 1),
		"is out of range":     bufpool.NewPool(b, register, math.MaxInt, 1),
		"0 buffers to a slab": bufpool.NewPool(b, register, 1, 0),
		"7 buffers to a slab": bufpool.NewPool(b, register, 1, math.MaxInt),
	} {
		_, err := p.Get()
		require.ErrorContains(t, err, want)
		require.NoError(t, p.Close())
	}
}

func TestRegionsUnderShares(t *testing.T) {
	root, k := bufpool.NewBudget(pages(3)), new(registrar)
	left, right := root.Share(pages(2)), root.Share(pages(2))
	r, err := bufpool.NewRegion(left, k.register, page+1)
	require.NoError(t, err)
	require.Equal(t, make([]byte, page+1), r.Bytes())
	require.Zero(t, address(r.Bytes())%uintptr(page))

	_, err = bufpool.NewRegion(left, k.register, 1)
	require.ErrorIs(t, err, bufpool.ErrBudget, "the share is full")
	_, err = bufpool.NewRegion(right, k.register, 2*page)
	require.ErrorIs(t, err, bufpool.ErrBudget, "the parent is full")
	require.Equal(t, []int64{pages(2), left.Limit(), 0}, []int64{root.Used(), left.Used(), right.Used()})

	require.NoError(t, r.Close())
	require.NoError(t, r.Close())
	require.Nil(t, r.Bytes())
	require.Equal(t, []int64{0, 0, 0}, []int64{root.Used(), left.Used(), k.pinned.Load()})
}

// The model is a count of buffers out for each slab, which its key identifies.
func TestGetPrefersTheFullestSlab(t *testing.T) {
	const perSlab = 128
	rng := rand.New(rand.NewPCG(1, 2))
	p := bufpool.NewPool(bufpool.NewBudget(plenty), new(registrar).register, page/4, perSlab)
	out := map[uint32]int{}
	var held []bufpool.Buffer
	for step := range 20000 {
		if len(held) > 0 && rng.IntN(10) < 2+step/1000%2*6 {
			i := rng.IntN(len(held))
			out[held[i].LKey()]--
			p.Put(held[i])
			held = slices.Delete(held, i, i+1)
			continue
		}
		fullest := 0
		for _, n := range out {
			if n < perSlab {
				fullest = max(fullest, n)
			}
		}
		b := get(t, p, 1)[0]
		require.Equal(t, fullest, out[b.LKey()], "step %d", step)
		out[b.LKey()]++
		held = append(held, b)
	}
	require.Greater(t, len(out), 3)
	put(p, held)
	require.NoError(t, p.Close())
}

func TestConcurrentBuffersAreZeroedAlignedAndApart(t *testing.T) {
	const size, workers = 1000, 8
	budget := bufpool.NewBudget(plenty)
	p := bufpool.NewPool(budget, new(registrar).register, size, 3)
	var wg sync.WaitGroup
	for w := range byte(workers) {
		wg.Go(func() {
			zero, mine := make([]byte, size), bytes.Repeat([]byte{w + 1}, size)
			for range 300 {
				b, err := p.Get()
				if !assert.NoError(t, err) {
					return
				}
				assert.Equal(t, zero, b.Bytes())
				assert.Equal(t, size, cap(b.Bytes()))
				assert.Zero(t, address(b.Bytes())%64)
				copy(b.Bytes(), mine)
				p.Trim()
				assert.Equal(t, mine, b.Bytes())
				p.Put(b)
			}
		})
	}
	wg.Wait()
	require.NoError(t, p.Close())
	require.Zero(t, budget.Used())
}

func BenchmarkGetPut(b *testing.B) {
	for _, slabs := range []int{1, 5000} {
		b.Run(fmt.Sprintf("slabs=%d", slabs), func(b *testing.B) {
			p := bufpool.NewPool(bufpool.NewBudget(plenty), new(registrar).register, 1024, 4)
			held := get(b, p, 4*slabs)
			for i := 0; b.Loop(); i = (i + 1) % len(held) {
				p.Put(held[i])
				held[i], _ = p.Get()
			}
			put(p, held)
			require.NoError(b, p.Close())
		})
	}
}

func TestExpireKeepsWhatWasUsedLately(t *testing.T) {
	k := &registrar{}
	p := bufpool.NewPool(bufpool.NewBudget(pages(8)), k.register, page, 1)
	_, ok := p.TryGet()
	require.False(t, ok)
	require.Zero(t, k.calls.Load(), "TryGet registered memory")

	put(p, get(t, p, 3))
	for call := 1; call <= 5; call++ {
		b, ok := p.TryGet()
		require.True(t, ok)
		p.Put(b)
		require.True(t, p.Expire(2))
		require.Equal(t, call <= 2, k.pinned.Load() == pages(3), "after call %d", call)
	}
	require.Equal(t, pages(1), k.pinned.Load())
	require.True(t, p.Expire(2))
	require.False(t, p.Expire(2))
	require.Zero(t, k.pinned.Load())
	require.NoError(t, p.Close())
}

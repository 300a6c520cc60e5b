package mem

import (
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	// unit is the size of every buffer and slab in these tests. It is whole pages on any system.
	unit   = 64 << 10
	budget = 18 * unit
	// The manager's timer runs on the real clock even in a synctest bubble. With this
	// interval it never expires, and the tests call tick themselves.
	interval = time.Hour
)

// A fixture is a manager, and a fake device on which to register memory.
type fixture struct {
	*Manager
	t      *testing.T
	host   *fake.Host
	device provider.Device
	client Client
}

func newFixture(t *testing.T, account Account) *fixture {
	addr := netip.MustParseAddr("127.77.0.1")
	fx := &fixture{
		Manager: NewManager(budget, interval, account), t: t,
		host: faketest.AddHost(t, fake.NewNetwork(), fake.Options{}, addr),
	}
	channel, err := fx.host.Open()
	require.NoError(t, err)
	id, err := channel.NewID()
	require.NoError(t, err)
	require.NoError(t, id.Bind(netip.AddrPortFrom(addr, 0), false))
	t.Cleanup(func() {
		assert.NoError(t, id.Close())
		assert.NoError(t, channel.Close())
		assert.Zero(t, fx.Budget(Base).Used())
	})
	fx.device = id.Device()
	fx.client = fx.newDomain()
	return fx
}

// newDomain returns a client in a protection domain of its own.
func (fx *fixture) newDomain() Client {
	pd, err := fx.device.NewPD()
	require.NoError(fx.t, err)
	fx.t.Cleanup(func() {
		fx.ClosePools(pd)
		assert.NoError(fx.t, pd.Close())
	})
	return fx.NewClient(pd)
}

// A holder is a connection with buffers from one share.
type holder struct {
	pool *bufpool.Pool

	mu             sync.Mutex
	buffers        []bufpool.Buffer
	ticks, recalls int
	onRecall       func()
}

func (fx *fixture) newHolder(share Share) *holder {
	h := &holder{pool: fx.client.Pool(PoolSpec{Share: share, Size: unit, PerSlab: 1})}
	fx.t.Cleanup(h.putAll)
	return h
}

// get takes one more buffer.
func (h *holder) get() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	b, err := h.pool.Get()
	if err == nil {
		h.buffers = append(h.buffers, b)
	}
	return err
}

// getAll takes buffers until there are no more, and returns how many it got.
func (h *holder) getAll() (n int) {
	for h.get() == nil {
		n++
	}
	return n
}

func (h *holder) putAll() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, b := range h.buffers {
		h.pool.Put(b)
	}
	h.buffers = nil
}

func (h *holder) Shrink(recall bool) {
	if !recall {
		h.ticks++
		return
	}
	if h.recalls++; h.onRecall != nil {
		h.onRecall()
	}
}

package mem

import (
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// A PoolSpec names one of the pools that the connections on a device share.
type PoolSpec struct {
	Share         Share
	Size, PerSlab int
}

type poolKey struct {
	pd provider.PD
	PoolSpec
}

// Pool returns a pool in the client's protection domain. The peer has no access to it.
// The pool stays open for as long as the client's connection lasts.
func (c *Client) Pool(spec PoolSpec) *bufpool.Pool {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := poolKey{c.pd, spec}
	if c.pools[key] == nil {
		c.pools[key] = bufpool.NewPool(c.shares[spec.Share], c.registerFunc(key), spec.Size, spec.PerSlab)
	}
	return c.pools[key]
}

// keepTicks is how long an empty slab stays registered: 32 s at the usual interval, so that
// bursts half a minute apart register nothing.
const keepTicks = 16

func (m *Manager) allPools() []*bufpool.Pool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.pools))
}

// Trim frees the slabs that no connection uses, because memory is wanted. It waits for the device.
func (m *Manager) Trim() {
	for _, p := range m.allPools() {
		p.Trim()
	}
}

// expire frees the slabs that have long been empty, and reports whether any others are.
func (m *Manager) expire() (kept bool) {
	ticks := keepTicks
	// A connection has gone without, or the rest of the process can't ask for the memory when it needs it.
	if m.stuck.Load() > 0 || m.account.Confined() {
		ticks = 0
	}
	for _, p := range m.allPools() {
		kept = p.Expire(ticks) || kept
	}
	return kept
}

// ClosePools frees the pools of a protection domain that has no client left.
func (m *Manager) ClosePools(pd provider.PD) {
	m.mu.Lock()
	pools := maps.Clone(m.pools)
	maps.DeleteFunc(m.pools, func(key poolKey, _ *bufpool.Pool) bool { return key.pd == pd })
	m.mu.Unlock() // deregistering is slow, and connections on other devices need the lock
	for key, p := range pools {
		if key.pd == pd {
			_ = p.Close() // fails only on a device that is gone
		}
	}
}

var errAccountSpent = fmt.Errorf("the process's memory limit leaves no more for buffers: %w", syscall.ENOMEM)

// registerFunc returns the function that registers a pool's slabs. In a confined
// process it charges those of growth buffers to the account.
func (m *Manager) registerFunc(key poolKey) bufpool.RegisterFunc {
	return func(slab []byte) (bufpool.Registration, error) {
		if key.Share == Base || !m.account.Confined() {
			return key.pd.Register(slab, m.Access)
		}
		size := int64(len(slab))
		if m.growth.Used() > m.Portion(growthPortion) || !m.account.Take(size) { // Used includes this slab
			return nil, errAccountSpent
		}
		r, err := key.pd.Register(slab, m.Access)
		if err != nil {
			m.account.Return(size)
			return nil, err
		}
		return chargedRegistration{r, m.account, size}, nil
	}
}

type chargedRegistration struct {
	bufpool.Registration
	account Account
	size    int64
}

func (r chargedRegistration) Close() error {
	defer r.account.Return(r.size)
	return r.Registration.Close()
}

// Package mem shares two kinds of memory among a process's RDMA connections: the
// budget for registered memory, and the account that limits unread bytes, and all
// buffers when the process is confined by a memory cgroup or by strict overcommit.
//
// Every connection gets the little that it needs to make progress. Busy ones
// grow beyond that, up to an even allowance, and shrink again when they fall idle
// or when a new connection needs the memory.
//
// The package knows nothing about connections but what a [Holder] shows. It holds
// none of its own locks while it calls one, so a connection may call it with the
// connection's lock held.
package mem

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/verbs"
)

// A Share is a part of the budget for registered memory.
type Share uint8

// The shares.
const (
	// Base is what connections need in order to exist. It may take the whole budget.
	Base Share = iota
	// RecvGrowth and SendGrowth make busy connections fast, and can be recalled.
	// Together they take at most two thirds of the budget, so that new connections
	// seldom have to wait for a recall. Sending gets a third of that, because a send
	// buffer is in use only while its message is in flight.
	RecvGrowth
	SendGrowth
	// Fixed is for protocols that can't give memory back. It takes at most half of
	// the budget, so that they can't shut the others out.
	Fixed
	shareCount
)

// A Holder is a connection that holds growth memory.
type Holder interface {
	// Shrink gives back the memory that has been idle since the last tick, or with
	// recall all that it can.
	Shrink(recall bool)
}

// A Manager shares out one process's memory. It is safe for concurrent use.
type Manager struct {
	// Access is that of the pools' registrations. It may be set before the first is made.
	Access verbs.Access
	// Advice tells the user how to get a larger budget. It may be set before the first call.
	Advice string

	account  Account
	interval time.Duration // between ticks
	shares   [shareCount]*bufpool.Budget
	growth   *bufpool.Budget // the two growth shares together

	charged   atomic.Int64 // to the account, by all clients
	allowance atomic.Int64
	stuck     atomic.Int64 // growth memory that a recall failed to get back
	releasing atomic.Int64 // connections whose memory is about to come back
	wanting   atomic.Int64 // new connections that are waiting for memory

	mu       sync.Mutex
	pools    map[poolKey]*bufpool.Pool
	holders  map[Holder]struct{}
	recalled time.Time // nothing grows until a whole interval after this, and until nobody is wanting
	ticking  bool
}

// NewManager returns a manager that registers at most limit bytes, and that ticks
// at the given interval for as long as any connection holds growth memory.
func NewManager(limit int64, interval time.Duration, account Account) *Manager {
	all := bufpool.NewBudget(limit)
	growth := all.Share(all.Limit() / 3 * 2)
	m := &Manager{
		account: account, interval: interval, growth: growth,
		pools: map[poolKey]*bufpool.Pool{}, holders: map[Holder]struct{}{},
		shares: [shareCount]*bufpool.Budget{
			Base:       all,
			RecvGrowth: growth,
			SendGrowth: growth.Share(growth.Limit() / 3),
			Fixed:      all.Share(all.Limit() / 2),
		},
	}
	m.divide()
	return m
}

// Budget returns a share of the budget.
func (m *Manager) Budget(s Share) *bufpool.Budget { return m.shares[s] }

// Allowance returns a fair amount of RecvGrowth for one connection. It is 0
// while memory is being recalled. It takes no lock.
func (m *Manager) Allowance() int64 { return m.allowance.Load() }

// SetHolding starts or stops the calls to h.Shrink. In either case a tick follows,
// which sees to the slabs that are empty by then.
func (m *Manager) SetHolding(h Holder, holding bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if holding {
		m.holders[h] = struct{}{}
	} else {
		delete(m.holders, h)
	}
	m.changed()
}

// divide shares out evenly the growth memory that sending can't take. m.mu is held.
func (m *Manager) divide() {
	limit := m.growth.Limit()
	if m.account.Confined() {
		limit = min(limit, m.Portion(growthPortion))
	}
	if !m.recalled.IsZero() {
		limit = 0
	}
	m.allowance.Store(limit / 3 * 2 / int64(max(len(m.holders), 1)))
}

// changed updates the allowance and makes sure that a tick will come. m.mu is held.
func (m *Manager) changed() {
	m.divide()
	if !m.ticking {
		m.ticking = true
		realtime.AfterFunc(m.interval, m.tick)
	}
}

func (m *Manager) tick() {
	m.mu.Lock()
	m.ticking = false
	if time.Since(m.recalled) >= m.interval && m.wanting.Load() == 0 {
		m.recalled = time.Time{}
	}
	m.divide()
	if len(m.holders) > 0 || !m.recalled.IsZero() {
		m.changed()
	}
	m.mu.Unlock()
	m.shrink(false)
	if m.expire() {
		m.mu.Lock()
		m.changed()
		m.mu.Unlock()
	}
	m.recallable() // which takes note of stuck memory that has come back after all
}

func (m *Manager) shrink(recall bool) {
	m.mu.Lock()
	if recall {
		m.recalled = time.Now()
		m.changed()
	}
	holders := slices.Collect(maps.Keys(m.holders))
	m.mu.Unlock()
	for _, h := range holders {
		h.Shrink(recall)
	}
}

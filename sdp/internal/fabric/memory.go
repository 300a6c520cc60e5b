package fabric

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A Share is a part of the budget for registered memory.
type Share uint8

// The shares.
const (
	// Base is what connections need to exist. It may take the whole budget.
	Base Share = iota
	// RecvGrowth and SendGrowth make busy connections fast, and can be called
	// back. Together they take at most two thirds, and sending a third of that.
	RecvGrowth
	SendGrowth
	// Fixed is for protocols that can't give memory back. It takes at most half.
	Fixed
	shareCount
)

// A PoolSpec names one of a device's pools.
type PoolSpec struct {
	Share         Share
	Size, PerSlab int
}

// An Elastic is a protocol that holds growth memory. The link is locked.
type Elastic interface {
	// Shrink gives back what has lain idle since the last call, or with recall
	// all that it can.
	Shrink(recall bool)
}

// recallWait is how long a new connection waits for others to give memory back.
const recallWait = 2 * time.Second

// ErrNoMemory means that a connection could not have its registered memory.
var ErrNoMemory = transport.NewError(transport.NoMemory, "out of registered memory")

type memory struct {
	f         *Fabric
	account   Account
	charged   atomic.Int64 // to the account, by links
	all       *bufpool.Budget
	growth    *bufpool.Budget
	shares    [shareCount]*bufpool.Budget
	allowance atomic.Int64
	stuck     atomic.Int64 // growth that a recall failed to get back
	dying     atomic.Int64 // links whose memory is about to come back

	mu       sync.Mutex
	elastic  map[*Link]Elastic
	recalled time.Time // growth is off until a tick after this
	ticking  bool
}

func (m *memory) init(f *Fabric) {
	m.f, m.account, m.elastic = f, f.config.Account, map[*Link]Elastic{}
	m.all = bufpool.NewBudget(f.config.MaxPinned)
	m.growth = m.all.Share(m.all.Limit() / 3 * 2)
	m.shares = [shareCount]*bufpool.Budget{
		Base:       m.all,
		RecvGrowth: m.growth,
		SendGrowth: m.growth.Share(m.growth.Limit() / 3),
		Fixed:      m.all.Share(m.all.Limit() / 2),
	}
	m.divide()
}

// divide shares out the growth memory evenly. m.mu is held.
func (m *memory) divide() {
	limit := m.growth.Limit()
	if m.account.Confined() {
		limit = min(limit, m.portion(growthPart))
	}
	each := limit / 3 * 2 / int64(max(len(m.elastic), 1))
	if !m.recalled.IsZero() {
		each = 0
	}
	m.allowance.Store(each)
}

// changed makes sure of a tick to come. m.mu is held.
func (m *memory) changed() {
	m.divide()
	if !m.ticking {
		m.ticking = true
		realtime.AfterFunc(m.f.config.MemoryTick, m.tick)
	}
}

func (m *memory) set(l *Link, e Elastic) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if e == nil {
		delete(m.elastic, l)
	} else {
		m.elastic[l] = e
	}
	m.changed()
}

func (m *memory) tick() {
	m.mu.Lock()
	m.ticking = false
	if time.Since(m.recalled) >= m.f.config.MemoryTick {
		m.recalled = time.Time{}
	}
	m.divide()
	if len(m.elastic) > 0 || !m.recalled.IsZero() {
		m.changed()
	}
	m.mu.Unlock()
	m.shrink(false)
	m.trim()
	m.recallable() // notes whatever has come back after all
}

func (m *memory) shrink(recall bool) {
	m.mu.Lock()
	if recall {
		m.recalled = time.Now()
		m.changed()
	}
	holders := maps.Clone(m.elastic)
	m.mu.Unlock()
	for l, e := range holders {
		l.Lock()
		if l.err == nil {
			e.Shrink(recall)
			l.Poll()
			l.Flush()
		}
		l.Unlock()
	}
}

func (m *memory) trim() {
	for _, d := range m.f.openDevices() {
		d.trim()
	}
}

// recallable reports whether a recall is worth waiting for. Receives that are
// posted towards a stopped peer don't come back, and only one dial need learn that.
func (m *memory) recallable() bool {
	used := m.growth.Used()
	if used < m.stuck.Load() {
		m.stuck.Store(used)
	}
	return used > m.stuck.Load()
}

func outOfMemory(err error) bool {
	return slices.ContainsFunc([]error{bufpool.ErrBudget, syscall.ENOMEM}, func(e error) bool { return errors.Is(err, e) })
}

// Reclaim runs take until it finds the memory that it needs, calling back what
// other connections can spare. It is for Protocol.Open.
func (l *Link) Reclaim(ctx context.Context, take func() error) error {
	m := &l.f.memory
	err := take()
	recalled := false
	for start, pause := time.Now(), time.Millisecond; outOfMemory(err); pause = min(2*pause, 32*time.Millisecond) {
		coming := m.dying.Load() > 0
		m.trim()
		coming = coming || m.recallable()
		if err = take(); !outOfMemory(err) {
			break
		}
		if !coming || time.Since(start) > recallWait {
			m.stuck.Store(m.growth.Used())
			return fmt.Errorf("%w (%w): %d of %d KiB are in use; raise the locked-memory limit (ulimit -l) or SDP_MAX_PINNED: %w",
				ErrNoMemory, syscall.ENOMEM, m.all.Used()>>10, m.all.Limit()>>10, err)
		}
		if !recalled && m.recallable() {
			recalled = true
			m.shrink(true)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
	return err
}

// AwaitTeardowns reports whether there is enough, if need be after waiting for the
// links that are already down to be freed.
func (l *Link) AwaitTeardowns(ctx context.Context, enough func() bool) bool {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		dying := l.f.memory.dying.Load() > 0
		if ok := enough(); ok || !dying || ctx.Err() != nil || time.Since(start) > recallWait {
			return ok
		}
	}
}

// Pool returns a pool in the protection domain that the device's links share.
func (l *Link) Pool(spec PoolSpec) *bufpool.Pool { return l.dev.pool(spec) }

// Budget returns a share of the budget.
func (l *Link) Budget(s Share) *bufpool.Budget { return l.f.memory.shares[s] }

// Trim frees the slabs that no connection uses.
func (l *Link) Trim() { l.dev.trim() }

// SetElastic starts calls to e.Shrink, or with nil ends them.
func (l *Link) SetElastic(e Elastic) { l.f.memory.set(l, e) }

// Allowance returns a fair amount of RecvGrowth for one connection. It is 0
// while memory is being called back.
func (l *Link) Allowance() int64 { return l.f.memory.allowance.Load() }

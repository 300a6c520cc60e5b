package fabric

import (
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// An Account limits the buffer memory that connections have beyond their own
// minimum, whether it is registered or on the heap. We draw on it only while the
// process is confined by a memory cgroup or by strict overcommit.
type Account interface {
	Confined() bool
	Limit() int64
	Take(n int64) bool
	Return(n int64)
}

// processAccount is the account that all transports share.
type processAccount struct{}

func (processAccount) Confined() bool    { return limits.MemoryConfined() }
func (processAccount) Limit() int64      { return limits.MemoryLimit() }
func (processAccount) Take(n int64) bool { return limits.TakeMemory(n) }
func (processAccount) Return(n int64)    { limits.ReturnMemory(n) }

// A Portion is a part of the account: its limit divided by this number.
type Portion int64

// Links can't be made to give back what they have charged, and on the heap the
// collector may double it. So their charges stop at half of the account, and
// those that only buy speed stop sooner. Growth buffers may have the other half.
const (
	Needed      Portion = 2
	Speculative Portion = 4
	growthPart  Portion = 2
)

func (m *memory) portion(p Portion) int64 { return m.account.Limit() / int64(p) }

// Confined reports whether the link must charge its memory. It needs no lock.
func (l *Link) Confined() bool { return l.confined }

// Portion returns the present size of p.
func (l *Link) Portion(p Portion) int64 { return l.f.memory.portion(p) }

// Charged returns how much of the account the link holds.
func (l *Link) Charged() int64 { return l.charged }

// RaiseCharge has the link hold at least n bytes of the account, unless that would
// take the charges of all links together beyond p.
func (l *Link) RaiseCharge(n int64, p Portion) bool {
	m, more := &l.f.memory, n-l.charged
	if more <= 0 {
		// What was charged for unread bytes must not be kept for speed past that portion.
		return p == Needed || m.charged.Load() <= m.portion(p)
	}
	if limit := m.portion(p); m.charged.Add(more) > limit || !m.account.Take(more) {
		m.charged.Add(-more)
		return false
	}
	l.charged = n
	return true
}

// LowerCharge has the link hold at most n bytes of the account.
func (l *Link) LowerCharge(n int64) {
	if less := l.charged - n; less > 0 {
		l.charged = n
		l.f.memory.charged.Add(-less)
		l.f.memory.account.Return(less)
	}
}

var errAccountSpent = fmt.Errorf("the process's memory limit leaves no more for buffers: %w", syscall.ENOMEM)

// charging makes register charge the slabs of growth buffers to the account.
func (m *memory) charging(register bufpool.RegisterFunc) bufpool.RegisterFunc {
	return func(mem []byte) (bufpool.Registration, error) {
		if !m.account.Confined() {
			return register(mem)
		}
		size := int64(len(mem))
		if m.growth.Used() > m.portion(growthPart) || !m.account.Take(size) { // Used includes mem
			return nil, errAccountSpent
		}
		r, err := register(mem)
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

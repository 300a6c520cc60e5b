package mem

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// recallTimeout is how long a new connection waits for others to give memory back.
// A posted receive comes back only when the peer has used it, so this allows for
// round trips to peers that are slow, but not for peers that are stopped.
const recallTimeout = 2 * time.Second

// ErrNoMemory means that a connection could not have its registered memory.
var ErrNoMemory = transport.NewError(transport.NoMemory, "out of registered memory")

// BeginRelease says that a connection is down, so that its memory is worth waiting for.
func (m *Manager) BeginRelease() { m.releasing.Add(1) }

// EndRelease says that such a connection has freed its memory.
func (m *Manager) EndRelease() { m.releasing.Add(-1) }

// AwaitReleases reports whether there is enough memory, if need be after waiting
// for the connections that are already down to free theirs.
func (m *Manager) AwaitReleases(ctx context.Context, enough func() bool) bool {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		releasing := m.releasing.Load() > 0
		if ok := enough(); ok || !releasing || ctx.Err() != nil || time.Since(start) > recallTimeout {
			return ok
		}
	}
}

// Reclaim runs take until it finds the memory that it needs, recalling what other
// connections can spare. It may block, so the caller must hold no connection's lock.
func (m *Manager) Reclaim(ctx context.Context, take func() error) error {
	return m.ReclaimBuffers(ctx, 0, take)
}

// ReclaimBuffers is Reclaim for a connection that needs so many bytes of the budget, which
// its error then mentions.
func (m *Manager) ReclaimBuffers(ctx context.Context, need int64, take func() error) error {
	err := take()
	if !outOfMemory(err) {
		return err
	}
	m.wanting.Add(1) // or busy connections could take back what they had given before we got it
	defer m.wanting.Add(-1)
	recalled := false
	for start, pause := time.Now(), time.Millisecond; ; pause = min(2*pause, 32*time.Millisecond) {
		coming := m.releasing.Load() > 0
		m.Trim()
		coming = coming || m.recallable()
		if err = take(); !outOfMemory(err) {
			return err
		}
		if !coming || time.Since(start) > recallTimeout {
			m.stuck.Store(m.growth.Used())
			return m.explain(err, need)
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
}

// explain names the limit that was hit. If that is the kernel's, err has the figures, and the
// budget's would only mislead.
func (m *Manager) explain(err error, need int64) error {
	if !errors.Is(err, bufpool.ErrBudget) {
		return fmt.Errorf("%w: %w", ErrNoMemory, err)
	}
	all := m.shares[Base]
	text := fmt.Sprintf("the budget is %d KiB, with %d KiB in use", all.Limit()>>10, all.Used()>>10)
	if need > 0 {
		text += fmt.Sprintf(", and a connection needs %d KiB", (need+1023)>>10)
	}
	return fmt.Errorf("%w: %w", ErrNoMemory, budgetError(text+"; "+m.Advice))
}

// A budgetError is both bufpool.ErrBudget and ENOMEM, without repeating what they say.
type budgetError string

func (e budgetError) Error() string { return string(e) }

func (budgetError) Unwrap() []error { return []error{syscall.ENOMEM, bufpool.ErrBudget} }

// recallable reports whether a recall is worth waiting for. Receives that are posted
// towards a stopped peer don't come back, and only one dial should have to learn that.
func (m *Manager) recallable() bool {
	used := m.growth.Used()
	if used < m.stuck.Load() {
		m.stuck.Store(used)
	}
	return used > m.stuck.Load()
}

func outOfMemory(err error) bool {
	return errors.Is(err, bufpool.ErrBudget) || errors.Is(err, syscall.ENOMEM)
}

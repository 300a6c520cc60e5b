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
	err := take()
	recalled := false
	for start, pause := time.Now(), time.Millisecond; outOfMemory(err); pause = min(2*pause, 32*time.Millisecond) {
		coming := m.releasing.Load() > 0
		m.Trim()
		coming = coming || m.recallable()
		if err = take(); !outOfMemory(err) {
			break
		}
		if !coming || time.Since(start) > recallTimeout {
			m.stuck.Store(m.growth.Used())
			return fmt.Errorf("%w (%w): %d of %d KiB are in use; raise the locked-memory limit (ulimit -l) or SDP_MAX_PINNED: %w",
				ErrNoMemory, syscall.ENOMEM, m.shares[Base].Used()>>10, m.shares[Base].Limit()>>10, err)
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

package backlog

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/settings"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	first   = 10 * time.Millisecond
	longest = 80 * time.Millisecond
)

// A listener records the tries of dials. Each test keeps all of its dials in one
// bubble, for an exact clock.
type listener struct {
	key   Key
	start time.Time
	dials sync.WaitGroup

	mu       sync.Mutex
	room     int
	tries    []time.Duration
	admitted []int
}

func inBubble(t *testing.T, test func(t *testing.T, l *listener)) {
	synctest.Test(t, func(t *testing.T) {
		l := &listener{key: Key{Transport: settings.RDMA}, start: time.Now()}
		test(t, l)
		l.dials.Wait()
		assert.Empty(t, queues)
		assert.False(t, RetrySoon(l.key))
	})
}

// dial returns once dial number n is waiting.
func (l *listener) dial(ctx context.Context, t *testing.T, n int, want error) {
	l.dials.Go(func() {
		assert.Equal(t, want, Wait(ctx, l.key, first, longest, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.tries = append(l.tries, time.Since(l.start)/time.Millisecond)
			if l.room == 0 {
				return false
			}
			l.room, l.admitted = l.room-1, append(l.admitted, n)
			return true
		}))
	})
	synctest.Wait()
}

func (l *listener) makeRoom(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.room = n
}

func TestOnlyTheHeadRetries(t *testing.T) {
	inBubble(t, func(t *testing.T, l *listener) {
		ctx, cancel := context.WithCancel(t.Context())
		for n := range 2000 {
			l.dial(ctx, t, n, context.Canceled)
		}
		time.Sleep(300 * time.Millisecond)
		cancel()
		l.dials.Wait()
		assert.Equal(t, []time.Duration{10, 30, 70, 150, 230}, l.tries)
	})
}

func TestDialsGetInByOrderOfArrival(t *testing.T) {
	inBubble(t, func(t *testing.T, l *listener) {
		head, cancelHead := context.WithCancel(t.Context())
		middle, cancelMiddle := context.WithCancel(t.Context())
		l.dial(head, t, 0, context.Canceled)
		l.dial(t.Context(), t, 1, nil)
		l.dial(middle, t, 2, context.Canceled)
		l.dial(t.Context(), t, 3, nil)
		l.dial(t.Context(), t, 4, nil)
		cancelMiddle()
		synctest.Wait()
		l.makeRoom(3)
		cancelHead()
		l.dials.Wait()
		assert.Equal(t, []int{1, 3, 4}, l.admitted)
		assert.Equal(t, []time.Duration{0, 0, 0}, l.tries)
	})
}

func TestDestinationsHaveTheirOwnQueues(t *testing.T) {
	inBubble(t, func(t *testing.T, l *listener) {
		l.dial(t.Context(), t, 0, nil)
		assert.NoError(t, Wait(t.Context(), Key{Transport: settings.SharedMemory}, first, longest, func() bool { return true }))
		assert.Equal(t, first, time.Since(l.start))
		l.makeRoom(1)
	})
}

func TestRetrySoonShortensAllButTheFirstPause(t *testing.T) {
	inBubble(t, func(t *testing.T, l *listener) {
		l.dial(t.Context(), t, 0, nil)
		time.Sleep(100 * time.Millisecond)
		assert.True(t, RetrySoon(l.key))
		synctest.Wait()
		l.makeRoom(1)
		assert.True(t, RetrySoon(l.key))
		l.dials.Wait()
		assert.Equal(t, []time.Duration{10, 30, 70, 100, 110}, l.tries)
	})
}

func TestReleasedDialsTryAtOnceAndFormANewQueue(t *testing.T) {
	inBubble(t, func(t *testing.T, l *listener) {
		head, cancelHead := context.WithCancel(t.Context())
		l.dial(head, t, 0, context.Canceled)
		for n := range 3 {
			l.dial(t.Context(), t, 1+n, nil)
		}
		Release(l.key)
		synctest.Wait()
		cancelHead()
		synctest.Wait()
		assert.True(t, RetrySoon(l.key), "the old queue's last dial took the new queue with it")
		l.makeRoom(3)
		l.dials.Wait()
		assert.Equal(t, []time.Duration{0, 0, 0, 10, 10, 10}, l.tries)
	})
}

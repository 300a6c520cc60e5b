// Package backlog queues the dials that find a listener's backlog full.
//
// TCP leaves such dials to the kernel, which retries them at little cost. Ours
// would each make a whole connection attempt, again and again. So they wait in
// one queue for each destination, in order of arrival, and only the head retries.
package backlog

import (
	"container/list"
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
)

// A Key names a destination. Each transport has a backlog of its own.
type Key struct {
	Transport settings.Transport
	Addr      netip.AddrPort
	// From is the source address, if the dial chose one. The path from it may be
	// dead while others work, so its dials must not wait ahead of theirs.
	From netip.Addr
}

// A queue holds the dials that wait for one destination.
type queue struct {
	waiters   list.List     // of chan struct{}, closed when that dial reaches the head
	retrySoon chan struct{} // cuts the head's pause short

	// released is cancelled by Release, as it takes the queue out of queues.
	released context.Context
	release  context.CancelFunc
}

var (
	mu     sync.Mutex
	queues = map[Key]*queue{} // has no empty queue
)

// Wait calls try until it reports that it is done, and then returns nil. If the
// context ends first, it returns the context's error.
//
// The caller has just found the backlog full. Only the head of the queue calls
// try, after pauses that double from first to longest. When it is done or gives
// up, the next in the queue tries at once. Wait must be called outside any synctest
// bubble.
func Wait(ctx context.Context, key Key, first, longest time.Duration, try func() (done bool)) error {
	turn := make(chan struct{})
	q, place, alone := join(key, turn)
	defer q.leave(key, place)
	if !alone {
		select {
		case <-turn:
		case <-q.released.Done():
		case <-ctx.Done():
		}
		if err := ctx.Err(); err != nil || try() {
			return err
		}
	}
	for pause := first; q.released.Err() == nil; pause = min(2*pause, longest) {
		// RetrySoon never shortens a pause to less than first, which bounds the rate of tries.
		sleep(ctx, first, nil)
		sleep(ctx, pause-first, q.retrySoon)
		if err := ctx.Err(); err != nil || try() {
			return err
		}
	}
	// The queue was released, but the backlog is full still, so the dial joins another.
	return Wait(ctx, key, first, longest, try)
}

// Release has all the dials behind the head of key's queue try at once. It is for a
// destination that has stopped answering, where each try takes long to fail.
func Release(key Key) {
	mu.Lock()
	defer mu.Unlock()
	if q := queues[key]; q != nil {
		delete(queues, key)
		q.release()
	}
}

// RetrySoon reports whether dials are waiting for key, and if so has the head try
// again soon. A new dial whose tries are costly can then go straight to Wait,
// and still gets in promptly if the backlog has room by now.
func RetrySoon(key Key) (waiting bool) {
	mu.Lock()
	defer mu.Unlock()
	q := queues[key]
	if q == nil {
		return false
	}
	select {
	case q.retrySoon <- struct{}{}:
	default:
	}
	return true
}

func sleep(ctx context.Context, d time.Duration, interrupt <-chan struct{}) {
	if d <= 0 {
		return
	}
	select {
	case <-time.After(d):
	case <-interrupt:
	case <-ctx.Done():
	}
}

// join adds a dial to the back of key's queue, which it makes if there is none.
func join(key Key, turn chan struct{}) (q *queue, place *list.Element, alone bool) {
	mu.Lock()
	defer mu.Unlock()
	if q = queues[key]; q == nil {
		q = &queue{retrySoon: make(chan struct{}, 1)}
		q.released, q.release = context.WithCancel(context.Background())
		queues[key] = q
	}
	place = q.waiters.PushBack(turn)
	return q, place, q.waiters.Len() == 1
}

// leave removes a dial from the queue. If it was the head, the next dial gets its turn.
func (q *queue) leave(key Key, place *list.Element) {
	mu.Lock()
	defer mu.Unlock()
	wasHead := q.waiters.Front() == place
	q.waiters.Remove(place)
	switch next := q.waiters.Front(); {
	case q.released.Err() != nil: // All the dials are awake, and key may have a new queue by now.
	case next == nil:
		delete(queues, key)
	case wasHead:
		close(next.Value.(chan struct{}))
	}
}

// Package backlog queues the dials that find a listener's backlog full.
//
// TCP leaves such dials to the kernel, which retries them at little cost. Ours
// would each make a whole connection attempt, again and again. So they wait in
// one line for each destination, in order of arrival, and only the head retries.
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
	// dead while others work, so its dials must not stand ahead of theirs.
	From netip.Addr
}

// A line holds the dials that wait for one destination.
type line struct {
	waiters   list.List     // of chan struct{}, closed when that dial reaches the head
	hurry     chan struct{} // cuts the head's pause short
	dismissed chan struct{} // closed when the line is taken out of lines
}

var (
	mu    sync.Mutex
	lines map[Key]*line // has no empty line
)

// Wait calls try until it reports that it is done, and then returns nil. If the
// context ends first, it returns the context's error.
//
// The caller has just found the backlog full. Only the head of the line calls
// try, after pauses that double from first to longest. When it is done or gives
// up, the next in line tries at once. Wait must be called outside any synctest
// bubble.
func Wait(ctx context.Context, key Key, first, longest time.Duration, try func() (done bool)) error {
	for {
		if again, err := stand(ctx, key, first, longest, try); !again {
			return err
		}
	}
}

// stand waits in one line. If that is dismissed and the backlog turns out to be
// full still, it reports that the dial must join another.
func stand(ctx context.Context, key Key, first, longest time.Duration, try func() bool) (again bool, _ error) {
	turn := make(chan struct{})
	l, place, alone := join(key, turn)
	defer l.leave(key, place)
	if !alone {
		select {
		case <-turn:
		case <-l.dismissed:
		case <-ctx.Done():
		}
		if err := ctx.Err(); err != nil || try() {
			return false, err
		}
	}
	for pause := first; !l.isDismissed(); pause = min(2*pause, longest) {
		// Hurry never shortens the first pause, which bounds the rate of tries.
		sleep(ctx, first, nil)
		sleep(ctx, pause-first, l.hurry)
		if err := ctx.Err(); err != nil || try() {
			return false, err
		}
	}
	return true, nil
}

// Dismiss has all the dials behind the head of key's line try at once. It is for a
// destination that has stopped answering, where each try takes long to fail.
func Dismiss(key Key) {
	mu.Lock()
	defer mu.Unlock()
	if l := lines[key]; l != nil {
		delete(lines, key)
		close(l.dismissed)
	}
}

func (l *line) isDismissed() bool {
	select {
	case <-l.dismissed:
		return true
	default:
		return false
	}
}

// Hurry reports whether dials are waiting for key, and if so has the head try
// again soon. A new dial whose tries are costly can then go straight to Wait,
// and still gets in promptly if the backlog has room by now.
func Hurry(key Key) (waiting bool) {
	mu.Lock()
	defer mu.Unlock()
	l := lines[key]
	if l == nil {
		return false
	}
	select {
	case l.hurry <- struct{}{}:
	default:
	}
	return true
}

func sleep(ctx context.Context, d time.Duration, interrupt <-chan struct{}) {
	if d <= 0 {
		return
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-interrupt:
	case <-ctx.Done():
	}
}

func join(key Key, turn chan struct{}) (l *line, place *list.Element, alone bool) {
	mu.Lock()
	defer mu.Unlock()
	if l = lines[key]; l == nil {
		if lines == nil {
			lines = map[Key]*line{}
		}
		l = &line{hurry: make(chan struct{}, 1), dismissed: make(chan struct{})}
		lines[key] = l
	}
	place = l.waiters.PushBack(turn)
	return l, place, l.waiters.Len() == 1
}

func (l *line) leave(key Key, place *list.Element) {
	mu.Lock()
	defer mu.Unlock()
	wasHead := l.waiters.Front() == place
	l.waiters.Remove(place)
	switch next := l.waiters.Front(); {
	case l.isDismissed(): // key may have a new line by now
	case next == nil:
		delete(lines, key)
	case wasHead:
		close(next.Value.(chan struct{}))
	}
}

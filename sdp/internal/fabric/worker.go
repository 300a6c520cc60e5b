package fabric

import (
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
)

// coverInterval is how often a worker looks in on a connection whose program
// is polling it. Such a connection is left unarmed, which saves an interrupt
// and a wake-up for each message.
const coverInterval = 4 * time.Millisecond

// With two processors each look-in takes one from a caller that is polling. So
// there the interval doubles, up to this, for as long as nothing changes.
const longCoverInterval = 64 * time.Millisecond

// A worker makes progress on its connections while their programs don't.
type worker struct {
	channel provider.Channel
	vector  int

	mu       sync.Mutex
	links    map[uint64]*Link
	covered  []*Link
	spare    []*Link       // the previous round's slice
	interval time.Duration // until the next look-in; 0 if none is due
	timer    *time.Timer
}

func startWorker(d *device, channel provider.Channel, vector int) *worker {
	w := &worker{channel: channel, vector: vector, links: map[uint64]*Link{}}
	w.timer = time.AfterFunc(time.Hour, w.lookIn)
	w.timer.Stop()
	go func() { d.lose(w.run()) }()
	return w
}

func (w *worker) run() error {
	tags := make([]uint64, 64)
	for {
		n, err := w.channel.Next(tags)
		if err != nil {
			return err
		}
		for _, tag := range tags[:n] {
			if l := w.find(tag); l != nil {
				l.onCompletionEvent()
			}
		}
	}
}

// cover has the worker look in on l from now on, until it has no need.
func (w *worker) cover(l *Link) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.covered = append(w.covered, l)
	if w.interval != coverInterval {
		w.interval = coverInterval
		w.timer.Reset(coverInterval)
	}
}

func (w *worker) lookIn() {
	w.mu.Lock()
	links := w.covered
	w.covered, w.spare = w.spare, nil
	w.mu.Unlock()

	links = slices.DeleteFunc(links, func(l *Link) bool { return !l.onCoverTick() })

	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.covered) == 0 && runtime.NumCPU() <= 2 {
		w.interval = min(2*max(w.interval, coverInterval), longCoverInterval)
	} else {
		w.interval = coverInterval
	}
	w.covered = append(w.covered, links...)
	clear(links)
	if w.spare = links[:0]; len(w.covered) == 0 {
		w.interval = 0
		return
	}
	w.timer.Reset(w.interval)
}

func (w *worker) add(l *Link) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.links[l.tag] = l
}

func (w *worker) remove(l *Link) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.links, l.tag)
}

func (w *worker) find(tag uint64) *Link {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.links[tag]
}

func (w *worker) all() []*Link {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.links))
}

func (w *worker) load() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.links)
}

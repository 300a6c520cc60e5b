package endpoint

import (
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

// A worker polls the endpoints that are left unarmed at an interval between these
// bounds. If a program stops polling, its peer may lack credit for two intervals.
//
// The shorter bound is a scheduler tick of Linux at the usual 250 Hz, a delay that a
// program on a busy host meets anyway. The longer keeps two intervals below TCP's
// shortest retransmission timeout of 200 ms.
const (
	minTickInterval = 4 * time.Millisecond
	maxTickInterval = 64 * time.Millisecond
)

// procsForTicks is how many processors it takes for a tick to run without preempting
// anything. A polling caller takes one, and the device's interrupts and the rest of the
// program need another. With no third, the interval doubles for as long as no endpoint
// joins the timer.
const procsForTicks = 3

// A worker takes the completions of its endpoints while their programs don't. It has
// a goroutine for the events of armed queues, and a timer for the others.
type worker struct {
	channel provider.Channel
	vector  int
	muted   atomic.Bool  // the channel is, because its only endpoint has called Block; changes with mu held
	size    atomic.Int32 // of endpoints

	mu        sync.Mutex
	endpoints map[uint64]*Endpoint // by tag
	onTimer   []*Endpoint
	spare     []*Endpoint   // the last tick's slice, so that ticks don't allocate
	interval  time.Duration // until the next tick; 0 if none is due
	timer     *realtime.Timer
}

func startWorker(d *device, channel provider.Channel, vector int) *worker {
	w := &worker{channel: channel, vector: vector, endpoints: map[uint64]*Endpoint{}}
	w.timer = realtime.AfterFunc(time.Hour, w.tick)
	w.timer.Stop()
	go func() { d.failAll(w.run()) }()
	return w
}

func (w *worker) run() error {
	for {
		tag, err := w.channel.Next()
		if err != nil {
			return err
		}
		if e := w.find(tag); e != nil {
			e.onCompletionEvent()
		}
	}
}

// pollOnTimer has the worker call e.onTick from now on, until that returns false.
func (w *worker) pollOnTimer(e *Endpoint) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.onTimer = append(w.onTimer, e)
	if w.interval != minTickInterval {
		w.interval = minTickInterval
		w.timer.Reset(w.interval)
	}
}

func (w *worker) tick() {
	w.mu.Lock()
	due := w.onTimer
	w.onTimer, w.spare = w.spare, nil
	w.mu.Unlock()

	kept := slices.DeleteFunc(due, func(e *Endpoint) bool { return !e.onTick() })

	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.onTimer) == 0 && runtime.GOMAXPROCS(0) < procsForTicks {
		w.interval = min(2*max(w.interval, minTickInterval), maxTickInterval)
	} else {
		w.interval = minTickInterval
	}
	w.onTimer = append(w.onTimer, kept...)
	clear(kept)
	if w.spare = kept[:0]; len(w.onTimer) == 0 {
		w.interval = 0
		return
	}
	w.timer.Reset(w.interval)
}

func (w *worker) add(e *Endpoint) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.endpoints[e.tag] = e
	w.size.Store(int32(len(w.endpoints)))
	w.setMuted(false)
}

func (w *worker) remove(e *Endpoint) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.endpoints, e.tag)
	w.size.Store(int32(len(w.endpoints)))
	w.setMuted(false)
}

// lend mutes the channel so that e can sleep on it, unless another endpoint uses it too. With
// take, it also takes a pending event, and reports whether that was e's.
func (w *worker) lend(e *Endpoint, take bool) (ok, taken bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.endpoints) > 1 {
		return false, false
	}
	var tag uint64
	var err error
	if take {
		tag, err = w.channel.Poll()
	}
	w.setMuted(err == nil) // After an error, run will meet it too.
	return err == nil, tag == e.tag
}

// unmute has the worker take the channel's events again.
func (w *worker) unmute() {
	if w.muted.Load() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.setMuted(false)
	}
}

func (w *worker) setMuted(muted bool) {
	if w.muted.Load() != muted {
		w.channel.Mute(muted)
		w.muted.Store(muted)
	}
}

func (w *worker) find(tag uint64) *Endpoint {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.endpoints[tag]
}

func (w *worker) all() []*Endpoint {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.endpoints))
}

func (w *worker) load() int { return int(w.size.Load()) }

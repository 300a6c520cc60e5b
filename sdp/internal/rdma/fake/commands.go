package fake

import (
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// On a card, making, changing, querying or destroying a queue, a domain or a registration is
// a command to the firmware, which takes from 0.1 ms to several. This file plays those.

// mustNotWait names the functions beneath which a command would stall other connections, or a
// program's Read or Write. They are the dispatcher, the workers, and the ways in which the data
// path's lock is taken. TestTheFunctionsThatMustNotWaitExist keeps the names true.
var mustNotWait = []string{
	"cm.(*Manager).dispatch",
	"endpoint.(*worker).run", "endpoint.(*worker).tick", "endpoint.(*device).watch",
	"endpoint.(*Endpoint).Do", "endpoint.(*Endpoint).Fail", "endpoint.(*Endpoint).Advance",
	"endpoint.(*Endpoint).Established", "endpoint.(*Endpoint).drain", "endpoint.(*Endpoint).release",
	"rdma.(*stream).Read", "rdma.(*stream).Peek", "rdma.(*stream).Consume",
	"rdma.(*stream).Write", "rdma.(*stream).Reserve", "rdma.(*stream).commit",
}

type firmware struct {
	delay atomic.Int64

	mu            sync.Mutex
	held          chan struct{} // see HoldCommands
	running, most int
}

// SetCommandTime makes each of the firmware's commands take that long. Any number may run at once.
func (h *Host) SetCommandTime(d time.Duration) { h.firmware.delay.Store(int64(d)) }

// HoldCommands makes the firmware's commands wait until release is called. It may be called again.
func (h *Host) HoldCommands() (release func()) {
	f, held := &h.firmware, make(chan struct{})
	f.mu.Lock()
	defer f.mu.Unlock()
	f.held = held
	return sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.held = nil
		close(held)
	})
}

// Commands returns how many commands are running now, and the most that ever have at once.
func (h *Host) Commands() (running, most int) {
	h.firmware.mu.Lock()
	defer h.firmware.mu.Unlock()
	return h.firmware.running, h.firmware.most
}

// command starts a call that needs the firmware. No lock of this package may be held.
func (h *Host) command(op string) {
	if !h.opts.Unchecked {
		if caller := waitingCaller(); caller != "" {
			_ = h.violate(syscall.EDEADLK, "%s, which waits for the firmware, was called beneath %s", op, caller)
		}
	}
	f := &h.firmware
	f.mu.Lock()
	f.running++
	f.most = max(f.most, f.running)
	held := f.held
	f.mu.Unlock()

	if held != nil {
		<-held
	}
	time.Sleep(time.Duration(f.delay.Load()))

	f.mu.Lock()
	defer f.mu.Unlock()
	f.running--
}

// waitingCaller returns the function on the stack that must not wait, if there is one.
func waitingCaller() string {
	var stack [64]uintptr
	frames := runtime.CallersFrames(stack[:runtime.Callers(0, stack[:])])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		for _, name := range mustNotWait {
			if strings.HasSuffix(frame.Function, "/"+name) {
				return name
			}
		}
	}
	return ""
}

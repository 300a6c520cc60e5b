package fake

import (
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

type channel struct {
	dev *device
	cqs int // guarded by net.mu

	mu     sync.Mutex
	events eventQueue[*cq]

	muted, blocked, interrupted bool
	expiry                      *realtime.Timer // of Block
	expired                     bool
	calls                       Calls
}

func (d *device) NewChannel() (provider.Channel, error) {
	d.host.net.mu.Lock()
	defer d.host.net.mu.Unlock()
	if err := d.addObject("NewChannel"); err != nil {
		return nil, err
	}
	c := &channel{dev: d}
	c.events.init(d.host, &c.mu)
	c.expiry = realtime.AfterFunc(time.Hour, func() { c.raise(&c.expired) })
	c.expiry.Stop()
	d.host.channels.add(c)
	return c, nil
}

func (c *channel) Next() (uint64, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		if err := c.events.wait(); err != nil {
			return 0, err
		} else if !c.muted {
			break
		}
		c.events.cond.Wait()
	}
	c.calls.HandOffs++
	c.calls.Events++
	return c.events.pop().tag, nil
}

func (c *channel) Mute(muted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.muted == muted || c.events.closed {
		_ = c.dev.host.violate(syscall.EEXIST, "Mute that changes nothing, or after Close")
	}
	c.calls.Mute++
	c.muted = muted
	c.events.cond.Broadcast()
}

func (c *channel) pending() bool {
	return !c.events.stopped.Load() && (c.events.n > 0 || c.events.broken != nil)
}

func (c *channel) Block(limit time.Duration) provider.WakeUp {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.blocked || c.events.closed {
		_ = c.dev.host.violate(syscall.EBUSY, "Block beside another, or after Close")
	}
	c.calls.Block++
	c.blocked, c.expired = true, false
	c.expiry.Reset(limit)
	for !c.pending() && !c.interrupted && !c.expired {
		c.events.cond.Wait()
	}
	c.expiry.Stop()
	interrupted := c.interrupted
	c.blocked, c.interrupted = false, false
	switch {
	case c.pending():
		return provider.EventPending
	case interrupted:
		return provider.Interrupted
	}
	return provider.Expired
}

// raise sets a flag that Block waits for.
func (c *channel) raise(flag *bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	*flag = true
	c.events.cond.Broadcast()
}

func (c *channel) Interrupt() { c.raise(&c.interrupted) }

func (c *channel) Poll() (uint64, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls.Events++
	if !c.pending() {
		return 0, nil
	} else if err := c.events.wait(); err != nil {
		return 0, err
	}
	return c.events.pop().tag, nil
}

func (c *channel) Close() error {
	h := c.dev.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if c.cqs > 0 {
		return h.violate(syscall.EBUSY, "channel closed before its %d CQs", c.cqs)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.events.close(); err != nil {
		return err
	}
	if c.blocked {
		return h.violate(syscall.EBUSY, "channel closed during Block")
	}
	h.closedCalls.add(c.calls)
	c.dev.objects--
	delete(h.channels, c)
	return nil
}

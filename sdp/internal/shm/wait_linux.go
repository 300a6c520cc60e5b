package shm

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Go's poller is edge-triggered, so a new bell wakes it even if old ones are
// unread. Bells are therefore read in batches, far smaller than a socket's
// buffer. That also spares the peer's poller the event that each read causes.
const doorbellBatch = 16

// An unread bell takes nearly 1 KiB of the kernel's memory. So in a process with
// many connections the batches shrink, to keep the total near this many.
const maxUnreadDoorbells = 2048

func batchSize() int32 {
	return int32(min(max(maxUnreadDoorbells/max(mapped.Load(), 1), idleDoorbells), doorbellBatch))
}

// idleDoorbells is how many may stay unread on an idle connection.
const idleDoorbells = 2

// What a side is doing in Wait.
const (
	running   = iota
	inPoller  // parked in the poller, on behalf of both sides
	onChannel // parked on sleeper.nudge
)

// A sleeper lets both sides wait on one socket.
type sleepState struct {
	file       *os.File
	raw        syscall.RawConn
	poll       [2]func(uintptr) bool // by side; made once, so that Wait doesn't allocate
	wakeUp     [2]chan struct{}
	doorbells  atomic.Int32  // asked for since the socket was last read
	lastWakeUp time.Duration // of the side that leads
	wakeUps    int           // those that made a system call or renewed the timer; under sysmonTimer.mu
	retrying   atomic.Bool   // a timer will send a bell that failed

	mu          sync.Mutex
	state       [2]uint8
	woken       [2]bool
	interrupted bool // the file's deadline has passed
}

// register hands fd to Go's poller. It closes fd if it fails.
func register(fd int) (*os.File, syscall.RawConn, error) {
	file := os.NewFile(uintptr(fd), "sdpnet")
	raw, err := file.SyscallConn()
	if err == nil {
		err = file.SetReadDeadline(time.Time{}) // fails if the poller refused it
	}
	if err != nil {
		closeSafely(fd, file)
		return nil, nil, fmt.Errorf("the poller has no room for another descriptor: %w", unix.ENOMEM)
	}
	return file, raw, nil
}

func (c *conn) initSleep() (err error) {
	z := &c.sleep
	z.poll[transport.In] = func(uintptr) bool { return c.poll(transport.In) }
	z.poll[transport.Out] = func(uintptr) bool { return c.poll(transport.Out) }
	z.file, z.raw, err = register(c.fd)
	return err
}

// Wait implements transport.Stream.
func (c *conn) Wait(s transport.Side) {
	z := &c.sleep
	if s == transport.Out {
		c.allowOverflow()
	}
	z.mu.Lock()
	for !z.woken[s] && !c.Ready(s) {
		if z.state[s^1] == inPoller {
			c.waitOnChannel(s)
		} else {
			c.waitInPoller(s)
		}
	}
	z.woken[s] = false
	z.mu.Unlock()
	c.own.asleep[s].Store(0)
	if z.doorbells.Load() > idleDoorbells {
		c.watch()
	}
}

// lead parks in the poller. It is called with the lock, and drops it meanwhile.
func (c *conn) waitInPoller(s transport.Side) {
	z := &c.sleep
	z.state[s] = inPoller
	z.mu.Unlock()
	if err := z.raw.Read(z.poll[s]); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.peerStatus.CompareAndSwap(peerAlive, peerReset)
	}
	c.keepSysmonAwake()
	z.mu.Lock()
	z.state[s] = running
	if z.interrupted {
		z.interrupted = false
		_ = z.file.SetReadDeadline(time.Time{})
	}
	z.wakeChannel(s ^ 1)
}

// follow parks until the leader passes on a bell or leaves. It locks as lead does.
func (c *conn) waitOnChannel(s transport.Side) {
	z := &c.sleep
	c.arm(s)
	if c.Ready(s) {
		return
	}
	if z.wakeUp[s] == nil {
		realtime.Do(func() { z.wakeUp[s] = make(chan struct{}, 1) })
	}
	z.state[s] = onChannel
	z.mu.Unlock()
	<-z.wakeUp[s]
	wakeSysmon() // the leader may have gone back to sleep without doing so
	z.mu.Lock()
}

// wakeChannel needs the lock. It sends once for each sleep, so never blocks.
func (z *sleepState) wakeChannel(s transport.Side) {
	if z.state[s] == onChannel {
		z.state[s] = running
		z.wakeUp[s] <- struct{}{}
	}
}

// poll reports whether the leader's wait is over. The poller forgets earlier
// events before the first call, and keeps all later ones. So what an earlier
// bell, or one that is discarded here, announced must be looked for here.
func (c *conn) poll(s transport.Side) bool {
	z := &c.sleep
	batch := batchSize()
	if z.doorbells.Load() < 2*batch && c.Ready(s) {
		return true // reading bells can wait until there is nothing better to do
	}
	z.mu.Lock()
	if z.doorbells.Load() >= batch {
		c.drainDoorbells()
	}
	if c.own.asleep[s^1].Load() == 0 {
		z.wakeChannel(s ^ 1)
	}
	z.mu.Unlock()
	// The flag is set before we look, and the peer publishes before it reads
	// the flag, so at least one of us sees the other.
	c.arm(s)
	if c.Ready(s) {
		return true
	}
	if hungUp(c.fd) {
		c.peerGone(c.own.tail.Load())
		return true
	}
	return false
}

// drainDoorbells needs the lock, so that nobody reads between our peek and our read.
func (c *conn) drainDoorbells() {
	c.sleep.doorbells.Store(0)
	if !discardDoorbells(c.fd) {
		_ = c.corrupt() // the sides find out from the fate
	}
}

// drainIdleDoorbells is for the sweep. The poller may never report a bell that is
// gone by the time it looks, so a side that has been rung is woken from here.
func (c *conn) drainIdleDoorbells() {
	z := &c.sleep
	z.mu.Lock()
	defer z.mu.Unlock()
	c.drainDoorbells()
	for _, s := range []transport.Side{transport.In, transport.Out} {
		if z.state[s] != running && c.own.asleep[s].Load() == 0 {
			z.wake(s)
		}
	}
}

func (c *conn) arm(s transport.Side) {
	if s == transport.Out && c.version != version1 {
		// A quarter of what is unread is room enough to be worth a wake-up.
		unread := c.out.tail.minus(c.out.head)
		c.own.wakeAt.Store((unread.small + unread.large) / 4 * 3)
	}
	if c.own.asleep[s].Swap(1) == 0 {
		c.sleep.doorbells.Add(1)
	}
}

// Wake implements transport.Stream.
func (c *conn) Wake(s transport.Side) {
	z := &c.sleep
	z.mu.Lock()
	defer z.mu.Unlock()
	z.wake(s)
}

// wake needs the lock.
func (z *sleepState) wake(s transport.Side) {
	z.woken[s] = true
	z.wakeChannel(s)
	if z.state[s] == inPoller && !z.interrupted {
		z.interrupted = true
		_ = z.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// ring wakes the peer's side if it sleeps. Should the peer prove to be dead,
// it had the chance to read up to tail.
func (c *conn) ringDoorbell(s transport.Side, tail uint64) {
	if c.peer.asleep[s].Swap(0) == 0 {
		return
	}
	switch errno := sendDoorbell(c.fd); {
	case errno == 0:
	case disconnected(errno):
		c.peerGone(tail)
	default:
		c.sleep.retryDoorbell(firstRetry)
	}
}

// retryDoorbell sends a bell for which the kernel had no room. It needs a timer,
// because a caller that now waits for a reply makes no other call.
func (z *sleepState) retryDoorbell(delay time.Duration) {
	if z.retrying.Swap(true) {
		return
	}
	realtime.AfterFunc(delay, func() {
		z.retrying.Store(false)
		_ = z.raw.Control(func(fd uintptr) { // not after Close
			if errno := sendDoorbell(int(fd)); errno != 0 && !disconnected(errno) {
				z.retryDoorbell(min(2*delay, longestRetry))
			}
		})
	})
}

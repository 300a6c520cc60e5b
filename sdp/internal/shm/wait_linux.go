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
	"github.com/sdpnet/sdpnet/sdp/internal/spin"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A side, which is the reader or the writer of a conn, sleeps by setting its flag in the header
// and parking in Go's poller. The peer clears the flag and rings the doorbell: it sends one byte
// on the socket. The poller is edge-triggered, so a new doorbell wakes it even if old ones are
// unread. They are therefore read in batches, which saves system calls, and spares the peer's
// poller the event that each read causes.
const (
	// doorbellBatch is the largest batch. It makes the reads' cost small beside that of the
	// sleeps, and is far less than the few hundred doorbells that fill a socket's buffer.
	doorbellBatch = 16
	// An unread doorbell takes nearly 1 KiB of the kernel's memory. In a process with many
	// connections the batches shrink to keep the total near maxUnreadDoorbells, or 2 MiB.
	maxUnreadDoorbells = 2048
	// idleDoorbells is how many may stay unread on an idle connection. With one for each side,
	// a connection that sleeps only for a request and a reply never needs the sweep.
	idleDoorbells = 2
)

func batchSize() int32 {
	return int32(min(max(maxUnreadDoorbells/max(mapped.Load(), 1), idleDoorbells), doorbellBatch))
}

// These are the values of sleepState.parked.
const (
	running   = iota // not parked
	inPoller         // parked in Go's poller, on behalf of both sides
	onChannel        // parked on its wakeUp channel, because the other side is in the poller
)

// A sleepState lets both sides wait on one socket. Only one goroutine at a time can wait for
// a descriptor to be readable, so the first to sleep does that and passes wake-ups to the other.
// The arrays are indexed by transport.Side.
type sleepState struct {
	file      *os.File
	raw       syscall.RawConn
	poll      [2]func(uintptr) bool // made once, so that Wait doesn't allocate
	wakeUp    [2]chan struct{}
	doorbells atomic.Int32 // how many we have asked for since the socket was last read
	sysmon    spin.Sleeper // used by the side that is in the poller
	retrying  atomic.Bool  // a timer will send a doorbell that failed

	mu          sync.Mutex
	parked      [2]uint8
	woken       [2]bool // Wake has been called, and Wait has not yet returned for it
	interrupted bool    // Wake has put the file's read deadline in the past
}

// register hands fd to Go's poller. It closes fd if it fails.
func register(fd int) (*os.File, syscall.RawConn, error) {
	file := os.NewFile(uintptr(fd), "sdpnet")
	raw, err := file.SyscallConn()
	if err == nil {
		err = file.SetReadDeadline(time.Time{}) // This fails if the poller refused the descriptor.
	}
	if err != nil {
		closeSafely(fd, file)
		return nil, nil, fmt.Errorf("the poller has no room for another descriptor: %w", unix.ENOMEM)
	}
	return file, raw, nil
}

// Wait implements transport.Stream.
func (c *conn) Wait(s transport.Side) {
	z := &c.sleep
	if s == transport.Out {
		c.allowOverflow()
	}
	z.mu.Lock()
	for !z.woken[s] && !c.Ready(s) {
		if z.parked[s^1] == inPoller {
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

// waitInPoller parks in Go's poller. The caller holds sleep.mu, which is released meanwhile.
func (c *conn) waitInPoller(s transport.Side) {
	z := &c.sleep
	z.parked[s] = inPoller
	z.mu.Unlock()
	if err := z.raw.Read(z.poll[s]); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.peerStatus.CompareAndSwap(peerAlive, peerReset)
	}
	z.sysmon.Woke()
	z.mu.Lock()
	z.parked[s] = running
	if z.interrupted {
		z.interrupted = false
		_ = z.file.SetReadDeadline(time.Time{})
	}
	z.wakeChannel(s ^ 1)
}

// waitOnChannel parks until the side that is in the poller passes on a doorbell or leaves the
// poller. The caller holds sleep.mu, which is released meanwhile.
func (c *conn) waitOnChannel(s transport.Side) {
	z := &c.sleep
	c.arm(s)
	if c.Ready(s) {
		return
	}
	if z.wakeUp[s] == nil {
		realtime.Do(func() { z.wakeUp[s] = make(chan struct{}, 1) })
	}
	z.parked[s] = onChannel
	z.mu.Unlock()
	<-z.wakeUp[s]
	spin.WakeSysmon() // The other side may have stayed in the poller, and so not have done this.
	z.mu.Lock()
}

// wakeChannel wakes side s if it is parked on its channel. It sends once for each sleep, so it
// never blocks. The caller holds mu.
func (z *sleepState) wakeChannel(s transport.Side) {
	if z.parked[s] == onChannel {
		z.parked[s] = running
		z.wakeUp[s] <- struct{}{}
	}
}

// poll is the callback of RawConn.Read, and reports whether side s can leave the poller. The
// poller forgets earlier events before the first call, and keeps all later ones. So poll
// itself must check for whatever was announced by an earlier doorbell, or by one that it
// discards.
func (c *conn) poll(s transport.Side) bool {
	z := &c.sleep
	batch := batchSize()
	if z.doorbells.Load() < 2*batch && c.Ready(s) {
		return true // Reading the doorbells can wait until there is nothing better to do.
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
	return c.noticeHangUp()
}

// CheckPeer implements transport.PeerChecker.
func (c *conn) CheckPeer() {
	if !c.readable() {
		c.noticeHangUp()
	}
}

func (c *conn) noticeHangUp() bool {
	// A paused connection does not hear of its peer's end. Both sides are woken when it resumes.
	if c.peerStatus.Load() != peerAway && hungUp(c.fd) {
		c.peerGone(c.own.tail.Load())
		return true
	}
	return false
}

// drainDoorbells empties the socket. The caller holds sleep.mu, so that nobody reads between
// our peek and our read.
func (c *conn) drainDoorbells() {
	c.sleep.doorbells.Store(0)
	if !discardDoorbells(c.fd) {
		_ = c.corrupt() // Both sides find out from peerStatus.
	}
}

// drainIdleDoorbells empties the socket for the sweep. The poller may never report a doorbell
// that is gone by the time it looks, so this wakes any parked side whose flag the peer has
// cleared.
func (c *conn) drainIdleDoorbells() {
	z := &c.sleep
	z.mu.Lock()
	defer z.mu.Unlock()
	c.drainDoorbells()
	for _, s := range []transport.Side{transport.In, transport.Out} {
		if z.parked[s] != running && c.own.asleep[s].Load() == 0 {
			z.wake(s)
		}
	}
}

// arm asks the peer to ring the doorbell when side s can make progress.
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

// wake is Wake for a caller that holds mu.
func (z *sleepState) wake(s transport.Side) {
	z.woken[s] = true
	z.wakeChannel(s)
	if z.parked[s] == inPoller && !z.interrupted {
		z.interrupted = true
		_ = z.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// ringDoorbell wakes side s of the peer if it is asleep. If the peer proves to be dead, tail
// is how far it had the chance to read (see peerGone).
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

// retryDoorbell sends a doorbell for which the kernel had no room. It needs a timer, because a
// caller that now waits for a reply makes no other call.
func (z *sleepState) retryDoorbell(delay time.Duration) {
	if z.retrying.Swap(true) {
		return
	}
	realtime.AfterFunc(delay, func() {
		z.retrying.Store(false)
		_ = z.raw.Control(func(fd uintptr) { // Control does nothing after Close.
			if errno := sendDoorbell(int(fd)); errno != 0 && !disconnected(errno) {
				z.retryDoorbell(min(2*delay, longestRetry))
			}
		})
	})
}

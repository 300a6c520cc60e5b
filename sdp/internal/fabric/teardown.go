package fabric

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
)

const (
	// closeWait bounds how long Close waits for the peer's card to take the
	// last bytes, and lingerLimit how long we keep trying in the background.
	closeWait   = 2 * time.Second
	lingerLimit = 60 * time.Second
)

var errClosed = net.ErrClosed

// Fail takes the link down, if it is up, and starts to free it.
func (l *Link) Fail(err error) {
	if l.err != nil {
		return
	}
	l.err = err
	l.f.memory.dying.Add(1)
	if l.running || l.established {
		_ = l.id.Disconnect() // fails if the peer or the device went first
	}
	if l.running {
		// Manager events overtake completions. Once the queue pair is in the
		// error state, all that it took is in the queue.
		deaf := l.deaf
		if _, cause := l.drain(); !deaf && (l.deaf || cause != nil && err == errFlushed) {
			l.err = cause
		}
		if l.onLive != nil {
			l.checkLive()
		}
		if !errors.Is(l.err, errClosed) && !errors.Is(l.err, syscall.ECONNRESET) {
			l.f.fault(l.remote, l.err)
		}
	}
	if l.onLive != nil {
		l.endHandshake(false)
	}
	stop(l.timer, l.notice, l.keepalive.timer, l.keepalive.persist)
	close(l.down)
	nudge(l.wake[0])
	nudge(l.wake[1])
	if l.holds == 0 {
		realtime.Go(l.teardown)
	}
}

func (l *Link) failLocking(err error) {
	l.Lock()
	defer l.Unlock()
	l.Fail(err)
}

// Hold keeps a link that is up from being freed until Drop, for a loan's sake.
func (l *Link) Hold() { l.holds++ }

// Drop undoes Hold.
func (l *Link) Drop() {
	if l.holds--; l.holds == 0 && l.err != nil {
		realtime.Go(l.teardown)
	}
}

// abandon records that the program will read nothing more.
func (l *Link) abandon() {
	if l.closing = true; l.released {
		l.LowerCharge(0)
	}
}

// Linger closes the link once the protocol has delivered all that it holds. It
// unlocks the link, and waits a bounded time for that.
func (l *Link) Linger() {
	l.abandon()
	l.Advance()
	l.arm()
	if l.err != nil {
		l.Unlock()
		return
	}
	l.timer = realtime.AfterFunc(lingerLimit, func() {
		l.failLocking(fmt.Errorf("%w: the peer never took the last bytes", syscall.ETIMEDOUT))
	})
	l.Unlock()
	select {
	case <-l.down:
	case <-time.After(closeWait):
	}
}

// teardown frees a link that is down. It ignores errors, which only a device
// that is gone gives.
func (l *Link) teardown() {
	_ = l.f.slowly(context.Background(), func() error {
		if l.qp != nil {
			_ = l.qp.Close()
		}
		if l.cq != nil {
			_ = l.cq.Close()
		}
		if l.worker != nil {
			l.worker.remove(l)
		}
		if l.dev != nil {
			l.Lock()
			l.LowerCharge(int64(l.protocol.Release()))
			if l.released = true; l.closing {
				l.LowerCharge(0)
			}
			l.Unlock()
			l.SetElastic(nil) // which also has the emptied slabs trimmed
		}
		return nil
	})
	l.f.memory.dying.Add(-1)

	l.f.retiring <- struct{}{}
	defer func() { <-l.f.retiring }()
	if l.dev == nil {
		l.f.closeID(l.id)
	} else {
		l.f.releaseDevice(l.dev, l.id)
	}
}

// Check fails the link if a post did.
func (l *Link) Check(err error) {
	if err != nil {
		l.Fail(l.postError(err))
	}
}

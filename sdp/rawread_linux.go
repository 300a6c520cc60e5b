package sdp

import (
	"errors"
	"io"
	"os"
	"reflect"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file is RawConn.Read. In general the callback gets a socket pair that holds a copy of the
// stream's next bytes or shows its end, and what it takes from there counts as read. That is right for
// any system call, but slow. So while there is nothing to show, it gets an empty socket that the
// connection keeps. Under sdpctl go, syscall.Read of that socket comes to us. A callback that has
// been seen to call it gets that socket from then on, and reads straight from the stream.

// A rawReader is what a connection keeps for RawConn.Read. The incoming side's lock guards it.
type rawReader struct {
	c         *conn
	empty     int                   // the socket, or -1
	callbacks map[uintptr]*callback // by their code

	// These are for syscall.Read.
	readFunc   func([]byte) (int, error)
	inCallback atomic.Bool
	called     bool  // by the latest callback
	result     error // of its last call
}

// A callback is what we have learned about one.
type callback struct {
	reads bool // with syscall.Read, and without first asking whether there are bytes
	waits bool // for bytes, unlike a check of an idle connection
}

// An outcome is what comes after a call of the callback.
type outcome uint8

const (
	finished  outcome = iota
	callAgain         // at once
	awaitMore         // of the stream
	stuck             // the callback wants more than it can ever be shown
)

func (c *conn) rawRead(f func(fd uintptr) bool) error {
	c.in.mu.Lock()
	defer c.in.mu.Unlock()
	for first := true; ; first = false {
		state, err := c.in.check()
		if err != nil {
			return err
		}
		if c.standIns.reader == nil {
			c.standIns.reader = &rawReader{c: c, empty: -1, callbacks: map[uintptr]*callback{}}
		}
		switch next, err := c.standIns.reader.call(f); {
		case err != nil || next == finished:
			return err
		case next == callAgain, first && (next == stuck || len(c.in.ahead) > 0):
			// A callback that only wants to wait until there are bytes declines its first call.
		case next == awaitMore:
			c.in.waiter.Wait(state)
		default:
			c.in.awaitInterrupt()
		}
	}
}

func (r *rawReader) call(f func(fd uintptr) bool) (outcome, error) {
	code := reflect.ValueOf(f).Pointer()
	cb, known := r.callbacks[code]
	if !known {
		cb = &callback{}
		r.callbacks[code] = cb
	}
	if checker, ok := r.c.stream.(transport.PeerChecker); ok && !cb.waits {
		checker.CheckPeer() // A callback that waits finds out that way, and is spared the system call.
	}
	if !cb.reads {
		// A new callback may be about to copy the descriptor for an event loop, in which the empty socket would stay silent.
		if end := r.c.readAhead(); !known || end != nil || len(r.c.in.ahead) > 0 {
			return r.c.callWithPair(f, end)
		}
	}
	if err := r.open(); err != nil {
		return finished, err
	}
	expected := cb.reads
	done := r.callWithEmpty(f)
	switch cb.reads = r.called; {
	case done:
		return finished, nil
	case r.called && r.result == nil, expected && !r.called:
		return callAgain, nil
	case r.called && r.result != syscall.EAGAIN:
		return stuck, nil
	}
	cb.waits = true
	return awaitMore, nil
}

func (r *rawReader) callWithEmpty(f func(fd uintptr) bool) bool {
	r.called = false
	r.inCallback.Store(true)
	defer r.inCallback.Store(false)
	return f(uintptr(r.empty))
}

// read stands in for syscall.Read of the empty socket.
func (r *rawReader) read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := r.c.readNow(p)
	if n == 0 && err == nil && r.c.in.state.Load()&shut != 0 {
		err = io.EOF
	}
	switch r.called, r.result = true, err; {
	case n > 0 || err == io.EOF:
		return n, nil
	case err == nil:
		r.result = syscall.EAGAIN
		return -1, r.result
	}
	r.c.failed.Store(true)
	// The failure is final, whatever its cause.
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != syscall.EAGAIN && errno != syscall.EINTR {
		return -1, errno
	}
	return -1, syscall.ECONNRESET
}

// readAhead takes bytes from the stream that the program has not read yet. A callback may peek at more of
// them than the stream can lend at once. It returns what follows them, if the stream has ended.
func (c *conn) readAhead() error {
	for len(c.in.ahead) < maxRawBytes {
		data, err := c.stream.Peek()
		if len(data) == 0 {
			if err == nil && c.in.state.Load()&shut != 0 {
				return io.EOF
			}
			return err
		}
		n := min(len(data), maxRawBytes-len(c.in.ahead))
		c.in.ahead = append(c.in.ahead, data[:n]...)
		c.stream.Consume(n)
	}
	return nil
}

// callWithPair shows f the bytes that have been read ahead, and then end, unless that is nil.
func (c *conn) callWithPair(f func(fd uintptr) bool, end error) (outcome, error) {
	pair, shown, full, err := pairShowing(c.in.ahead, end)
	if err != nil {
		return finished, err
	}
	defer pair.close()
	done := f(uintptr(pair.theirs))
	left, err := unix.IoctlGetInt(pair.theirs, unix.SIOCINQ)
	if err != nil {
		return finished, os.NewSyscallError("ioctl", err)
	}
	switch c.in.takeAhead(shown - left); {
	case done:
		return finished, nil
	case left < shown:
		return callAgain, nil
	case full || end != nil:
		return stuck, nil
	}
	return awaitMore, nil
}

// pairShowing returns a socket pair that holds the first bytes of data. Unless it is full, it then shows end.
func pairShowing(data []byte, end error) (pair socketPair, shown int, full bool, err error) {
	reset := end != nil && end != io.EOF
	if reset {
		// Until its exec, a new child would keep our end open.
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
	}
	if pair, err = newSocketPair(); err != nil {
		return pair, 0, false, err
	}
	if len(data) > 0 {
		shown, err = unix.Write(pair.ours, data)
	}
	switch full = shown == maxRawBytes || shown < len(data); {
	case err != nil, full, end == nil:
	case reset:
		// A Unix socket that is closed with a byte unread resets its peer.
		_, err = unix.Write(pair.theirs, []byte{0})
		pair.closeOurs()
	default:
		_ = unix.Shutdown(pair.ours, unix.SHUT_WR)
	}
	if err != nil {
		pair.close()
		return pair, 0, false, os.NewSyscallError("write", err)
	}
	_ = unix.Shutdown(pair.theirs, unix.SHUT_WR) // Bytes written here would be lost.
	return pair, shown, full, nil
}

func (r *rawReader) open() error {
	if r.empty >= 0 {
		return nil
	}
	// A datagram socket with no name can be sent nothing, and needs no second descriptor to stay open.
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	r.empty, r.readFunc = fd, r.read
	rawReaders.set(fd, r)
	return nil
}

func (r *rawReader) close() {
	if r.empty >= 0 {
		rawReaders.set(r.empty, nil)
		_ = unix.Close(r.empty)
	}
}

// patchedSyscall is what internal/netpatch adds to package syscall.
type patchedSyscall interface {
	SDPNetHookV1(readerOf func(fd int) func([]byte) (int, error))
}

// A readerTable finds a rawReader by its empty socket. Once it has had an entry, every
// syscall.Read of the process asks it, so a lookup takes no lock.
type readerTable struct {
	mu   sync.Mutex
	byFD atomic.Pointer[[]atomic.Pointer[rawReader]]
}

var rawReaders readerTable

func (t *readerTable) set(fd int, r *rawReader) {
	patched, ok := any(&syscall.Rusage{}).(patchedSyscall)
	if !ok {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := t.byFD.Load(); old == nil || fd >= len(*old) {
		grown := make([]atomic.Pointer[rawReader], 2*fd+1)
		for i := 0; old != nil && i < len(*old); i++ {
			grown[i].Store((*old)[i].Load())
		}
		t.byFD.Store(&grown)
		patched.SDPNetHookV1(t.readerOf)
	}
	(*t.byFD.Load())[fd].Store(r)
}

func (t *readerTable) readerOf(fd int) func([]byte) (int, error) {
	if table := *t.byFD.Load(); uint(fd) < uint(len(table)) {
		if r := table[fd].Load(); r != nil && r.inCallback.Load() {
			return r.readFunc
		}
	}
	return nil
}

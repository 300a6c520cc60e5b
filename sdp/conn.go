package sdp

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A Conn is a connection over shared memory or RDMA. Its methods behave as
// those of [net.TCPConn] do. No socket carries its bytes, so it lacks File.
// One that is dropped without Close is closed when collected.
type Conn struct {
	c       *conn
	cleanup runtime.Cleanup
}

// A conn is the state behind a Conn. Timers and counters point only to this, so that
// a Conn which the program has dropped can be collected, and then closed.
type conn struct {
	in, out side

	stream        transport.Stream
	network       string
	local, remote *net.TCPAddr
	counters      *counters
	addrs         addrPair
	acceptedBy    *listener // nil if it was dialled

	// failed is set once a call has reported the peer's reset, or once a write has gone
	// to a closed peer, which TCP would answer with a reset. Later writes give EPIPE.
	failed atomic.Bool
	loanMu sync.Mutex // keeps the end of a loan from running during a close; taken after a side's mu

	optionsMu sync.Mutex
	options   options

	standIns standIns
	listing  listing
}

// newConn must be called outside any synctest bubble.
func (sc scope) newConn(s transport.Stream, network string, o options, addrs addrPair, acceptedBy *listener) *Conn {
	c := &conn{
		stream: s, network: network, counters: &sc.counters, options: o, addrs: addrs, acceptedBy: acceptedBy,
		local: net.TCPAddrFromAddrPort(addrs.local), remote: net.TCPAddrFromAddrPort(addrs.remote),
	}
	c.in.init(s, transport.In, sc.env.Spin)
	c.out.init(s, transport.Out, sc.env.Spin)
	s.Tune(o.tuning())
	sc.list(c)
	c.counters.open(c)
	outer := &Conn{c: c}
	outer.cleanup = runtime.AddCleanup(outer, func(c *conn) { go c.close() }, c)
	return outer
}

func (c *Conn) ok() bool { return c != nil && c.c != nil }

// opError gives err the shape that package net's errors have.
func (c *conn) opError(op string, err error) error {
	if errno := syscall.Errno(0); errors.As(err, &errno) {
		name := op
		if op == "close" {
			name = "shutdown"
		}
		err = os.NewSyscallError(name, err)
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.local, Addr: c.remote, Err: err}
}

// Read implements [net.Conn].
func (c *Conn) Read(p []byte) (int, error) {
	if !c.ok() {
		return 0, syscall.EINVAL
	}
	in := &c.c.in
	in.mu.Lock()
	n, err := c.c.read(p)
	in.mu.Unlock()
	runtime.KeepAlive(c)
	if err != nil {
		return 0, c.c.readError(err)
	}
	return n, nil
}

func (c *conn) read(p []byte) (int, error) {
	if len(p) == 0 && c.in.state.Load()&closed == 0 {
		return 0, nil
	}
	if c.in.waiter.WouldBlock() && c.in.state.Load() == 0 && len(c.in.ahead) == 0 {
		if n := c.in.waiter.ReadBlocking(p); n > 0 {
			c.in.bytes.add(n)
			return n, nil
		}
	}
	for {
		state, err := c.in.check()
		if err != nil {
			return 0, err
		}
		n, err := c.readNow(p)
		switch {
		case n > 0:
			return n, nil
		case err != nil:
			return 0, err
		case state&shut != 0:
			return 0, io.EOF
		}
		c.in.waiter.Wait(state)
	}
}

// readNow is the stream's Read, but for the bytes that have been read ahead.
func (c *conn) readNow(p []byte) (n int, err error) {
	if len(c.in.ahead) > 0 {
		n = copy(p, c.in.ahead)
		c.in.takeAhead(n)
		return n, nil
	}
	if n, err = c.stream.Read(p); n > 0 {
		c.in.bytes.add(n)
	}
	return n, err
}

func (c *conn) readError(err error) error {
	switch err { //nolint:errorlint // these are never wrapped
	case io.EOF:
		c.listing.mark(conntable.ReadEnded)
		return err
	case net.ErrClosed, os.ErrDeadlineExceeded:
	default:
		c.failed.Store(true)
		c.listing.mark(conntable.Failed)
	}
	return c.opError("read", err)
}

// Write implements [net.Conn]. It copies p, which is the caller's again when it
// returns.
func (c *Conn) Write(p []byte) (int, error) {
	if !c.ok() {
		return 0, syscall.EINVAL
	}
	out := &c.c.out
	out.mu.Lock()
	n, err := c.c.write(p)
	out.mu.Unlock()
	runtime.KeepAlive(c)
	if err != nil {
		return n, c.c.opError("write", err)
	}
	return n, nil
}

// maxWriteAfterClose is the largest write that succeeds although the peer has closed.
// TCP's first such write does too, if it fits in a new socket's send buffer.
const maxWriteAfterClose = 64 << 10

func (c *conn) write(p []byte) (n int, err error) {
	for waited := false; ; {
		state, err := c.out.check()
		if err != nil || len(p) == 0 {
			return n, err
		}
		k, err := c.stream.Write(p[n:])
		c.out.bytes.add(k)
		if n += k; n == len(p) {
			return n, nil
		}
		if err != nil {
			// TCP learns of a close only from the answer to a write, and programs
			// count on that: crypto/tls writes an alert when it closes second.
			if errors.Is(err, transport.ErrPeerClosed) && n == 0 && !waited && len(p) <= maxWriteAfterClose && !c.failed.Swap(true) {
				return len(p), nil
			}
			return n, c.writeFailure(err)
		}
		if k == 0 {
			waited = true
			c.out.waiter.Wait(state)
		}
	}
}

// writeFailure returns the error that TCP would give for a stream's: ECONNRESET at
// most once, and EPIPE after that.
func (c *conn) writeFailure(err error) error {
	c.listing.mark(conntable.Failed)
	if again := c.failed.Swap(true); errors.Is(err, transport.ErrPeerClosed) || again && errors.Is(err, syscall.ECONNRESET) {
		return syscall.EPIPE
	}
	return err
}

// Close implements [net.Conn]. Bytes that Write accepted still arrive, unless
// received ones are unread or the linger time is 0, which reset the connection.
// Over RDMA it may wait for the peer to take them, for at most 2 s: docs/differences.md
// says when.
func (c *Conn) Close() error {
	if !c.ok() {
		return syscall.EINVAL
	}
	c.cleanup.Stop()
	var first bool
	realtime.Do(func() { first = c.c.close() })
	if !first {
		return c.c.opError("close", net.ErrClosed)
	}
	return nil
}

func (c *conn) close() (first bool) {
	if c.in.interrupt(closed)&closed != 0 {
		return false
	}
	c.out.interrupt(closed)
	c.listing.mark(conntable.Closing)
	c.in.deadline.set(time.Time{})
	c.out.deadline.set(time.Time{})
	c.optionsMu.Lock()
	abort := c.options.abortOnClose
	c.optionsMu.Unlock()

	// Once we have held each side's lock, no call is inside the stream, and the closed
	// bit keeps new ones out.
	for _, s := range []*side{&c.in, &c.out} {
		s.mu.Lock()
		s.mu.Unlock() //nolint:staticcheck,gocritic // only waits for the holder
	}
	c.loanMu.Lock()
	defer c.loanMu.Unlock()
	c.standIns.close()
	unread := len(c.in.ahead) > 0 && c.in.state.Load()&lent == 0 // A loan counts as read, as the stream's does.
	if abort || unread || c.out.state.Load()&broken != 0 {
		c.stream.Abort()
	} else {
		c.stream.Close()
	}
	c.unlist()
	c.counters.close(c)
	if l := c.acceptedBy; l != nil {
		l.pairs.release(c.addrs)
		l.limit.Release()
	}
	return true
}

func (c *conn) isClosed() bool { return c.in.state.Load()&closed != 0 }

// CloseRead makes Read give io.EOF when there is nothing to return.
func (c *Conn) CloseRead() error {
	if !c.ok() {
		return syscall.EINVAL
	}
	if c.c.in.interrupt(shut)&closed != 0 {
		return c.c.opError("close", net.ErrClosed)
	}
	return nil
}

// CloseWrite ends the stream that the peer reads. The peer can go on sending.
func (c *Conn) CloseWrite() error {
	if !c.ok() {
		return syscall.EINVAL
	}
	defer runtime.KeepAlive(c)
	if err := c.c.closeWrite(); err != nil {
		return c.c.opError("close", err)
	}
	return nil
}

func (c *conn) closeWrite() error {
	if !c.isClosed() && c.standIns.shutWriter() {
		return nil // The callback has the lock, and may be the caller.
	}
	c.out.interrupt(shut)
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	return c.endStream()
}

// endStream is called with the outgoing side shut, and its lock held.
func (c *conn) endStream() error {
	if c.isClosed() {
		return net.ErrClosed
	} else if c.out.state.Load()&broken != 0 {
		return syscall.ENOTCONN
	}
	c.loanMu.Lock()
	defer c.loanMu.Unlock()
	c.listing.mark(conntable.WriteEnded)
	return c.stream.CloseWrite()
}

// LocalAddr returns a [*net.TCPAddr], which the caller must not change.
func (c *Conn) LocalAddr() net.Addr {
	if !c.ok() {
		return nil
	}
	return c.c.local
}

// RemoteAddr returns a [*net.TCPAddr], which the caller must not change.
func (c *Conn) RemoteAddr() net.Addr {
	if !c.ok() {
		return nil
	}
	return c.c.remote
}

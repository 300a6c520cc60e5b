package sdp

import (
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// maxRawBytes is the most that one call of a RawConn's callback can see or write. It
// fits in a new Unix socket's buffer.
const maxRawBytes = 64 << 10

// standIns are the descriptors that a connection keeps for its RawConn. Each is made on first use.
type standIns struct {
	mu      sync.Mutex
	control *os.File            // which puts off its closing while a callback has it
	shown   net.KeepAliveConfig // what has been set on it
	writing *socketPair         // which a callback of RawConn.Write has now

	reader *rawReader // guarded by the incoming side's lock
}

// close is called once no Read can run.
func (s *standIns) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.control != nil {
		_ = s.control.Close()
	}
	if s.reader != nil {
		s.reader.close()
	}
}

func (c *conn) rawControl(f func(fd uintptr)) error {
	socket, err := c.controlSocket()
	if err != nil {
		return err
	}
	if raw, err := socket.SyscallConn(); err != nil || raw.Control(f) != nil {
		return net.ErrClosed
	}
	return nil
}

func (c *conn) controlSocket() (*os.File, error) {
	s := &c.standIns
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.isClosed() {
		return nil, net.ErrClosed
	}
	if s.control == nil {
		family := unix.AF_INET
		if c.addrs.local.Addr().Is6() {
			family = unix.AF_INET6
		}
		fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, os.NewSyscallError("socket", err)
		}
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
		s.control = os.NewFile(uintptr(fd), "sdpnet")
	}
	c.optionsMu.Lock()
	keepAlive := c.options.keepAlive
	c.optionsMu.Unlock()
	if keepAlive != s.shown {
		s.shown = keepAlive
		showKeepAlive(int(s.control.Fd()), keepAlive)
	}
	return s.control, nil
}

// showKeepAlive lets getsockopt give what the connection's own methods have set.
func showKeepAlive(fd int, k net.KeepAliveConfig) {
	enable := 0
	if k.Enable {
		enable = 1
	}
	// The values are all within the kernel's limits.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, enable)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, int(k.Idle.Seconds()))
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, int(k.Interval.Seconds()))
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, k.Count)
}

// A socketPair carries bytes between the stream and one call of a callback. It is closed
// afterwards, so a copy that the program has kept of its end shows a hang-up.
type socketPair struct{ theirs, ours int }

func newSocketPair() (socketPair, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return socketPair{fds[0], fds[1]}, os.NewSyscallError("socketpair", err)
}

func (p *socketPair) closeOurs() {
	if p.ours >= 0 {
		_ = unix.Close(p.ours)
		p.ours = -1
	}
}

func (p *socketPair) close() {
	p.closeOurs()
	_ = unix.Close(p.theirs)
}

func (c *conn) rawWrite(f func(fd uintptr) bool) error {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	for idleCalls := 0; ; {
		state, err := c.out.check()
		if err != nil {
			return err
		}
		done, wrote, err := c.writeThroughPair(f)
		switch {
		case done || err != nil:
			return err
		case wrote:
			idleCalls = 0
		case !c.out.Ready():
			c.out.waiter.Wait(state)
		case idleCalls == 0: // The callback may only have wanted to wait for room.
			idleCalls++
		default:
			c.out.awaitInterrupt()
		}
	}
}

// writeThroughPair calls f once, and then sends what it has written.
func (c *conn) writeThroughPair(f func(fd uintptr) bool) (done, wrote bool, err error) {
	pair, err := newSocketPair()
	if err != nil {
		return false, false, err
	}
	defer pair.close()
	_ = unix.SetsockoptInt(pair.theirs, unix.SOL_SOCKET, unix.SO_SNDBUF, maxRawBytes/2) // The kernel doubles it.
	done = c.standIns.callWriter(f, &pair)

	buffer := joinBuffers.Get().(*[joinSize]byte)
	defer joinBuffers.Put(buffer)
	for {
		n, _ := unix.Read(pair.ours, buffer[:])
		if n < 0 {
			return done, wrote, nil
		} else if n == 0 { // The descriptor has been shut down.
			c.out.state.Or(shut)
			return done, wrote, c.endStream()
		}
		if _, err := c.write(buffer[:n]); err != nil {
			// The callback counts these bytes as written, so the peer must see neither later ones nor a clean end.
			c.out.state.Or(shut | broken)
			return done, true, err
		}
		wrote = true
	}
}

func (s *standIns) callWriter(f func(fd uintptr) bool, pair *socketPair) bool {
	s.setWriting(pair)
	defer s.setWriting(nil)
	return f(uintptr(pair.theirs))
}

func (s *standIns) setWriting(pair *socketPair) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writing = pair
}

// shutWriter shuts down the descriptor of a running callback of RawConn.Write, and reports whether
// there is one. The stream then ends after the bytes that the callback has written.
func (s *standIns) shutWriter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writing != nil && unix.Shutdown(s.writing.theirs, unix.SHUT_WR) == nil
}

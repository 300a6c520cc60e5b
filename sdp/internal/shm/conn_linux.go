package shm

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// These are the values of conn.peerStatus. They record what we have found out about the peer
// that its header does not say.
const (
	peerAlive   = iota // as far as we know
	peerExited         // it is gone, having read everything
	peerReset          // it is gone with bytes unread, or never accepted
	peerCorrupt        // it published an impossible position
	peerAway           // one of the addresses has left the host, so the connection is paused
	peerLost           // the address did not come back
)

var errCorrupt = fmt.Errorf("the peer corrupted the shared memory: %w", unix.ECONNRESET)

// A conn is one end of a connection. Its locks are taken in this order: that of monitors, mu,
// sleep.mu, then out.mu or in.mu, and last that of sweeper.
type conn struct {
	mem           memory
	own, peer     *header
	fd            int
	role          role
	version       version
	peerStatus    atomic.Uint32
	refs          atomic.Int32 // to mem after Close: one for each outstanding loan
	watched       atomic.Bool  // the sweep visits this connection
	local, remote netip.AddrPort
	pair          *openPair              // nil on the dialler
	cache         *memoryCache           // may keep mem after Close; nil unless the hello had featureReuse
	listener      *identity              // set on a dialler that has a cache
	route         *route                 // nil if both addresses are loopback
	cutoff        atomic.Pointer[cutoff] // set before peerStatus becomes peerAway

	// mu keeps Close apart from what may run at any time: Tune, the sweep and Accept.
	mu     sync.Mutex
	closed bool
	sweep  sweepState

	// Reading and writing may run on different processors, so padding keeps their fields in
	// separate cache lines.
	_     [64]byte
	in    reader
	_     [64]byte
	out   writer
	_     [64]byte
	sleep sleepState
}

// newConn takes over the socket and the mapping, even if it fails.
func newConn(fd int, mem memory, r role, h hello) (*conn, error) {
	c := &conn{mem: mem, own: mem.header(r), peer: mem.header(r.other()), fd: fd, role: r, version: h.version}
	c.local, c.remote = withZone(fd, h.src, h.zone), withZone(fd, h.dst, h.zone)
	c.in.rings, c.out.rings = mem.rings(r.other(), h.version), mem.rings(r, h.version)
	c.out.chosen = inTurn
	c.sleep.poll[transport.In] = func(uintptr) bool { return c.poll(transport.In) }
	c.sleep.poll[transport.Out] = func(uintptr) bool { return c.poll(transport.Out) }
	var err error
	if c.sleep.file, c.sleep.raw, err = register(fd); err != nil {
		mem.unmap()
		return nil, err
	}
	c.out.checked = realtime.Now()
	if r == acceptor {
		c.local, c.remote = c.remote, c.local
		c.out.checked -= longSilence // The dialler may have exited long ago, so the first write must check.
		c.own.state.Store(stateAccepted)
	}
	if h.needsMonitor() {
		if err := c.joinRoute(h.zone); err != nil {
			c.Abort()
			return nil, err
		}
	}
	return c, nil
}

// Ready implements transport.Stream.
func (c *conn) Ready(s transport.Side) bool {
	if s == transport.In {
		return c.readable()
	}
	return c.writable()
}

// peerGone records that the socket has ended, which was noticed when we had written up to
// tail. The peer exited cleanly if it had read exactly that far, or if it has also read all
// that we have written since. Otherwise the connection is reset.
func (c *conn) peerGone(tail uint64) {
	unaccepted := c.role == dialler && c.peer.state.Load()&stateAccepted == 0
	if head := c.peer.head.Load(); unaccepted || head != tail && head != c.own.tail.Load() {
		c.peerStatus.CompareAndSwap(peerAlive, peerReset)
	} else {
		c.peerStatus.CompareAndSwap(peerAlive, peerExited)
	}
}

// corrupt fails reading and writing after the peer has broken the protocol. Shutting the
// socket down wakes whoever waits, at both ends.
func (c *conn) corrupt() error {
	if c.peerStatus.Swap(peerCorrupt) != peerCorrupt {
		c.own.state.Or(stateReset)
		shutdown(c.fd)
	}
	return errCorrupt
}

// failure returns the error for a status with which this end has reset the connection, or nil.
func (c *conn) failure(status uint32) error {
	switch status {
	case peerCorrupt:
		return errCorrupt
	case peerLost:
		return c.cutoff.Load().lost
	}
	return nil
}

// Close implements transport.Stream.
func (c *conn) Close() {
	if c.closed {
		return
	}
	c.leaveRoute() // From here on, the connection can't be lost.
	read := c.in.head
	read.advance(c.in.lent, read.small == c.in.tail.small) // lent bytes count as read
	if c.failure(c.peerStatus.Load()) != nil || c.peer.tail.Load() != read.pack() {
		c.finish(stateReset)
	} else {
		c.finish(stateEnded)
	}
}

// Abort implements transport.Stream.
func (c *conn) Abort() {
	if !c.closed {
		c.leaveRoute()
		c.finish(stateReset)
	}
}

// finish closes the connection, and tells the peer how through the given state bit.
func (c *conn) finish(how uint32) {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	// Once the socket is closed it can't tell us whether anyone is left to read our blocks.
	c.sweep.peerDead = c.out.held > 0 && hungUp(c.fd)
	sweeper.remove(c)
	c.pair.remove()
	if c.out.lent > 0 {
		how |= stateWriting
	}
	raceRelease()
	c.own.state.Or(stateClosed | how)
	closeSafely(c.fd, c.sleep.file) // This wakes the peer.
	loans := min(c.in.lent, 1) + min(c.out.lent, 1)
	c.refs.Store(int32(loans) + 1) // The last is this call's own.
	c.release()
}

// release drops a reference to a closed connection's memory.
func (c *conn) release() {
	if c.refs.Add(-1) == 0 {
		c.free()
	}
}

// Tune implements transport.Stream. There is no keepalive, since the kernel reports a dead peer.
func (c *conn) Tune(t transport.Tuning) {
	read, write := uint32(min(t.ReadBuffer, int(c.version.capacity()))), uint32(min(t.WriteBuffer, int(c.version.capacity())))
	if c.out.writeBuffer.Swap(write) != write {
		c.Wake(transport.Out)
	}
	if read == 0 || c.version == version1 {
		return
	}
	c.whileOpen(func() {
		if c.own.readBuffer.Swap(read) != read {
			c.ringDoorbell(transport.Out, c.own.tail.Load())
		}
	})
}

// whileOpen calls f unless the connection is closed, and holds Close off meanwhile.
func (c *conn) whileOpen(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed {
		f()
	}
}

// Stalls implements transport.Stream. Full rings count as a lack of credit.
func (c *conn) Stalls() (credit, memory uint64) {
	return c.out.creditStalls.Load(), c.out.memoryStalls.Load()
}

// Transport implements transport.Stream.
func (*conn) Transport() settings.Transport { return settings.SharedMemory }

// Addrs implements transport.Stream.
func (c *conn) Addrs() (local, remote netip.AddrPort) { return c.local, c.remote }

package transport

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
)

// Side is one direction of a stream.
type Side uint8

// The two directions.
const (
	In Side = iota
	Out
)

// ErrPeerClosed is a write's error once the peer has closed in good order.
var ErrPeerClosed = errors.New("the peer has closed")

// A Stream is a reliable byte stream on which only Wait and Close block.
//
// The In calls are Read, Peek, Consume and a [Blocker]'s Block, and the Out calls are Write, Reserve, Commit
// and CloseWrite. Ready and Wait belong to the side that they are given. The caller makes
// one In call and one Out call at a time. It calls Close or Abort once, and never during
// an In or Out call; of those, only Consume and Commit may follow. Wake, Tune, Stalls,
// Addrs and Transport may run at any time, even during or after Close.
//
// Peek and Reserve make a loan: they hand out the transport's own buffer, which saves
// ReadFrom and WriteTo a copy.
//
// Read, Write and Block only copy to and from p, and store no pointer to it even for a moment. Under
// sdpctl go it may be on the caller's stack.
//
// Errors are permanent. Reading gives every byte that arrived and then io.EOF or a
// failure. Writing gives ErrPeerClosed or a failure. A failure is a bare
// syscall.Errno, such as ECONNRESET, or wraps one and names the cause.
type Stream interface {
	// Read returns 0, nil if nothing has arrived. p is not empty.
	Read(p []byte) (int, error)
	// Peek lends out the next unread bytes, or none. A loan stays valid, even
	// across Close, until Consume ends it; no other In call comes between.
	Peek() ([]byte, error)
	Consume(n int)

	// Write accepts what can be delivered with no help from the peer's program, which
	// may be nothing. It may accept nothing although there is room, if the next Wait then
	// returns at once. An error may come with a count. p is not empty.
	Write(p []byte) (int, error)
	// Reserve lends out room for the next bytes, or none. A loan stays valid,
	// even across Close, until Commit ends it. Of the Out calls only CloseWrite
	// may come between, and after that or Close, n is 0.
	Reserve() ([]byte, error)
	Commit(n int) error
	// CloseWrite ends the stream after the accepted bytes. It needs no room. It may
	// be called again, but Write and Reserve are not called after it.
	CloseWrite() error

	// Ready reports whether the side has bytes, room or an error. It is called in a busy
	// loop, so it should make no system call. A transport that can't tell without one may
	// always return false: spinning then stops paying, and calls go straight to Wait.
	Ready(s Side) bool
	// Wait parks until the side is ready or Wake is called. It may return early.
	Wait(s Side)
	// Wake makes the side's current Wait return, or else its next.
	Wake(s Side)

	// Close delivers the accepted bytes and the end of the stream, and frees
	// everything. With bytes unread it resets the connection instead, as TCP does.
	// Bytes that Peek has lent out count as read.
	// It needs nothing from the peer's program, and takes a bounded time.
	Close()
	// Abort is Close with a reset in any case.
	Abort()

	// Transport returns the one that the stream was made on. See also [Mover].
	Transport() settings.Transport
	// Tune applies the settings that the transport has a use for.
	Tune(t Tuning)
	// Stalls counts the times that writing found no credit, and no memory.
	Stalls() (credit, memory uint64)
	// Addrs returns the IP addresses and ports that the program sees for the two ends,
	// with no IPv4-mapped ones.
	Addrs() (local, remote netip.AddrPort)
}

// A Mover is a [Stream] that can move to TCP and back.
type Mover interface {
	// OnTCP reports whether it is there now. It may run at any time.
	OnTCP() bool
}

// A Blocker is a [Stream] whose reader can sleep in the kernel, which costs less than parking.
type Blocker interface {
	// Block is Wait for the side In, but keeps the calling thread for at most limit. Unless the wait is
	// over, the caller should go on with Wait. It needs no Read before it, and waited says whether one would have
	// had to ask the device. At the end it may read into p, as Read does, but it leaves any error for Read.
	Block(p []byte, limit time.Duration) (n int, over, waited bool)
}

// A DeviceStream is a [Stream] whose bytes a device carries.
type DeviceStream interface {
	// OnSoftwareDevice reports whether kernel threads do that work, on the processors that a spin would take.
	OnSoftwareDevice() bool
}

// A PeerChecker is a [Stream] that learns of its peer's death only while it waits.
type PeerChecker interface {
	// CheckPeer finds out now, for a caller that will not wait. It is an In call, and may make a system call.
	CheckPeer()
}

// Tuning holds the settings of a connection.
type Tuning struct {
	// ReadBuffer and WriteBuffer limit the unread bytes in each direction. 0 leaves
	// that to the transport.
	ReadBuffer, WriteBuffer int
	// KeepAlive has no zero or negative fields.
	KeepAlive net.KeepAliveConfig
}

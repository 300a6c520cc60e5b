package transport

import (
	"context"
	"time"
)

// A Path is a stream that keeps what it has sent until the peer's library has acknowledged
// it, so that package companion can carry on over TCP if it fails.
//
// The methods that it adds may run at any time. Its owner ends it with Detach, reads what is
// left, and calls Abort, which may then run at any time too, and more than once.
// Until Detach, Commit accepts its bytes even if the path has failed.
type Path interface {
	Stream
	// Watch has the path fail if it stalls, and report to w from now on.
	Watch(w Watch)
	// Unread returns how many bytes have arrived and have not been consumed.
	Unread() int
	// Flush posts the bytes that wait for more to join them. It returns how many the peer's
	// library has not acknowledged, and how many of those its device may not have either.
	Flush() (unacknowledged, undelivered int)
	// Detach fails the path, unless it has failed already. It is called once.
	Detach() Remains
	// Successors arranges for the paths that follow this one, which is the connection's
	// first. Both ends pass the same secret. On the acceptor, offered is called with each
	// new path before the dialler can use it, and reports whether it has taken the path.
	Successors(secret []byte, offered func(number uint32, p Path) bool) Successors
}

// A Watch says how to watch a path. Its functions are called on goroutines of their own.
type Watch struct {
	// Stall is the longest time for which the path may hold sends up before it fails.
	Stall time.Duration
	// Failed is called once, if the path fails before Detach.
	Failed func()
	// Active is called now and then while the path is delivering the program's bytes.
	Active func()
}

// Remains is what a path has carried, and what it may have failed to.
type Remains struct {
	// Move and Cause say why it failed. Cause is nil if that was only by Detach.
	Move  Move
	Cause error

	// Received counts all the bytes that arrived, and PeerEnded says that the end of the
	// stream followed. PeerBlocked says that the last of them used up the peer's window.
	Received               uint64
	PeerEnded, PeerBlocked bool

	// Accepted counts all the bytes that were accepted. Unacknowledged has the last of
	// them, and Undelivered says that the peer's device may lack some of those.
	Accepted        uint64
	Unacknowledged  []byte
	Undelivered     bool
	EndAcknowledged bool
}

// Successors makes a connection's later paths.
type Successors interface {
	// Dial connects one, on the dialler. Its number must be higher than any before.
	Dial(ctx context.Context, number uint32) (Path, error)
	// Close says that the connection wants no more.
	Close()
}

// A Move is a reason why a connection has changed its transport.
type Move uint8

// The moves. All but the last are to TCP. docs/troubleshooting.md explains them to users.
const (
	PeerLeft Move = iota
	Stalled
	DeviceFailed
	PathFailed
	Restored

	// Moves is how many there are.
	Moves
)

// String returns the move's key in sdp.Stats.Moves.
func (m Move) String() string {
	return [...]string{PeerLeft: "peer", Stalled: "stall", DeviceFailed: "device", PathFailed: "error", Restored: "restored"}[m]
}

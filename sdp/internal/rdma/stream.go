package rdma

import (
	"context"
	"io"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// A protocol holds a connection's bytes and turns them into work requests. The
// endpoint drives it when completions arrive, and the stream when the program calls.
// All methods but Open are called with the endpoint's lock held, and none of those blocks.
type protocol interface {
	endpoint.Handler

	// Open gets memory, makes the queue pair, posts receives and returns our side of
	// the handshake. Nothing else uses the protocol meanwhile. Release is called in the
	// end even if Open fails.
	Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error)
	// Close queues the end of the connection, in good order or as a reset.
	Close(reset bool)
	// MemoryStalls counts the times that the protocol wanted more memory and got none.
	MemoryStalls() uint64
	// Report adds the protocol's registered memory to g, which may be nil, and keeps g up to date from now on.
	Report(g *conntable.Gauges)

	// The receiving half holds unread bytes.

	Unread() int
	// Next returns the oldest unread bytes that lie together.
	Next() []byte
	// Lend is Next for bytes that must stay where they are until Consume. It reports
	// whether they are in registered memory, which they never are once the endpoint is down.
	Lend() (data []byte, registered bool)
	// Consume drops the first n of the bytes that Next or Lend returned.
	Consume(n int)
	// Idle may post receives, because the reader has nothing better to do.
	Idle() error
	SetReadBuffer(n int)

	// The sending half holds accepted bytes. Join, Write and Reserve are called only while the
	// endpoint is up. Write may release the lock for a while.

	// Join accepts all of p, or nothing, into a message that is waiting for more. Nothing falls due.
	Join(p []byte) bool
	// Write accepts what it can of p, and posts each message that is ready. With retry,
	// p is the rest of a write that has stalled, and the endpoint has just been polled.
	Write(p []byte, retry bool) (int, error)
	// Stall says that the writer has run out of credit, send slots or buffers.
	Stall()
	// Push has the next Advance post the bytes that were waiting for more to join them.
	Push()
	// Reserve lends out room for a message of its own, or returns none. Commit ends
	// the loan, and accepts its first n bytes.
	Reserve() []byte
	Commit(n int)
	// CloseWrite queues the end of the stream, unless the connection has failed.
	CloseWrite() error
	// WriteErr returns why no more bytes will be accepted, or nil.
	WriteErr() error
}

// minUnlockedCopy is the size from which Read and Write copy without the endpoint's lock, so that
// each direction has a processor's speed to itself. A smaller copy takes less than handing the lock over.
const minUnlockedCopy = 8 << 10

// copyWithout releases the endpoint's lock for the length of a copy.
func copyWithout(ep *endpoint.Endpoint, to, from []byte) int {
	ep.Unlock()
	defer ep.Lock() // even if the program's memory faults, since the caller will unlock
	return copy(to, from)
}

// A stream is the [transport.Stream] of both protocols. It takes the endpoint's lock,
// decides when to poll, and keeps registered memory alive for as long as it is lent.
type stream struct {
	ep       *endpoint.Endpoint
	protocol protocol
	kind     settings.Transport
	lent     int  // the length of the loan that Peek made
	holding  bool // that loan has a hold on the endpoint
	stalls   uint64
	gauges   *conntable.Gauges

	quietBytes int  // that small reads may still take before the next Advance
	joining    bool // the last Write left bytes waiting for more
	softRoCE   bool
	yieldDue   bool // on Soft-RoCE, a read has run out of bytes, so the next write is a request or an answer
}

// Open implements cm.Conn.
func (s *stream) Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error) {
	s.ep = ep
	if err := ep.Attach(ctx, s.protocol); err != nil {
		return verbs.ConnParams{}, err
	}
	// Software iWARP sends within the call that posts, so only Soft-RoCE has threads to yield to.
	s.softRoCE = ep.Device().Software() && !ep.Device().IWARP()
	return s.protocol.Open(ctx, ep)
}

// next returns the oldest unread bytes, polling if there are none. It returns an
// error if no more can come. A caller that gets bytes must then advance the endpoint.
func (s *stream) next() ([]byte, error) {
	if data := s.protocol.Next(); len(data) > 0 {
		return data, nil
	}
	s.ep.NoteRead()
	s.ranOut()
	s.ep.Drain()
	if data := s.protocol.Next(); len(data) > 0 {
		return data, nil
	}
	s.ep.Advance()
	if data := s.protocol.Next(); len(data) > 0 { // If that failed, the last completions have been taken.
		return data, nil
	}
	if s.protocol.Is(endpoint.Readable) {
		return nil, io.EOF
	}
	if s.ep.Err() == nil {
		s.ep.Check(s.protocol.Idle())
	}
	return nil, s.ep.Err()
}

// ranOut is for a reader that has had all the bytes.
func (s *stream) ranOut() {
	s.protocol.Push() // the program may be waiting for the answer to those bytes
	s.yieldDue, s.quietBytes = s.softRoCE, 0
}

// maxQuietBytes is how much small reads may take out of one message between two calls of Advance. They
// free no receive, and finding whether a window update is due costs more than their copies. An update may
// therefore wait for this much more reading. TCP's waits for a whole segment.
const maxQuietBytes = 1 << 10

func (s *stream) Read(p []byte) (n int, err error) {
	s.ep.Lock()
	defer s.ep.Unlock()
	if len(p) <= s.quietBytes {
		if data := s.protocol.Next(); len(p) < len(data) {
			s.quietBytes -= copy(p, data)
			s.protocol.Consume(len(p))
			return len(p), nil
		}
	}
	data, err := s.next()
	if len(data) == 0 {
		return 0, err
	}
	return s.copyOut(p, data), nil
}

// Block implements transport.Blocker.
func (s *stream) Block(p []byte, limit time.Duration) (n int, over, waited bool) {
	s.ep.Lock()
	defer s.ep.Unlock()
	data := s.protocol.Next()
	if waited = len(data) == 0 && s.ep.Err() == nil; waited {
		s.ranOut()
		if s.ep.Advance(); s.ep.Err() == nil {
			s.ep.Check(s.protocol.Idle())
		}
		if !s.ep.Block(limit) {
			return 0, false, true
		}
		data = s.protocol.Next()
	}
	// The bytes are left for Read if a deadline may have come before them, or if the path is
	// down, since the companion must then see each read.
	if len(data) > 0 && len(p) > 0 && s.ep.Err() == nil && !s.ep.Woken() {
		n = s.copyOut(p, data)
	}
	return n, true, waited
}

// copyOut reads into p, starting with data, which are the oldest unread bytes.
func (s *stream) copyOut(p, data []byte) (n int) {
	for ; len(data) > 0; data = s.protocol.Next() {
		var copied int
		if min(len(data), len(p)-n) < minUnlockedCopy {
			copied = copy(p[n:], data)
			s.protocol.Consume(copied)
		} else {
			copied = copyWithout(s.ep, p[n:], s.lend())
			s.endLoan(copied)
		}
		if n += copied; n == len(p) {
			break
		}
	}
	s.ep.Advance()
	s.quietBytes = maxQuietBytes
	return n
}

func (s *stream) Peek() ([]byte, error) {
	s.ep.Lock()
	defer s.ep.Unlock()
	data, err := s.next()
	if len(data) == 0 {
		return nil, err
	}
	data = s.lend()
	s.ep.Advance()
	return data, nil
}

// lend returns the oldest unread bytes, which stay valid without the lock until endLoan.
func (s *stream) lend() (data []byte) {
	if data, s.holding = s.protocol.Lend(); s.holding {
		s.ep.Hold()
	}
	s.lent = len(data)
	return data
}

func (s *stream) Consume(n int) {
	s.ep.Lock()
	defer s.ep.Unlock()
	s.endLoan(n)
	s.ep.Advance()
}

func (s *stream) endLoan(n int) {
	s.protocol.Consume(n)
	if s.holding {
		s.ep.Drop()
	}
	s.lent, s.holding = 0, false
}

func (s *stream) Write(p []byte) (int, error) {
	s.ep.Lock()
	defer s.ep.Unlock()
	if s.joining && s.ep.Err() == nil && s.protocol.Join(p) {
		return len(p), nil // The write that began the message has armed the queue.
	}
	var n int
	for retry := false; s.ep.Err() == nil; retry = true {
		accepted, err := s.protocol.Write(p[n:], retry)
		s.ep.Check(err)
		if n += accepted; n == len(p) || retry || !s.stall() {
			break
		}
	}
	if s.yieldDue && n == len(p) {
		s.yieldDue = false
		s.ep.YieldToDevice()
	}
	s.joining = s.ep.ArmIfUnsent()
	if n < len(p) {
		return n, s.protocol.WriteErr()
	}
	return n, nil
}

// stall polls for credit, slots and buffers when the writer has run out. It reports
// whether the endpoint is still up.
func (s *stream) stall() bool {
	if s.ep.Err() == nil {
		s.stalls++
		s.gauges.AddStalls(1, 0)
		s.protocol.Stall()
		s.ep.Poll()
	}
	return s.ep.Err() == nil
}

func (s *stream) Reserve() (room []byte, err error) {
	s.ep.Lock()
	defer s.ep.Unlock()
	if s.protocol.Is(endpoint.Unsent) {
		s.protocol.Push()
		s.ep.Advance()
	}
	if s.ep.Err() == nil {
		room = s.protocol.Reserve()
	}
	if len(room) == 0 && s.stall() {
		room = s.protocol.Reserve()
	}
	if len(room) == 0 {
		return nil, s.protocol.WriteErr()
	}
	s.ep.Hold()
	return room, nil
}

func (s *stream) Commit(n int) error {
	s.ep.Lock()
	defer s.ep.Unlock()
	err := s.protocol.WriteErr()
	if err != nil {
		n = 0
	}
	s.commit(n)
	return err
}

func (s *stream) commit(n int) {
	s.protocol.Commit(n)
	s.ep.Advance()
	s.ep.Drop()
}

func (s *stream) CloseWrite() error {
	s.ep.Lock()
	defer s.ep.Unlock()
	defer s.ep.Advance()
	return s.protocol.CloseWrite()
}

func (s *stream) Close() { s.close(false) }
func (s *stream) Abort() { s.close(true) }

func (s *stream) close(abort bool) {
	s.ep.Lock()
	s.ep.Poll() // bytes that have arrived count as unread
	s.protocol.Close(abort || s.protocol.Unread() > s.lent)
	s.ep.Close() // which unlocks
}

func (s *stream) Tune(t transport.Tuning) {
	s.ep.Do(func() {
		if k := t.KeepAlive; k.Enable {
			s.ep.SetKeepAlive(k.Idle, k.Interval*time.Duration(k.Count))
		} else {
			s.ep.SetKeepAlive(0, 0)
		}
		if t.ReadBuffer > 0 {
			s.protocol.SetReadBuffer(t.ReadBuffer)
			s.ep.Advance()
		}
	})
}

func (s *stream) Stalls() (credit, memory uint64) {
	s.ep.Lock()
	defer s.ep.Unlock()
	return s.stalls, s.protocol.MemoryStalls()
}

func (s *stream) Transport() settings.Transport         { return s.kind }
func (s *stream) OnSoftwareDevice() bool                { return s.softRoCE }
func (s *stream) Ready(side transport.Side) bool        { return s.ep.Ready(side) }
func (s *stream) Wait(side transport.Side)              { s.ep.Wait(side) }
func (s *stream) Wake(side transport.Side)              { s.ep.Wake(side) }
func (s *stream) Addrs() (local, remote netip.AddrPort) { return s.ep.Addrs() }

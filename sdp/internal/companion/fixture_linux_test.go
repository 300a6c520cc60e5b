package companion

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// A stubPath accepts every byte and has none acknowledged. The test says what arrives on it.
type stubPath struct {
	transport.Path // nil, for the methods that no test reaches

	beforeRead func()
	fault      transport.Move

	mu              sync.Mutex
	unread, written []byte
	received        uint64
	detached, freed bool
}

func (p *stubPath) arrive(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unread, p.received = append(p.unread, text...), p.received+uint64(len(text))
}

func (p *stubPath) Read(b []byte) (int, error) {
	if f := p.beforeRead; f != nil {
		p.beforeRead = nil
		f()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	n := copy(b, p.unread)
	if p.unread = p.unread[n:]; n == 0 && p.detached {
		return 0, net.ErrClosed
	}
	return n, nil
}

func (p *stubPath) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.detached {
		return 0, net.ErrClosed
	}
	p.written = append(p.written, b...)
	return len(b), nil
}

func (*stubPath) Reserve() ([]byte, error) { return make([]byte, 16), nil }
func (*stubPath) Commit(int) error         { return net.ErrClosed }

func (p *stubPath) Unread() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.unread)
}

func (p *stubPath) Detach() transport.Remains {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.detached = true
	return transport.Remains{Move: p.fault, Received: p.received, Accepted: uint64(len(p.written)), Unacknowledged: p.written}
}

func (p *stubPath) Abort() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.freed, p.unread = true, nil
}

func (*stubPath) Watch(transport.Watch)           {}
func (*stubPath) Tune(transport.Tuning)           {}
func (*stubPath) Stalls() (credit, memory uint64) { return 0, 0 }
func (*stubPath) Transport() settings.Transport   { return settings.RDMA }

func (*stubPath) Successors([]byte, func(uint32, transport.Path) bool) transport.Successors {
	return stubSuccessors{}
}

type stubSuccessors struct{}

func (stubSuccessors) Close() {}

func (stubSuccessors) Dial(context.Context, uint32) (transport.Path, error) {
	return nil, syscall.ENODEV
}

type account struct{ atomic.Int64 }

func (a *account) Take(n int64) bool { a.Add(n); return true }
func (a *account) Return(n int64)    { a.Add(-n) }

// newConfig returns settings whose account must be empty by the end of the test.
func newConfig(t *testing.T) *Config {
	var a account
	t.Cleanup(func() { testkit.Eventually(t, "the account to be empty", func() bool { return a.Load() == 0 }) })
	return &Config{Stall: time.Minute, Account: &a, Moved: func(netip.AddrPort, transport.Move, error) {}}
}

// A rig is an acceptor's stream, whose peer the test plays.
type rig struct {
	*stream
	t     *testing.T
	first *stubPath
	paths []*stubPath // all that the stream has taken
	peer  *net.TCPConn
}

func newRig(t *testing.T, config *Config) *rig {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer ln.Close()
	r := &rig{t: t, first: &stubPath{}}
	r.peer, err = net.DialTCP("tcp", nil, ln.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	require.NoError(t, r.peer.SetDeadline(time.Now().Add(testkit.Timeout)))
	tcp, err := ln.AcceptTCP()
	require.NoError(t, err)
	r.stream, r.paths = newStream(r.first, tcp, random{}, false, config), []*stubPath{r.first}
	t.Cleanup(func() {
		r.Abort()
		Reset(r.peer)
		for i, p := range r.paths {
			assert.True(t, p.freed, "path %d was never freed", i)
		}
	})
	return r
}

// offer returns the new path, or nil if the stream refuses it.
func (r *rig) offer(number uint32) *stubPath {
	p := &stubPath{}
	if !r.onOffer(number, p) {
		return nil
	}
	r.paths = append(r.paths, p)
	return p
}

func (r *rig) say(frames ...[]byte) {
	r.t.Helper()
	_, err := (*net.Buffers)(&frames).WriteTo(r.peer)
	require.NoError(r.t, err)
}

// await waits for a fact about the stream's state.
func (r *rig) await(what string, holds func() bool) {
	r.t.Helper()
	testkit.Eventually(r.t, what, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return holds()
	})
}

// readAll returns what the program can read now, and the error that follows, if any.
func (r *rig) readAll() (got string, _ error) {
	for b := make([]byte, 4096); ; {
		n, err := r.Read(b)
		if got += string(b[:n]); n == 0 {
			return got, err
		}
	}
}

// requireStream requires that the program reads the text and then the end of the stream.
func (r *rig) requireStream(want string) {
	r.t.Helper()
	var got string
	var err error
	testkit.Eventually(r.t, "the stream to end", func() bool {
		var more string
		more, err = r.readAll()
		got += more
		return err != nil
	})
	require.Equal(r.t, want, got)
	require.Equal(r.t, io.EOF, err)
}

func header(kind frameKind, count uint32, offset uint64) []byte {
	return frame{kind: kind, count: count, offset: offset}.append(nil)
}

func dataAt(offset uint64, text string) []byte {
	return append(header(frameData, uint32(len(text)), offset), text...)
}

func endAt(offset uint64) []byte { return header(frameEnd, 0, offset) }

package sdp

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file adds a transport that package sdp has never heard of, through the seam
// alone. It carries bytes in memory within one process, and is the shortest example
// of what a transport must do.

const toy = settings.MaxTransport

func toyFixture() *fixture {
	n := node{stack: &stack{drivers: []transport.Driver{&toyDriver{listeners: map[uint16]*toyListener{}}}}}
	return &fixture{server: n, client: n, host: "127.0.0.1", want: Transport(toy), allowed: []Transport{Transport(toy), TCP}}
}

func TestConformanceToyTransport(t *testing.T) { toyFixture().conform(t, nil) }

func TestANewTransportIsCountedAndFallsBack(t *testing.T) {
	fx := toyFixture()
	c, s := fx.pair(t)
	require.Equal(t, Transport(toy), TransportOf(c))
	transfer(t, c, s, 100)

	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer plain.Close()
	fx.connect(t, plain, TCP)

	stats := fx.client.stats()
	want := TransportStats{Dialed: 1, Accepted: 1, Open: 2, ConnStats: ConnStats{BytesRead: 100, BytesWritten: 100}}
	assert.Equal(t, want, stats.Transports[Transport(toy)])
	assert.Equal(t, map[string]uint64{"no-listener": 1}, stats.Fallbacks)
}

// The old listener of a restarting server frees the TCP port first, so the new one can
// find just the other transport's name taken.
func TestAListenerNeverStartsWithoutItsTCPPort(t *testing.T) {
	r := toyFixture()
	r.allowed = []Transport{Transport(toy)}
	r.server.drivers[0] = &takenOnce{Driver: r.server.drivers[0]}
	_, err := net.Listen("tcp", r.listen(t).Addr().String())
	require.ErrorIs(t, err, syscall.EADDRINUSE)
}

type takenOnce struct {
	transport.Driver
	asked bool
}

func (d *takenOnce) Listen(config transport.ListenConfig) (transport.Listener, error) {
	if !d.asked {
		d.asked = true
		return nil, syscall.EADDRINUSE
	}
	return d.Driver.Listen(config)
}

type toyDriver struct {
	mu        sync.Mutex
	listeners map[uint16]*toyListener
	dials     int
}

func (*toyDriver) Transports() settings.TransportSet { return toy.Only() }

func (d *toyDriver) Listen(config transport.ListenConfig) (transport.Listener, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.listeners[config.Addr.Port()] != nil {
		return nil, syscall.EADDRINUSE
	}
	l := &toyListener{driver: d, config: config, queue: make(chan *toyStream, 4096)}
	d.listeners[config.Addr.Port()] = l
	return l, nil
}

func (d *toyDriver) Dial(_ context.Context, config transport.DialConfig) (transport.Stream, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.listeners[config.Remote.Port()]
	if l == nil || !l.serves(config.Remote.Addr()) {
		return nil, transport.NewError(transport.NoListener, "no toy listener")
	}
	if len(l.queue) == cap(l.queue) || !l.config.Limit.Acquire() {
		return nil, transport.NewError(transport.Refused, "the toy listener is full")
	}
	d.dials++
	client := newToyStream(new(sync.Mutex), netip.AddrPortFrom(config.Remote.Addr(), uint16(firstUserPort+d.dials%userPorts)))
	server := newToyStream(client.mu, config.Remote)
	client.peer, server.peer = server, client
	l.queue <- server
	return client, nil
}

type toyListener struct {
	driver *toyDriver
	config transport.ListenConfig
	queue  chan *toyStream
}

func (l *toyListener) serves(a netip.Addr) bool {
	bound := l.config.Addr.Addr()
	return a == bound || bound.IsUnspecified() && (a.Is4() == bound.Is4() || bound.Is6() && !l.config.V6Only)
}

func (l *toyListener) Accept() (transport.Stream, error) {
	if s, ok := <-l.queue; ok {
		return s, nil
	}
	return nil, net.ErrClosed
}

func (l *toyListener) Close() error {
	l.driver.mu.Lock()
	defer l.driver.mu.Unlock()
	delete(l.driver.listeners, l.config.Addr.Port())
	close(l.queue)
	for s := range l.queue {
		s.Abort()
	}
	return nil
}

const toyWindow = 256 << 10

// A toyStream appends what is written to its peer's unread bytes.
type toyStream struct {
	peer *toyStream
	addr netip.AddrPort
	wake [2]chan struct{}

	mu                   *sync.Mutex // shared with the peer
	unread               []byte
	peeked               int
	reserved             []byte
	ended, closed, reset bool
}

func newToyStream(mu *sync.Mutex, addr netip.AddrPort) *toyStream {
	return &toyStream{mu: mu, addr: addr, wake: [2]chan struct{}{make(chan struct{}, 1), make(chan struct{}, 1)}}
}

// change runs f under the lock, and then has the peer's waiting calls look again.
func (s *toyStream) change(f func()) {
	s.mu.Lock()
	f()
	s.mu.Unlock()
	s.peer.Wake(transport.In)
	s.peer.Wake(transport.Out)
}

func (s *toyStream) readErr() error {
	switch {
	case len(s.unread) > 0:
	case s.peer.ended:
		return io.EOF
	case s.peer.reset:
		return syscall.ECONNRESET
	}
	return nil
}

func (s *toyStream) writeErr() error {
	switch {
	case s.peer.reset:
		return syscall.ECONNRESET
	case s.peer.closed:
		return transport.ErrPeerClosed
	}
	return nil
}

func (s *toyStream) Read(p []byte) (int, error) {
	data, err := s.Peek()
	n := copy(p, data)
	if n > 0 {
		s.Consume(n)
	}
	return n, err
}

func (s *toyStream) Peek() ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.peeked = len(s.unread)
	return s.unread, s.readErr()
}

func (s *toyStream) Consume(n int) {
	s.change(func() {
		if s.unread, s.peeked = s.unread[n:], 0; len(s.unread) == 0 {
			s.unread = nil
		}
	})
}

func (s *toyStream) Write(p []byte) (n int, err error) {
	s.change(func() {
		if err = s.writeErr(); err == nil {
			n = min(len(p), toyWindow-len(s.peer.unread))
			s.peer.unread = append(s.peer.unread, p[:n]...)
		}
	})
	return n, err
}

func (s *toyStream) Reserve() ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.writeErr(); err != nil {
		return nil, err
	}
	s.reserved = make([]byte, min(toyWindow-len(s.peer.unread), copyBufferSize))
	return s.reserved, nil
}

func (s *toyStream) Commit(n int) error {
	_, err := s.Write(s.reserved[:n])
	return err
}

func (s *toyStream) CloseWrite() error {
	s.change(func() { s.ended = true })
	return nil
}

func (s *toyStream) Close() {
	s.change(func() {
		s.closed, s.reset = true, len(s.unread) > s.peeked
		s.ended = s.ended || !s.reset
	})
}

func (s *toyStream) Abort() { s.change(func() { s.closed, s.reset = true, true }) }

func (s *toyStream) Ready(side transport.Side) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if side == transport.In {
		return len(s.unread) > 0 || s.readErr() != nil
	}
	return len(s.peer.unread) < toyWindow || s.writeErr() != nil
}

func (s *toyStream) Wait(side transport.Side) {
	if !s.Ready(side) {
		<-s.wake[side]
	}
}

func (s *toyStream) Wake(side transport.Side) {
	select {
	case s.wake[side] <- struct{}{}:
	default:
	}
}

func (*toyStream) Transport() settings.Transport           { return toy }
func (*toyStream) Tune(transport.Tuning)                   {}
func (*toyStream) Stalls() (credit, memory uint64)         { return 0, 0 }
func (s *toyStream) Addrs() (local, remote netip.AddrPort) { return s.addr, s.peer.addr }
